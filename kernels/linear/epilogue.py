"""What cuBLAS cannot do to its product: scale it entry by entry, or add it to a residual of a wider dtype."""

import triton
import triton.language as tl
from torch import Tensor

from ...numerics import ceil_div
from ..launch import launch
from ..operands import load_tile, scaled
from ..primitives import store_tile
from ..product import Scaling
from ..tiles import row_tiles


@triton.jit(do_not_specialize=["M", "tokens"])
def epilogue_kernel(
    product_ptr: tl.tensor,
    scaling: tl.tuple,
    addend_ptr: tl.tensor,
    out_ptr: tl.tensor,
    M: tl.tensor,
    tokens: tl.tensor,
    WIDTH: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    PER_ROW: tl.constexpr = (WIDTH + TILES.k - 1) // TILES.k
    rows = (tl.program_id(0) // PER_ROW).to(tl.int64) * TILES.m + tl.arange(0, TILES.m)
    cols = tl.program_id(0) % PER_ROW * TILES.k + tl.arange(0, TILES.k)
    ok = (rows < M)[:, None] & (cols < WIDTH)[None, :]
    tile = scaled(
        load_tile(product_ptr, rows, cols, ok, WIDTH), scaling, rows, rows < M, cols, cols < WIDTH, tokens, WIDTH
    )
    if addend_ptr is not None:
        tile += load_tile(addend_ptr, rows, cols, ok, WIDTH)
    store_tile(out_ptr, tile, rows, cols, ok, WIDTH)


def epilogue(out: Tensor, product: Tensor, scaling: Scaling, addend: Tensor | None, tokens: int) -> Tensor:
    """out = scaling * product + addend"""
    (rows, width), tiles = product.shape, row_tiles(product.shape[1])
    programs = ceil_div(rows, tiles.m) * ceil_div(width, tiles.k)
    launch(epilogue_kernel, programs, product, scaling, addend, out, rows, tokens, WIDTH=width, TILES=tiles)
    return out
