"""A tile of rows on its way through rank space. These are the stages of `project_kernel`.

Each stage writes its rows and the next reads them back from cache, which frees the register use from the rank.
"""

import triton
import triton.language as tl

from ..operands import bias_row, core_tile, input_tile, load_tile
from ..primitives import cast, dot, store_tile


@triton.jit
def draw_keep(narrow: tl.tuple, rows: tl.tensor, row_ok: tl.tensor, LAYOUT: tl.constexpr) -> None:
    WIDTH: tl.constexpr = LAYOUT.outer.blocks * LAYOUT.outer.rank
    for i in tl.static_range(len(narrow.noise)):
        for n0 in range(0, LAYOUT.noise_edges[i + 1] - LAYOUT.noise_edges[i], 32):
            cols = n0 + tl.arange(0, 32)
            ok = row_ok[:, None] & (LAYOUT.noise_edges[i] + cols < LAYOUT.noise_edges[i + 1])[None, :]
            noise = load_tile(narrow.noise[i], rows, cols, ok, LAYOUT.noise_edges[i + 1] - LAYOUT.noise_edges[i])
            keep_at = rows[:, None] * WIDTH + LAYOUT.noise_edges[i] + cols[None, :]
            tl.store(narrow.keep + keep_at, noise >= narrow.dropout, ok)


