"""The weights and the outer factor as one matrix, for one GEMM: [W | V] going forward, and [W; U^T] going back."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ...numerics import ceil_div
from ..operands import bias_row, diagonal_tile, locate, weight_tile
from ..primitives import cast, store_tile
from ..product import Layout

ROWS, COLUMNS = tl.constexpr(32), tl.constexpr(64)


class Packed(NamedTuple):
    matrix: Tensor | None = None
    bias: Tensor | None = None


def pack_programs(layout: Layout) -> int:
    """One for each tile of the weights, and then one for each strip of the factor and the bias."""
    out_features, in_features = (layout.inner, layout.outer) if layout.backward else (layout.outer, layout.inner)
    weight_tiles = ceil_div(out_features.width, ROWS.value) * ceil_div(in_features.width, COLUMNS.value)
    return weight_tiles + ceil_div(layout.outer.width, ROWS.value)


@triton.jit
def pack(
    program: tl.tensor,
    frozen: tl.tuple,
    narrow: tl.tuple,
    packed: tl.tuple,
    LAYOUT: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """DEPTH is the GEMM's inner size."""
    OUTER: tl.constexpr = LAYOUT.outer
    HEIGHT: tl.constexpr = LAYOUT.inner.width if LAYOUT.backward else OUTER.width
    WIDTH: tl.constexpr = OUTER.width if LAYOUT.backward else LAYOUT.inner.width
    STRIDE: tl.constexpr = OUTER.width if LAYOUT.backward else DEPTH
    PER_ROW: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    WEIGHT_TILES: tl.constexpr = (HEIGHT + ROWS - 1) // ROWS * PER_ROW
    if program < WEIGHT_TILES:
        rows = program // PER_ROW * ROWS + tl.arange(0, ROWS)
        cols = program % PER_ROW * COLUMNS + tl.arange(0, COLUMNS)
        tile = weight_tile(frozen.weights, rows, cols, cols < WIDTH, LAYOUT)
        ok = (rows < HEIGHT)[:, None] & (cols < WIDTH)[None, :]
        store_tile(packed.matrix, tile, rows.to(tl.int64), cols, ok, STRIDE)
    else:
        outer = (program - WEIGHT_TILES) * ROWS + tl.arange(0, ROWS)
        if packed.bias is not None:
            bias = cast(bias_row(frozen.biases, outer, LAYOUT), packed.bias.dtype.element_ty)
            tl.store(packed.bias + outer, bias, outer < OUTER.width)
        if OUTER.rank > 0:
            block, within = locate(outer, OUTER)
            for n0 in range(0, DEPTH - LAYOUT.inner.width, 32):
                slots = n0 + tl.arange(0, 32)
                strip, inner = (
                    diagonal_tile(narrow.outer_factor, block, within, slots, OUTER),
                    LAYOUT.inner.width + slots,
                )
                fits = (outer < OUTER.width)[:, None] & (inner < DEPTH)[None, :]
                if LAYOUT.backward:
                    store_tile(packed.matrix, tl.trans(strip), inner.to(tl.int64), outer, tl.trans(fits), STRIDE)
                else:
                    store_tile(packed.matrix, strip, outer.to(tl.int64), inner, fits, STRIDE)
