"""A whole linear on a few rows, such as one token, in one launch and without a backward pass.

Rows cannot fill the GPU here, so the programs share out the columns, and each finds t for itself.
"""

import triton
import triton.language as tl
from torch import Tensor

from ...numerics import ceil_div
from ..launch import launch
from ..operands import (
    bias_row,
    core_tile,
    diagonal_tile,
    input_tile,
    load_tile,
    locate,
    row_statistics,
    scaled,
    weight_tile,
)
from ..primitives import cast, dot, store_tile, triton_dtype
from ..product import Product, Scaling
from ..tiles import ALL_REGISTERS, few_rows_tiles


@triton.jit
def _expanded(
    t: tl.tensor,
    ts: tl.tensor,
    t_ok: tl.tensor,
    narrow: tl.tuple,
    cols: tl.tensor,
    acc: tl.tensor,
    LAYOUT: tl.constexpr,
) -> tl.tensor:
    """Adds what the columns `ts` of t give to the output's columns `cols`."""
    OUTER: tl.constexpr = LAYOUT.outer
    PRECISION: tl.constexpr = LAYOUT.precision
    block, within = locate(cols, OUTER)
    if len(narrow.cores) == 0:
        up = diagonal_tile(narrow.outer_factor, block, within, ts, OUTER)
        acc = dot(t, tl.trans(cast(up, t.dtype)), acc, PRECISION)
    else:
        begin, end = tl.min(tl.where(block < 0, OUTER.blocks, block)) * OUTER.rank, (tl.max(block) + 1) * OUTER.rank
        for h0 in tl.range(begin, end, 16, num_stages=1):
            hs = h0 + tl.arange(0, 16)
            core = core_tile(narrow.cores, ts[:, None], hs[None, :], t_ok[:, None] & (hs < end)[None, :], LAYOUT)
            h = dot(t, cast(core, t.dtype), tl.zeros((t.shape[0], 16), tl.float32), PRECISION)
            up = diagonal_tile(narrow.outer_factor, block, within, hs, OUTER)
            acc = dot(cast(h, t.dtype), tl.trans(cast(up, t.dtype)), acc, PRECISION)
    return acc


@triton.jit(do_not_specialize=["M", "tokens"])
def few_rows_kernel(
    wide: tl.tuple,
    narrow: tl.tuple,
    frozen: tl.tuple,
    scaling: tl.tuple,
    addend_ptr: tl.tensor,
    out_ptr: tl.tensor,
    M: tl.tensor,
    tokens: tl.tensor,
    LAYOUT: tl.constexpr,
    DTYPE: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    INNER: tl.constexpr = LAYOUT.inner
    PRECISION: tl.constexpr = LAYOUT.precision
    rows, cols = tl.arange(0, TILES.m), tl.program_id(0) * TILES.n + tl.arange(0, TILES.n)
    row_ok, col_ok = rows < M, cols < LAYOUT.outer.width
    mean, rstd = 0.0, 1.0
    if wide.norm.weight is not None:
        mean, rstd = row_statistics(wide.sources[0], rows, row_ok, wide.norm, INNER.width, TILES.k)

    update = tl.full((TILES.m, TILES.n), 0.0, tl.float32)
    for block in range(INNER.blocks):
        for r0 in range(0, INNER.rank, 16):
            ranks = r0 + tl.arange(0, 16)
            t = tl.full((TILES.m, 16), 0.0, tl.float32)
            for k0 in range(0, INNER.block, TILES.k):
                in_block = k0 + tl.arange(0, TILES.k)
                inner = block * INNER.block + in_block
                inner_ok = (in_block < INNER.block) & (inner < INNER.width)
                z = input_tile(wide, rows, row_ok, inner, inner_ok, mean, rstd, tokens, LAYOUT, 0)
                down_ptr, down_ok = narrow.inner_factor + block * INNER.factor_stride, (ranks < INNER.rank)[None, :]
                down = load_tile(down_ptr, in_block, ranks, inner_ok[:, None] & down_ok, INNER.rank)
                t = dot(cast(z, DTYPE), cast(down, DTYPE), t, PRECISION)
            update = _expanded(
                cast(t, DTYPE), block * INNER.rank + ranks, ranks < INNER.rank, narrow, cols, update, LAYOUT
            )

    acc = update * narrow.scale + bias_row(frozen.biases, cols, LAYOUT)[None, :]
    for k0 in range(0, INNER.width, TILES.k):
        inner = k0 + tl.arange(0, TILES.k)
        z = input_tile(wide, rows, row_ok, inner, inner < INNER.width, mean, rstd, tokens, LAYOUT, 0)
        weight = weight_tile(frozen.weights, cols, inner, inner < INNER.width, LAYOUT)
        acc = dot(cast(z, DTYPE), tl.trans(cast(weight, DTYPE)), acc, PRECISION)
    acc = scaled(acc, scaling, rows, row_ok, cols, col_ok, tokens, LAYOUT.outer.width)
    if addend_ptr is not None:
        acc += load_tile(addend_ptr, rows, cols, row_ok[:, None] & col_ok[None, :], LAYOUT.outer.width)
    store_tile(out_ptr, acc, rows, cols, row_ok[:, None] & col_ok[None, :], LAYOUT.outer.width)


def few_rows(out: Tensor, product: Product, scaling: Scaling, addend: Tensor | None) -> None:
    """out = scaling * product + addend, for a forward product with an update and no dropout."""
    tiles = few_rows_tiles(product)
    launch(
        few_rows_kernel,
        ceil_div(product.layout.outer.width, tiles.n),
        *(product.wide, product.narrow, product.frozen, scaling, addend, out, product.rows, product.tokens),
        LAYOUT=product.layout,
        DTYPE=triton_dtype(product.dtype),
        TILES=tiles,
        num_warps=tiles.warps,
        num_stages=tiles.stages,
        maxnreg=ALL_REGISTERS,
    )
