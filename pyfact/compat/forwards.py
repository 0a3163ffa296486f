"""What other libraries put in the place of one module's `forward`: accelerate's wrapper, and kernels from the Hub."""

import sys
from types import FunctionType, MethodType

from torch import nn

from .accelerate import DEVICE_HOOK, WRAPPED_FORWARD


def is_ours(function: object) -> bool:
    """A wrapper, such as accelerate's, takes over the `__module__` of what it wraps."""
    inner = getattr(function, "func", function)
    return getattr(inner, "__module__", "").startswith("pyfact.") and not hasattr(function, "__wrapped__")


def function_behind(value: object) -> FunctionType | None:
    """`kernels` turns a function that a Hub kernel may replace into a module, whose forward closes over it."""
    if isinstance(value, nn.Module) and hasattr(value, "kernel_layer_name"):
        cells = getattr(type(value).forward, "__closure__", None) or ()
        return next((cell.cell_contents for cell in cells if isinstance(cell.cell_contents, FunctionType)), None)
    return value if isinstance(value, FunctionType) else None


def forward_name(module: nn.Module) -> str:
    """The attribute that does the module's work. accelerate's wrapper must stay in front, to move the inputs."""
    wrapper = getattr(module.__dict__.get("forward"), "func", None)
    return WRAPPED_FORWARD if getattr(wrapper, "__module__", None) == "accelerate.hooks" else "forward"


def _is_hub_kernel(module: nn.Module, forward: MethodType) -> bool:
    """`kernels` marks the module, and the mark outlasts a later patch. Its record of loaded layers tells them apart."""
    repository = module.__dict__.get("_kernel_repo")
    if repository is None:
        return False
    loaded = getattr(sys.modules[type(repository).__module__], "_CACHED_LAYER", None)
    return not loaded or any([layer.forward is forward.__func__ for layer in loaded.values()])


def has_foreign_forward(module: nn.Module) -> bool:
    """Whether this instance may compute something else than its class does. A Hub kernel promises the same."""
    forward = module.__dict__.get(forward_name(module))
    if forward is None or is_ours(forward):
        return False
    if not isinstance(forward, MethodType):
        return True
    is_own = forward.__func__ is type(module).forward and forward.__self__ is module
    return not (is_own or _is_hub_kernel(module, forward))


def runs_hub_kernel(module: nn.Module) -> bool:
    forward = module.__dict__.get(forward_name(module))
    is_replaced = isinstance(forward, MethodType) and forward.__func__ is not type(module).forward
    return is_replaced and not has_foreign_forward(module)


def is_offloaded(module: nn.Module) -> bool:
    hook = module.__dict__.get(DEVICE_HOOK)
    return any([getattr(each, "offload", False) for each in getattr(hook, "hooks", [hook])])


def why_dispatched_apart(module: nn.Module, parent: nn.Module) -> str | None:
    """What accelerate's wrapper does for a module, beyond moving inputs to where its parent's has put them."""
    if forward_name(module) == "forward":
        return None
    if is_offloaded(module):
        return "is offloaded"
    hook = module.__dict__[DEVICE_HOOK]
    if type(hook).__name__ != "AlignDevicesHook" or hook.no_grad or hook.io_same_device:
        return "has a hook of accelerate's"
    parents_device = getattr(parent.__dict__.get(DEVICE_HOOK), "execution_device", None)
    return None if hook.execution_device == parents_device else "is placed apart from its block"
