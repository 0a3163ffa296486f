"""A weight that only its layer can multiply. Its product comes into a call as the residual, and gains the update."""

import torch
from torch import Tensor, nn

from .base import Codec, Decoder, Weight

CODEC = "called"
DECODERS: dict[str, Decoder] = {}  # every back end has this codec


def holds(stored: Tensor) -> bool:
    return True


def operand(layer: nn.Module | None, stored: Tensor, dtype: torch.dtype | None) -> Weight[Tensor] | str:
    return "its weight is a subclass of Tensor that pyfact cannot read"


def bits_of(stored: Tensor) -> int | None:
    return None


def dequantised(layer: nn.Module | None, stored: Tensor) -> Tensor:
    return stored


def weight(out_features: int, in_features: int) -> Weight[Tensor]:
    """One that adds nothing to a call's output."""
    return Weight(values=None, scales=(), codec=Codec(CODEC, (out_features, in_features)))
