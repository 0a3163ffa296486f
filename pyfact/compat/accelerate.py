"""What accelerate leaves on a module."""

DEVICE_HOOK = "_hf_hook"
WRAPPED_FORWARD = "_old_forward"  # what that hook's wrapper calls
UNPREPARED_FORWARD = "_original_forward"  # what `Accelerator.prepare` wrapped in autocast
