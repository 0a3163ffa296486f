"""From dz to dx, through a norm or an activation."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..operands import load_tile
from ..primitives import activate, activate_backward, computed_once, store_tile
from ..product import Norm


class Through(NamedTuple):
    """dx = prologue'(x) dz + addend. dx may be dz, and is None if only z is wanted."""

    x: Tensor
    norm: Norm
    dz: Tensor | None
    addend: Tensor | None
    dx: Tensor | None


@triton.jit
def _finish(
    through: tl.tuple, dx: tl.tensor, rows: tl.tensor, cols: tl.tensor, ok: tl.tensor, STRIDE: tl.constexpr
) -> None:
    if through.addend is not None:
        dx += load_tile(through.addend, rows, cols, ok, STRIDE)
    store_tile(through.dx, dx, rows, cols, ok, STRIDE)


@triton.jit
def through_activation(
    through: tl.tuple,
    rows: tl.tensor,
    cols: tl.tensor,
    ok: tl.tensor,
    mine: tl.tensor,
    WIDTH: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
) -> tl.tensor:
    """Returns a tile of z, and writes dx where it is `mine`."""
    STRIDE: tl.constexpr = 2 * WIDTH if GATED else WIDTH
    x = load_tile(through.x, rows, cols, ok, STRIDE)
    z, other = activate(x, ACTIVATION), 1.0
    if GATED:
        other = load_tile(through.x, rows, WIDTH + cols, ok, STRIDE)
    if ACTIVATION != "none" and through.dx is not None:
        dz = load_tile(through.dz, rows, cols, mine, WIDTH)
        _finish(through, activate_backward(dz * other, x, ACTIVATION), rows, cols, mine, STRIDE)
        if GATED:
            _finish(through, dz * z, rows, WIDTH + cols, mine, STRIDE)
    if ACTIVATION != "none":
        z = computed_once(z * other)
    return z


@triton.jit
def through_norm(
    through: tl.tuple, rows: tl.tensor, row_ok: tl.tensor, WIDTH: tl.constexpr, BLOCK_K: tl.constexpr
) -> None:
    mean = tl.load(through.norm.stats + 2 * rows, row_ok, 0.0)[:, None]
    rstd = tl.load(through.norm.stats + 2 * rows + 1, row_ok, 0.0)[:, None]
    shift, tilt = tl.zeros((rows.shape[0], 1), tl.float32), tl.zeros((rows.shape[0], 1), tl.float32)
    for second_pass in tl.static_range(2):
        for k0 in range(0, WIDTH, BLOCK_K):
            cols = k0 + tl.arange(0, BLOCK_K)
            ok = row_ok[:, None] & (cols < WIDTH)[None, :]
            unit = (load_tile(through.x, rows, cols, ok, WIDTH) - mean) * rstd
            gamma = tl.load(through.norm.weight + cols, cols < WIDTH, 0.0).to(tl.float32)
            grad = load_tile(through.dz, rows, cols, ok, WIDTH) * gamma[None, :]
            if second_pass:
                _finish(through, (grad - (shift + unit * tilt) / WIDTH) * rstd, rows, cols, ok, WIDTH)
            else:
                if through.norm.rms is None:
                    shift += tl.sum(grad, 1, keep_dims=True)
                tilt += tl.sum(grad * unit, 1, keep_dims=True)
