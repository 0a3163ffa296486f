"""Drop-in layers."""

from .fact import FacTLinear
from .uniadapter import FrameAwareAttention, UniAdapter

__all__ = ["FacTLinear", "FrameAwareAttention", "UniAdapter"]
