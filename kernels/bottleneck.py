"""A whole adapter in one launch, while its bottleneck fits on chip. The input gradient has the same shape."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..numerics import ceil_div
from .launch import launch
from .primitives import activate, activate_backward, cast, dot, dot_precision
from .tiles import ALL_REGISTERS, Tiles


class Bottleneck(NamedTuple):
    """scale * (act(x down^T + down_bias) up^T + up_bias)"""

    down: Tensor
    up: Tensor
    down_bias: Tensor | None
    up_bias: Tensor | None
    scale: float
    activation: str


@triton.jit(do_not_specialize=["M"])
def bottleneck_kernel(
    x_ptr: tl.tensor,
    first_ptr: tl.tensor,
    second_ptr: tl.tensor,
    first_bias_ptr: tl.tensor,
    second_bias_ptr: tl.tensor,
    addend_ptr: tl.tensor,
    pre_ptr: tl.tensor,
    hidden_ptr: tl.tensor,
    out_ptr: tl.tensor,
    M: tl.tensor,
    scale: tl.tensor,
    D: tl.constexpr,
    R: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BACKWARD: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_R: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    DTYPE: tl.constexpr = x_ptr.dtype.element_ty
    row0 = tl.program_id(0).to(tl.int64) * BLOCK_M
    rows, ranks = tl.arange(0, BLOCK_M)[:, None], tl.arange(0, BLOCK_R)
    row_ok, rank_ok = row0 + rows < M, ranks < R

    # forward: x down^T;  backward: dy up
    acc = tl.zeros((BLOCK_M, BLOCK_R), tl.float32)
    for k0 in range(0, D, BLOCK_K):
        cols = k0 + tl.arange(0, BLOCK_K)
        x = tl.load(x_ptr + row0 * D + (rows * D + cols[None, :]), row_ok & (cols < D)[None, :], 0.0)
        if BACKWARD:
            first_at = cols[:, None] * R + ranks[None, :]
        else:
            first_at = cols[:, None] + ranks[None, :] * D
        acc = dot(x, tl.load(first_ptr + first_at, (cols < D)[:, None] & rank_ok[None, :], 0.0), acc, PRECISION)

    hidden_at, hidden_ok = rows * R + ranks[None, :], row_ok & rank_ok[None, :]
    if BACKWARD:
        pre = tl.load(pre_ptr + row0 * R + hidden_at, hidden_ok, 0.0).to(tl.float32)
        hidden = cast(activate_backward(acc * scale, pre, ACTIVATION), DTYPE)
    else:
        if first_bias_ptr is not None:
            acc += tl.load(first_bias_ptr + ranks, rank_ok, 0.0).to(tl.float32)[None, :]
        if pre_ptr is not None:
            tl.store(pre_ptr + row0 * R + hidden_at, cast(acc, DTYPE), hidden_ok)
        hidden = cast(activate(acc, ACTIVATION), DTYPE)
    if hidden_ptr is not None:
        tl.store(hidden_ptr + row0 * R + hidden_at, hidden, hidden_ok)

    # forward: addend + scale * (hidden up^T + bias);  backward: addend + dpre down
    if out_ptr is not None:
        for n0 in range(0, D, BLOCK_K):
            outs = n0 + tl.arange(0, BLOCK_K)[None, :]
            if BACKWARD:
                second_at = ranks[:, None] * D + outs
            else:
                second_at = ranks[:, None] + outs * R
            second = tl.load(second_ptr + second_at, rank_ok[:, None] & (outs < D), 0.0)
            y = dot(hidden, second, tl.zeros((BLOCK_M, BLOCK_K), tl.float32), PRECISION)
            if second_bias_ptr is not None:
                y += tl.load(second_bias_ptr + outs, outs < D, 0.0).to(tl.float32)
            if not BACKWARD:
                y *= scale
            if addend_ptr is not None:
                y += tl.load(addend_ptr + row0 * D + (rows * D + outs), row_ok & (outs < D), 0.0).to(tl.float32)
            tl.store(out_ptr + row0 * D + (rows * D + outs), cast(y, DTYPE), row_ok & (outs < D))


def _launch(layer: Bottleneck, tiles: Tiles, backward: bool, x: Tensor, *pointers: Tensor | None) -> None:
    rows, width = x.shape
    launch(
        bottleneck_kernel,
        ceil_div(rows, tiles.m),
        x,
        *pointers,
        rows,
        layer.scale,
        D=width,
        R=layer.down.shape[0],
        ACTIVATION=layer.activation,
        BACKWARD=backward,
        PRECISION=dot_precision(x.dtype),
        BLOCK_M=tiles.m,
        BLOCK_R=tiles.n,
        BLOCK_K=tiles.k,
        num_warps=tiles.warps,
        num_stages=tiles.stages,
        maxnreg=ALL_REGISTERS,
    )


def bottleneck_forward(
    layer: Bottleneck,
    tiles: Tiles,
    x: Tensor,
    residual: Tensor | None,
    pre: Tensor | None,
    hidden: Tensor | None,
    y: Tensor,
) -> None:
    _launch(layer, tiles, False, x, layer.down, layer.up, layer.down_bias, layer.up_bias, residual, pre, hidden, y)


def bottleneck_backward(
    layer: Bottleneck, tiles: Tiles, dy: Tensor, addend: Tensor | None, pre: Tensor, dpre: Tensor, dx: Tensor | None
) -> None:
    _launch(layer, tiles, True, dy, layer.up, layer.down, None, None, addend, pre, dpre, dx)
