"""BLIP on clips."""
