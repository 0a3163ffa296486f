"""The norms of q's and k's heads and rotary positions. A program takes some rows of one head, in either direction."""

from collections.abc import Sequence
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..numerics import ceil_div
from .launch import launch
from .operands import load_tile
from .primitives import store_tile
from .tiles import power_of_two

_NO_NORM = None, 0.0
_TILE_ENTRIES = 1024


class Heads(NamedTuple):
    queries: int  # how many q has
    keys: int  # how many k has, and v
    width: int
    turned: int  # the leading columns of a head that rotate
    interleaved: bool


@triton.jit
def _partners(cols: tl.tensor, HEADS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The column that each is mixed with, and the sign with which that one's entry comes in."""
    if HEADS.interleaved:
        partners, leads = cols ^ 1, cols % 2 == 0
    else:
        partners, leads = (cols + HEADS.turned // 2) % HEADS.turned, cols < HEADS.turned // 2
    return partners, tl.where(leads, -1.0, 1.0)[None, :]


@triton.jit
def _reciprocal_rms(x: tl.tensor, eps: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return 1.0 / tl.sqrt(tl.sum(x * x, 1) / WIDTH + eps)[:, None]


@triton.jit
def _gains(gain_ptr: tl.tensor, cols: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return tl.load(gain_ptr + cols, cols < WIDTH, 0.0).to(tl.float32)[None, :]


@triton.jit
def _head(
    source_ptr: tl.tensor,
    x_ptr: tl.tensor,
    tables: tl.tuple,
    norm: tl.tuple,
    tile: tl.tuple,
    STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    BACKWARD: tl.constexpr,
) -> tl.tensor:
    """A head of q or of k, or its gradient."""
    rows, positions, cols, ok = tile
    cos_ptr, sin_ptr = tables
    gain_ptr, eps = norm
    y = load_tile(source_ptr, rows, cols, ok, STRIDE)
    if gain_ptr is not None and not BACKWARD:
        reciprocal = _reciprocal_rms(y, eps, HEADS.width)
        y *= reciprocal * _gains(gain_ptr, cols, HEADS.width)
    if cos_ptr is not None:
        turns = ok & (cols < HEADS.turned)[None, :]
        partners, signs = _partners(cols, HEADS)
        other = load_tile(source_ptr, rows, partners, turns, STRIDE)
        if BACKWARD:
            crossed = -signs * load_tile(sin_ptr, positions, partners, turns, HEADS.turned)
        else:
            crossed = signs * load_tile(sin_ptr, positions, cols, turns, HEADS.turned)
            if gain_ptr is not None:
                other *= reciprocal * _gains(gain_ptr, partners, HEADS.width)
        y = tl.where(turns, y * load_tile(cos_ptr, positions, cols, turns, HEADS.turned) + other * crossed, y)
    if gain_ptr is not None and BACKWARD:
        x = load_tile(x_ptr, rows, cols, ok, (HEADS.queries + 2 * HEADS.keys) * HEADS.width)
        reciprocal = _reciprocal_rms(x, eps, HEADS.width)
        unit = x * reciprocal
        dunit = y * _gains(gain_ptr, cols, HEADS.width)
        y = (dunit - unit * (tl.sum(dunit * unit, 1) / HEADS.width)[:, None]) * reciprocal
    return y


@triton.jit(do_not_specialize=["M", "table_rows"])
def rotary_kernel(
    sources: tl.tuple,
    x_ptr: tl.tensor,
    tables: tl.tuple,
    q_norm: tl.tuple,
    k_norm: tl.tuple,
    out_ptr: tl.tensor,
    M: tl.tensor,
    table_rows: tl.tensor,
    HEADS: tl.constexpr,
    BACKWARD: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    COUNT: tl.constexpr = HEADS.queries + 2 * HEADS.keys
    WIDE: tl.constexpr = COUNT * HEADS.width
    K_START: tl.constexpr = HEADS.queries * HEADS.width
    K_WIDTH: tl.constexpr = HEADS.keys * HEADS.width
    Q_STRIDE: tl.constexpr = WIDE if len(sources) == 1 else K_START
    K_STRIDE: tl.constexpr = WIDE if len(sources) == 1 else K_WIDTH
    start = tl.program_id(0) % COUNT * HEADS.width
    rows = (tl.program_id(0) // COUNT).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    cols = tl.arange(0, COLUMNS)
    ok = (rows < M)[:, None] & (cols < HEADS.width)[None, :]
    tile = rows, rows % table_rows, cols, ok
    q_ptr = sources[0] + start
    if len(sources) == 1:
        k_ptr = q_ptr
        v_ptr = q_ptr
    else:
        k_ptr = sources[1] + (start - K_START)
        v_ptr = sources[2] + (start - K_START - K_WIDTH)
    if start < K_START:
        y = _head(q_ptr, x_ptr + start, tables, q_norm, tile, Q_STRIDE, HEADS, BACKWARD)
    elif start < K_START + K_WIDTH:
        y = _head(k_ptr, x_ptr + start, tables, k_norm, tile, K_STRIDE, HEADS, BACKWARD)
    else:
        y = load_tile(v_ptr, rows, cols, ok, K_STRIDE)
    store_tile(out_ptr + start, y, rows, cols, ok, WIDE)


def rotary(
    out: Tensor,
    sources: Sequence[Tensor],
    heads: Heads,
    tables: tuple[Tensor | None, Tensor | None],
    norms: Sequence[tuple[Tensor, float]],
    *,
    backward: bool = False,
    x: Tensor | None = None,
) -> Tensor:
    """`sources` are q, k and v, apart or side by side; backwards, the gradients of the results. Norms then need `x`."""
    rows = out.shape[:-1].numel()
    columns = power_of_two(heads.width)
    tile_rows = max(_TILE_ENTRIES // columns, 1)
    launch(
        rotary_kernel,
        ceil_div(rows, tile_rows) * (heads.queries + 2 * heads.keys),
        tuple(sources),
        out if x is None else x,
        tables,
        *(norms or (_NO_NORM, _NO_NORM)),
        out,
        rows,
        1 if tables[0] is None else tables[0].shape[:-1].numel(),
        HEADS=heads,
        BACKWARD=backward,
        ROWS=tile_rows,
        COLUMNS=columns,
    )
    return out
