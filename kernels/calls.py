"""The arguments of each launcher, the same for every back end. Tensors are contiguous, frozen weights aside."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def sum_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which values of `dtype` are summed."""
    return torch.float64 if dtype == torch.float64 else torch.float32


class FactCall(NamedTuple):
    """y_b = z W_b^T + bias_b + h_b up_b^T, with z = prologue(x), t_a = z_a down_a and h = scale * keep * (t core).

    A factor is `[d, rank]` if all blocks share it, else `[blocks, d, rank]`. No core means h = scale * keep * t.
    Several weights are one block each, and give one output each.
    """

    x: Tensor
    weights: Sequence[Tensor]
    down: Tensor
    core: Tensor | None
    up: Tensor
    keep: Tensor | None
    norm_weight: Tensor | None
    norm_bias: Tensor | None
    scale: float
    prologue: str  # "none", "gelu" or "layer_norm"
    eps: float

    @property
    def dtype(self) -> torch.dtype:
        return self.weights[0].dtype

    @property
    def block(self) -> int:
        return self.down.shape[-2]

    @property
    def out_width(self) -> int:
        return len(self.weights) * self.weights[0].shape[0]

    @property
    def in_blocks(self) -> int:
        return ceil_div(self.x.shape[1], self.block)

    @property
    def out_blocks(self) -> int:
        return ceil_div(self.out_width, self.block)

    def new_rows(self, width: int) -> Tensor:
        return self.x.new_empty((self.x.shape[0], width), dtype=self.dtype)

    def new_outputs(self) -> list[Tensor]:
        return [self.new_rows(weight.shape[0]) for weight in self.weights]

    def new_state(self) -> "FactState":
        return FactState(
            self.new_rows(0 if self.core is None else self.in_blocks * self.down.shape[-1]),
            self.new_rows(self.out_blocks * self.up.shape[-1]),
            self.x.new_empty((self.x.shape[0], 2 * (self.prologue == "layer_norm")), dtype=sum_dtype(self.dtype)),
        )


class FactState(NamedTuple):
    """What the forward pass leaves for the backward pass. None of it is wider than the rank space."""

    t: Tensor
    h: Tensor
    stats: Tensor  # LayerNorm's mean and reciprocal deviation


class AdapterCall(NamedTuple):
    """y = residual + scale * (act(x down^T + down_bias) up^T + up_bias); `add_input` makes x the residual."""

    x: Tensor
    down: Tensor
    up: Tensor
    down_bias: Tensor | None
    up_bias: Tensor | None
    scale: float
    activation: str
    add_input: bool

    def new_hidden(self, wanted: bool = True) -> Tensor:
        return self.x.new_empty((self.x.shape[0], self.down.shape[0] if wanted else 0))


class PfaCall(NamedTuple):
    frames: Tensor
    text: Tensor
    keys: Tensor | None  # None scores each frame's own CLS token
    mask: Tensor | None
    temperature: float
    mean: bool

    def new_weights(self) -> Tensor:
        return self.frames.new_empty(self.frames.shape[:2], dtype=sum_dtype(self.frames.dtype))


def gradient_buffers(tensors: Sequence[Tensor | None], needs: Sequence[bool]) -> list[Tensor | None]:
    return [torch.empty_like(t) if need and t is not None else None for t, need in zip(tensors, needs, strict=True)]
