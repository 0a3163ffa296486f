"""The GEMM in int8. Its epilogue is the way back out: the scales and H, then the update and neighbours in floats."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ...numerics import ceil_div
from ...weights import rotated
from ..launch import launch
from ..operands import bias_row, diagonal_tile, load_tile, locate, scaled
from ..primitives import cast, dot, store_tile, triton_dtype
from ..product import Frozen, Product, Scaling, Side, edges, widths_between
from ..tiles import int8_register_limit, int8_tiles
from .hadamard import BLOCK, hadamard_block, rotate
from .rounding import Bands, Rounded, inner_and_outer_bands


class Grid(NamedTuple):
    """What is compiled in, beside the product's layout."""

    inner: Bands
    outer: Bands
    tile_edges: tuple[int, ...]  # of each outer band's tiles of columns
    reach: int  # the most columns of the narrow array that one block of H meets


class Output(NamedTuple):
    """out = scaling * (the frozen product + biases + narrow factor^T) + addend"""

    out: Tensor
    narrow: Tensor | None
    factor: Tensor | None
    scaling: Scaling
    addend: Tensor | None


@triton.jit
def _blocks_before(column: tl.tensor, SIDE: tl.constexpr) -> tl.tensor:
    """How many of the factor's blocks end before this column."""
    count = column * 0
    for i in tl.static_range(len(SIDE.spans)):
        if SIDE.spans[i].first_block >= 0:
            place = tl.maximum(column - SIDE.spans[i].start, 0)
            whole_span = (SIDE.spans[i].width + SIDE.block - 1) // SIDE.block
            count += tl.where(place < SIDE.spans[i].width, place // SIDE.block, whole_span)
    return count


@triton.jit
def _finish_block(
    tile: tl.tensor,
    output: tl.tuple,
    biases: tl.tuple,
    rows: tl.tensor,
    row_ok: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    tokens: tl.tensor,
    LAYOUT: tl.constexpr,
    GRID: tl.constexpr,
    DTYPE: tl.constexpr,
) -> None:
    """Writes one block of H's columns from `first` on. Those from `end` on are padding."""
    SIDE: tl.constexpr = LAYOUT.outer
    SLOTS: tl.constexpr = SIDE.blocks * SIDE.rank
    PRECISION: tl.constexpr = LAYOUT.precision
    cols = first + tl.arange(0, BLOCK)
    acc = rotate(tile, hadamard_block(), DTYPE)
    if output.narrow is not None:
        block, within = locate(cols, SIDE)
        first_slot = _blocks_before(first, SIDE) * SIDE.rank
        for r0 in tl.range(0, GRID.reach, 16, num_stages=1):
            slots = first_slot + r0 + tl.arange(0, 16)
            narrow = load_tile(output.narrow, rows, slots, row_ok[:, None] & (slots < SLOTS)[None, :], SLOTS)
            factor = diagonal_tile(output.factor, block, within, slots, SIDE)
            acc = dot(cast(narrow, DTYPE), tl.trans(cast(factor, DTYPE)), acc, PRECISION)
    acc += bias_row(biases, cols, LAYOUT)[None, :]
    acc = scaled(acc, output.scaling, rows, row_ok, cols, cols < end, tokens, SIDE.width)
    ok = row_ok[:, None] & (cols < end)[None, :]
    if output.addend is not None:
        acc += load_tile(output.addend, rows, cols, ok, SIDE.width)
    store_tile(output.out, acc, rows, cols, ok, SIDE.width)


@triton.jit
def _sums(
    a_ptr: tl.tensor,
    b_ptr: tl.tensor,
    row_ok: tl.tensor,
    col_ok: tl.tensor,
    LENGTH: tl.constexpr,
    STRIDE: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """a b^T, exactly. Each step has two dots: with one, Triton 3.8 repacks every byte of its operands on Ampere."""
    HALF: tl.constexpr = BLOCK_K // 2
    inner = tl.arange(0, HALF)
    a_at = tl.arange(0, row_ok.shape[0])[:, None] * STRIDE + inner[None, :]
    b_at = tl.arange(0, col_ok.shape[0])[None, :] * STRIDE + inner[:, None]
    sums = tl.zeros((row_ok.shape[0], col_ok.shape[0]), tl.int32)
    for k0 in range(0, LENGTH, BLOCK_K):
        for half in tl.static_range(2):
            a = tl.load(a_ptr + (k0 + half * HALF) + a_at, row_ok[:, None], 0)
            b = tl.load(b_ptr + (k0 + half * HALF) + b_at, col_ok[None, :], 0)
            sums = tl.dot(a, b, sums, out_dtype=tl.int32)
    return sums


@triton.jit(do_not_specialize=["M", "tokens"])
def int8_gemm_kernel(
    rounded: tl.tuple,
    frozen: tl.tuple,
    output: tl.tuple,
    M: tl.tensor,
    tokens: tl.tensor,
    LAYOUT: tl.constexpr,
    GRID: tl.constexpr,
    DTYPE: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    INNER: tl.constexpr = GRID.inner
    OUTER: tl.constexpr = GRID.outer
    INNER_BANDS: tl.constexpr = len(INNER.edges) - 1
    OUTER_BANDS: tl.constexpr = len(OUTER.edges) - 1
    DEPTH: tl.constexpr = INNER.padded[INNER_BANDS]
    PER_ROW: tl.constexpr = GRID.tile_edges[OUTER_BANDS]
    # A tile never straddles two weights. Neighbouring programs share their rows, and the weight stays in L2.
    tile = tl.program_id(0) % PER_ROW
    row0 = (tl.program_id(0) // PER_ROW).to(tl.int64) * TILES.m
    rows = row0 + tl.arange(0, TILES.m)
    row_ok = rows < M
    b_ptr, left, start, end = frozen.weights[0], tile * TILES.n, 0, OUTER.edges[1]
    if not LAYOUT.backward:
        scales_ptr = frozen.scales[0]
        for i in tl.static_range(1, OUTER_BANDS):
            reached = tile >= GRID.tile_edges[i]
            b_ptr = tl.where(reached, frozen.weights[i], b_ptr)
            scales_ptr = tl.where(reached, frozen.scales[i], scales_ptr)
            left = tl.where(reached, (tile - GRID.tile_edges[i]) * TILES.n, left)
            start = tl.where(reached, OUTER.edges[i], start)
            end = tl.where(reached, OUTER.edges[i + 1], end)
    within = left + tl.arange(0, TILES.n)
    col_ok = within < (end - start + BLOCK - 1) // BLOCK * BLOCK

    a_ptr = rounded.whole + row0 * DEPTH
    b_ptr += left.to(tl.int64) * DEPTH
    for i in tl.static_range(INNER_BANDS):
        at = INNER.padded[i]
        sums = _sums(a_ptr + at, b_ptr + at, row_ok, col_ok, INNER.padded[i + 1] - INNER.padded[i], DEPTH, TILES.k)
        term = sums.to(tl.float32) * tl.load(rounded.row_scales + rows * INNER_BANDS + i, row_ok, 0.0)[:, None]
        if i == 0:
            acc = term
        else:
            acc += term
    if not LAYOUT.backward:
        acc *= tl.load(scales_ptr + within, col_ok, 0.0)[None, :]

    first = start + left
    if TILES.n > BLOCK:
        acc, second = tl.split(tl.permute(tl.reshape(acc, (TILES.m, 2, BLOCK)), (0, 2, 1)))
        _finish_block(second, output, frozen.biases, rows, row_ok, first + BLOCK, end, tokens, LAYOUT, GRID, DTYPE)
    _finish_block(acc, output, frozen.biases, rows, row_ok, first, end, tokens, LAYOUT, GRID, DTYPE)


def _reach(side: Side, bands: Bands) -> int:
    """In columns of the narrow array. Where the edges of all blocks are multiples of 64, it is the rank."""
    adapted = [span for span in side.spans if span.first_block >= 0]
    cuts = [span.start + at for span in adapted for at in range(0, span.width, side.block)]
    if all(edge % rotated.BLOCK == 0 for edge in (*cuts, *bands.edges[:-1])):
        return side.rank
    inside = max([sum(cut <= other < cut + rotated.BLOCK for other in cuts) for cut in cuts], default=0)
    return min(1 + inside, side.blocks) * side.rank


def int8_gemm(out: Tensor, product: Product, rounded: Rounded, scaling: Scaling, addend: Tensor | None) -> None:
    """out = scaling * product + addend, once `project` has filled `rounded` and the narrow arrays."""
    narrow, frozen, layout = product.narrow, product.frozen, product.layout
    inner, outer = inner_and_outer_bands(product)
    tiles = int8_tiles(product, widths_between(inner.padded), is_scaled=scaling.factor is not None)
    tile_edges = edges([ceil_div(width, tiles.n) for width in widths_between(outer.edges)])
    reach = _reach(layout.outer, outer)
    if rounded.transposed is not None:
        frozen = Frozen((rounded.transposed,), frozen.biases)
    launch(
        int8_gemm_kernel,
        ceil_div(product.rows, tiles.m) * tile_edges[-1],
        rounded,
        frozen,
        Output(out, narrow and narrow.second, narrow and narrow.outer_factor, scaling, addend),
        product.rows,
        product.tokens,
        LAYOUT=layout,
        GRID=Grid(inner, outer, tile_edges, reach),
        DTYPE=triton_dtype(product.dtype),
        TILES=tiles,
        num_warps=tiles.warps,
        num_stages=tiles.stages,
        maxnreg=int8_register_limit(tiles, reach),
    )
