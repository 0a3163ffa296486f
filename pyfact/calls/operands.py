"""What the calls share: bands of columns, and small steps on tensors."""

from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from .. import processor
from ..weights import Weight

T = TypeVar("T")


class Band(NamedTuple):
    """A run of a wide array's columns."""

    start: int
    width: int

    @property
    def end(self) -> int:
        return self.start + self.width

    def of(self, wide: Tensor) -> Tensor:
        return wide.narrow(-1, self.start, self.width)


def blocks_of(bands: Sequence[Band], block: int) -> list[Band]:
    """Each band cut into blocks. Its last may be partial, and then uses the leading rows of its factor."""
    return [Band(start + at, min(block, width - at)) for start, width in bands for at in range(0, width, block)]


def side_by_side(weights: Sequence[Tensor | Weight[Tensor]]) -> list[Band]:
    """The columns of the output that each weight gives."""
    widths = [weight.shape[0] for weight in weights]
    return [Band(sum(widths[:index]), width) for index, width in enumerate(widths)]


def joined(pieces: Sequence[Tensor], dim: int = -1) -> Tensor:
    return pieces[0] if len(pieces) == 1 else torch.cat(list(pieces), dim)


def rows_in(activations: Tensor) -> int:
    return activations.numel() // activations.shape[-1]


def as_rows(activations: Tensor) -> Tensor:
    return activations.reshape(-1, activations.shape[-1])


def buffer_if(wanted: bool, like: Tensor | None) -> Tensor | None:
    return torch.empty_like(like) if wanted and like is not None else None


def working_dtype(dtype: torch.dtype, like: Tensor) -> torch.dtype:
    return torch.float32 if like.is_cpu and not processor.is_native(dtype) else dtype


def in_dtype(tensor: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    return None if tensor is None else tensor.to(dtype)


def plus(tensor: Tensor, addend: Tensor | None) -> Tensor:
    return tensor if addend is None else addend + tensor


def summed(tensors: Sequence[Tensor]) -> Tensor:
    return sum(tensors[1:], tensors[0])