@triton.jit
def _dropped(
    tile: tl.tensor, narrow: tl.tuple, rows: tl.tensor, cols: tl.tensor, ok: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    tile *= narrow.scale
    if narrow.keep is not None:
        tile *= load_tile(narrow.keep, rows, cols, ok, WIDTH)
    return tile


@triton.jit
def read_span(
    wide: tl.tuple,
    narrow: tl.tuple,
    z_ptr: tl.tensor,
    rows: tl.tensor,
    row_ok: tl.tensor,
    mean: tl.tensor,
    rstd: tl.tensor,
    tokens: tl.tensor,
    LAYOUT: tl.constexpr,
    INDEX: tl.constexpr,
    Z_STRIDE: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    """Writes one span of z, if z is wanted, and its blocks of `first`."""
    SIDE: tl.constexpr = LAYOUT.inner
    SPAN: tl.constexpr = SIDE.spans[INDEX]
    PRECISION: tl.constexpr = LAYOUT.precision
    if SPAN.first_block >= 0:
        DTYPE: tl.constexpr = narrow.first.dtype.element_ty
        for block in range((SPAN.width + SIDE.block - 1) // SIDE.block):
            factor_ptr = narrow.inner_factor + (SPAN.first_block + block) * SIDE.factor_stride
            for r0 in range(0, SIDE.rank, TILES.n):
                ranks = r0 + tl.arange(0, TILES.n)
                acc = tl.full((TILES.m, TILES.n), 0.0, tl.float32)
                for k0 in range(0, SIDE.block, TILES.k):
                    in_block = k0 + tl.arange(0, TILES.k)
                    cols = block * SIDE.block + in_block
                    col_ok = (in_block < SIDE.block) & (cols < SPAN.width)
                    z = cast(input_tile(wide, rows, row_ok, cols, col_ok, mean, rstd, tokens, LAYOUT, INDEX), DTYPE)
                    if z_ptr is not None:
                        mine = row_ok[:, None] & col_ok[None, :] & (r0 == 0)
                        store_tile(z_ptr + SPAN.start, z, rows, cols, mine, Z_STRIDE)
                    factor_ok = col_ok[:, None] & (ranks < SIDE.rank)[None, :]
                    factor = load_tile(factor_ptr, in_block, ranks, factor_ok, SIDE.rank)
                    acc = dot(z, cast(factor, DTYPE), acc, PRECISION)
                slots = (SPAN.first_block + block) * SIDE.rank + ranks
                ok = row_ok[:, None] & (ranks < SIDE.rank)[None, :]
                if LAYOUT.backward or len(narrow.cores) == 0:
                    acc = _dropped(acc, narrow, rows, slots, ok, SIDE.blocks * SIDE.rank)
                store_tile(narrow.first, acc, rows, slots, ok, SIDE.blocks * SIDE.rank)
    elif z_ptr is not None:
        for k0 in range(0, SPAN.width, TILES.k):
            cols = k0 + tl.arange(0, TILES.k)
            z = input_tile(wide, rows, row_ok, cols, cols < SPAN.width, mean, rstd, tokens, LAYOUT, INDEX)
            store_tile(z_ptr + SPAN.start, z, rows, cols, row_ok[:, None] & (cols < SPAN.width)[None, :], Z_STRIDE)


@triton.jit
def mix(narrow: tl.tuple, rows: tl.tensor, row_ok: tl.tensor, LAYOUT: tl.constexpr, TILES: tl.constexpr) -> None:
    """second = first core"""
    FIRST: tl.constexpr = LAYOUT.inner.blocks * LAYOUT.inner.rank
    SECOND: tl.constexpr = LAYOUT.outer.blocks * LAYOUT.outer.rank
    DTYPE: tl.constexpr = narrow.first.dtype.element_ty
    PRECISION: tl.constexpr = LAYOUT.precision
    for q0 in range(0, SECOND, TILES.n):
        q = q0 + tl.arange(0, TILES.n)
        acc = tl.full((TILES.m, TILES.n), 0.0, tl.float32)
        for p0 in tl.range(0, FIRST, TILES.n, num_stages=1):
            p = p0 + tl.arange(0, TILES.n)
            first = load_tile(narrow.first, rows, p, row_ok[:, None] & (p < FIRST)[None, :], FIRST)
            core_ok = (p < FIRST)[:, None] & (q < SECOND)[None, :]
            if LAYOUT.backward:
                core = core_tile(narrow.cores, q[None, :], p[:, None], core_ok, LAYOUT)
            else:
                core = core_tile(narrow.cores, p[:, None], q[None, :], core_ok, LAYOUT)
            acc = dot(cast(first, DTYPE), cast(core, DTYPE), acc, PRECISION)
        ok = row_ok[:, None] & (q < SECOND)[None, :]
        if not LAYOUT.backward:
            acc = _dropped(acc, narrow, rows, q, ok, SECOND)
        store_tile(narrow.second, acc, rows, q, ok, SECOND)


@triton.jit
def append(
    narrow: tl.tuple, z_ptr: tl.tensor, rows: tl.tensor, row_ok: tl.tensor, LAYOUT: tl.constexpr, Z_STRIDE: tl.constexpr
) -> None:
    """Fills the rest of z's rows with `second`, and then with zeros."""
    SECOND: tl.constexpr = LAYOUT.outer.blocks * LAYOUT.outer.rank
    for q0 in range(0, Z_STRIDE - LAYOUT.inner.width, 64):
        q = q0 + tl.arange(0, 64)
        second = load_tile(narrow.second, rows, q, row_ok[:, None] & (q < SECOND)[None, :], SECOND)
        ok = row_ok[:, None] & (LAYOUT.inner.width + q < Z_STRIDE)[None, :]
        store_tile(z_ptr + LAYOUT.inner.width, second, rows, q, ok, Z_STRIDE)


@triton.jit
def seed_span(
    narrow: tl.tuple,
    biases: tl.tuple,
    addend_ptr: tl.tensor,
    seed_ptr: tl.tensor,
    rows: tl.tensor,
    row_ok: tl.tensor,
    LAYOUT: tl.constexpr,
    INDEX: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    """seed = second outer_factor^T + bias + addend, on one span of the outer side."""
    SIDE: tl.constexpr = LAYOUT.outer
    SPAN: tl.constexpr = SIDE.spans[INDEX]
    STEP: tl.constexpr = SIDE.block if SPAN.first_block >= 0 else SPAN.width
    DTYPE: tl.constexpr = seed_ptr.dtype.element_ty
    PRECISION: tl.constexpr = LAYOUT.precision
    for block in range((SPAN.width + STEP - 1) // STEP):
        for k0 in range(0, STEP, TILES.k):
            in_block = k0 + tl.arange(0, TILES.k)
            cols = SPAN.start + block * STEP + in_block
            col_ok = (in_block < STEP) & (cols < SPAN.start + SPAN.width)
            acc = tl.full((TILES.m, TILES.k), 0.0, tl.float32)
            if SPAN.first_block >= 0:
                second_ptr = narrow.second + (SPAN.first_block + block) * SIDE.rank
                factor_ptr = narrow.outer_factor + (SPAN.first_block + block) * SIDE.factor_stride
                for r0 in tl.range(0, SIDE.rank, TILES.n, num_stages=1):
                    ranks = r0 + tl.arange(0, TILES.n)
                    rank_ok = (ranks < SIDE.rank)[None, :]
                    second = load_tile(second_ptr, rows, ranks, row_ok[:, None] & rank_ok, SIDE.blocks * SIDE.rank)
                    factor = load_tile(factor_ptr, in_block, ranks, col_ok[:, None] & rank_ok, SIDE.rank)
                    acc = dot(cast(second, DTYPE), tl.trans(cast(factor, DTYPE)), acc, PRECISION)
            ok = row_ok[:, None] & col_ok[None, :]
            acc += bias_row(biases, cols, LAYOUT)[None, :]
            if addend_ptr is not None:
                acc += load_tile(addend_ptr, rows, cols, ok, SIDE.width)
            store_tile(seed_ptr, acc, rows, cols, ok, SIDE.width)
