"""A plain tensor, which the kernels read as it lies."""

import torch
from torch import Tensor, nn

from .base import Decoder, Weight, is_plain_tensor

DECODERS: dict[str, Decoder] = {}


def holds(stored: Tensor) -> bool:
    return is_plain_tensor(stored)


def operand(layer: nn.Module | None, stored: Tensor, dtype: torch.dtype | None) -> Weight[Tensor] | str:
    return Weight(stored)


def bits_of(stored: Tensor) -> int | None:
    return None


def dequantised(layer: nn.Module | None, stored: Tensor) -> Tensor:
    return stored
