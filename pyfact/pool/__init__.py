"""Many adapters on one backbone, mixed in one batch."""

from .pool import AdapterPool
from .rows import MixError

__all__ = ["AdapterPool", "MixError"]
