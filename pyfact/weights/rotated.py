"""A frozen product in int8, in both directions, in plain torch. It is the kernels' twin.

H is block-diagonal, with Hadamard blocks of 64, and is its own inverse. It spreads each outlier over 64 entries.

    once       H W H = diag(s) Q
    forward    y  = (round(z H) Q^T * row scale * s) H
    backward   dz = (round((dy H) * s) Q * row scale) H

Widths are padded with zeros to whole blocks. So `values` is the padded Q, the one tensor of `scales` is the padded s
in fp32, and the codec has the weight's own shape.
"""

from collections.abc import Sequence
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from ..numerics import ceil_div, sum_dtype
from .base import Codec, Weight

CODEC = "int8"
BLOCK = 64
LARGEST = 127  # -128 is left out, so that the range is symmetric
SMALLEST_PEAK = 1e-30  # gives a row of zeros a scale
WIDEST = 2**17  # a sum of so many products still fits in int32
_ENTRIES_AT_ONCE = 2**20  # while a weight is encoded or decoded


def padded(width: int) -> int:
    return ceil_div(width, BLOCK) * BLOCK


def is_rotated(weight: Weight[Tensor]) -> bool:
    return weight.codec is not None and weight.codec.name == CODEC


def _hadamard(like: Tensor) -> Tensor:
    """One block of H. Its sign at [i, j] is the parity of the bits that i and j share."""
    places = 2 ** torch.arange(BLOCK.bit_length() - 1, device=like.device)
    bits = torch.arange(BLOCK, device=like.device)[:, None] // places % 2
    parity = (bits[:, None] * bits).sum(-1) % 2
    return (1 - 2 * parity).to(like.dtype) / BLOCK**0.5


def rotate(x: Tensor) -> Tensor:
    """x H, with x padded to whole blocks, in at least fp32."""
    x = F.pad(x.to(sum_dtype(x.dtype)), (0, padded(x.shape[-1]) - x.shape[-1]))
    return (x.unflatten(-1, (-1, BLOCK)) @ _hadamard(x)).flatten(-2)


def round_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    """Whole numbers in x's dtype, and a scale for each row."""
    scale = x.abs().amax(-1, keepdim=True).clamp_min(SMALLEST_PEAK) / LARGEST
    return (x / scale).round(), scale


def _rotate_both_sides(matrix: Tensor) -> Tensor:
    """H matrix H. Through a transpose, the second product would take many times as long."""
    rows = F.pad(rotate(matrix), (0, 0, 0, padded(len(matrix)) - len(matrix)))
    return (_hadamard(rows) @ rows.unflatten(0, (-1, BLOCK))).flatten(0, 1)


def _strips(height: int, width: int) -> list[slice]:
    """Whole blocks of rows, so that no float copy of a large weight is ever made."""
    rows = padded(ceil_div(_ENTRIES_AT_ONCE, width))
    return [slice(top, top + rows) for top in range(0, height, rows)]


def _without_autocast(like: Tensor) -> torch.autocast:
    return torch.autocast("cpu" if like.is_meta else like.device.type, enabled=False)


def encode(matrix: Tensor) -> Weight[Tensor]:
    """An [out, in] weight in int8."""
    height, width = matrix.shape
    if max(height, width) > WIDEST:
        raise ValueError(f"a weight in int8 has at most {WIDEST:,} rows and columns; got {height:,} x {width:,}")
    values = matrix.new_empty((padded(height), padded(width)), dtype=torch.int8)
    scales = matrix.new_empty(padded(height), dtype=torch.float32)
    with _without_autocast(matrix):
        for strip in _strips(height, width):
            whole, scale = round_rows(_rotate_both_sides(matrix.detach()[strip].float()))
            values[strip] = whole
            scales[strip] = scale[:, 0]
    return Weight(values, (scales,), Codec(CODEC, (height, width)))


def decode(values: Tensor, scales: Sequence[Tensor], codec: Codec, dtype: torch.dtype) -> Tensor:
    """The matrix that a weight in int8 stands for."""
    height, width = codec.shape
    matrix = values.new_empty((height, width), dtype=dtype)
    with _without_autocast(values):
        for strip in _strips(height, width):
            rows = matrix[strip]
            scaled = values[strip].to(sum_dtype(dtype)) * scales[0][strip, None]
            rows.copy_(_rotate_both_sides(scaled)[: len(rows), :width])
    return matrix


def _multiply(x: Tensor, values: Tensor, scales: Tensor, width: int, backward: bool) -> Tensor:
    """The weight's scales lie along the backward sum, so there they move onto x before it is rounded."""
    with _without_autocast(x):
        if backward:
            whole, row_scale = round_rows(rotate(x) * scales)
            sums = whole @ values.to(whole.dtype)
        else:
            whole, row_scale = round_rows(rotate(x))
            sums = F.linear(whole, values.to(whole.dtype)) * scales
        return rotate(sums * row_scale)[..., :width].to(x.dtype).contiguous()


class _Context(Protocol):
    saved_tensors: tuple[Tensor, ...]
    widths: tuple[int, int]  # of x and of the result
    is_backward: bool

    def save_for_backward(self, *tensors: Tensor) -> None: ...

    def save_for_forward(self, *tensors: Tensor) -> None: ...


class _Product(torch.autograd.Function):
    """Rounding has no slope, so each derivative is that of the linear map, itself taken in int8."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, values: Tensor, scales: Tensor, width: int, backward: bool) -> Tensor:
        return _multiply(x, values, scales, width, backward)

    @staticmethod
    def setup_context(ctx: _Context, inputs: tuple[Tensor, Tensor, Tensor, int, bool], output: Tensor) -> None:
        x, values, scales, width, backward = inputs
        ctx.save_for_backward(values, scales)
        ctx.save_for_forward(values, scales)
        ctx.widths = x.shape[-1], width
        ctx.is_backward = backward

    @staticmethod
    def backward(ctx: _Context, dy: Tensor) -> tuple[Tensor, None, None, None, None]:  # type: ignore[override]
        return _Product.apply(dy, *ctx.saved_tensors, ctx.widths[0], not ctx.is_backward), None, None, None, None

    @staticmethod
    def jvp(ctx: _Context, dx: Tensor, *_: Tensor | None) -> Tensor:  # type: ignore[override]
        return _Product.apply(dx, *ctx.saved_tensors, ctx.widths[1], ctx.is_backward)


def product(z: Tensor, weight: Weight[Tensor]) -> Tensor:
    """z weight^T, in z's dtype."""
    return _Product.apply(z, weight.values, weight.scales[0], weight.shape[0], False)


def backward_product(dy: Tensor, weight: Weight[Tensor]) -> Tensor:
    """dy weight, in dy's dtype."""
    return _Product.apply(dy, weight.values, weight.scales[0], weight.shape[1], True)
