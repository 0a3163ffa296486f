"""What pyfact knows of Triton beyond its documented interface."""

from triton._C.libtriton import get_cache_invalidating_env_vars

__all__ = ["get_cache_invalidating_env_vars"]
