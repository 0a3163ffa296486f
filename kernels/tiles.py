"""Launch settings. The defaults fit every supported GPU; `pyfact tune` chooses among the GEMM's candidates."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from .launch import planned_rows
from .product import Product, Side


class Tiles(NamedTuple):
    m: int
    n: int
    k: int
    warps: int
    stages: int


# Left to itself, ptxas spills a few bytes to fit one more block on a multiprocessor.
ALL_REGISTERS = 255
MULTIPROCESSORS = 132  # of an H100
FEW_ROWS = 16

SMALL_GEMM = Tiles(64, 64, 16, 8, 2)
DEFAULT_GEMM = Tiles(128, 128, 64, 8, 3)
LEAN_GEMM = Tiles(64, 128, 64, 8, 3)  # leaves registers for erf, or for a long rank loop


def is_half(dtype: torch.dtype) -> bool:
    return dtype != torch.float32


def is_aligned(*widths: int) -> bool:
    """Rows of such widths load as 128-bit vectors. Others need an address per element, so they get small tiles."""
    return all(width % 16 == 0 for width in widths)


def power_of_two(n: int) -> int:
    return 1 << max(0, n - 1).bit_length()


def rank_tile(rank: int) -> int:
    """Ranks are padded to the 16 that `tl.dot` needs; large ones are taken in several steps."""
    return 16 if rank <= 16 else 32


def gemm_candidates(dtype: torch.dtype, widths: tuple[int, ...], arch: int = 86) -> list[Tiles]:
    """The default comes first."""
    if not (is_half(dtype) and is_aligned(*widths)):
        return [SMALL_GEMM]
    candidates = [DEFAULT_GEMM, Tiles(64, 128, 64, 4, 3)]
    if arch == 90:
        candidates += [Tiles(128, 128, 64, 8, 4), Tiles(64, 256, 64, 8, 4)]
    return candidates


def _streams_fast(dtype: torch.dtype, *sides: Side) -> bool:
    edges = [edge for side in sides for span in side.spans for edge in (span.offset, span.start, span.width)]
    return is_half(dtype) and is_aligned(*edges, *(side.block for side in sides if side.rank))


def project_tiles(product: Product) -> Tiles:
    """`n` is the rank tile. Few rows get low tiles, so that they still fill the GPU."""
    inner, outer = product.layout.inner, product.layout.outer
    n = rank_tile(max(inner.rank, outer.rank))
    if not _streams_fast(product.dtype, inner, outer):
        return Tiles(16, n, 32, 4, 2)
    m = 32 if planned_rows(product.rows) >= 32 * 2 * MULTIPROCESSORS else 16
    return Tiles(m, n, 128 if n == 16 else 64, 4, 3)


def rounding_step(product: Product) -> int:
    """The columns that `project` rotates at a time, in whole blocks of H."""
    layout = product.layout
    bands_are_aligned = is_aligned(*layout.weight_edges) or not layout.backward
    if not (_streams_fast(product.dtype, layout.inner) and bands_are_aligned):
        return 64
    return 64 * 64 // project_tiles(product).m  # as 64 rows of one block, the height of a wgmma


def int8_tiles(product: Product, depths: Sequence[int], is_scaled: bool) -> Tiles:
    """`n` is one block of H or two, and `k` divides each band's depth."""
    layout = product.layout
    if planned_rows(product.rows) <= FEW_ROWS:
        return Tiles(FEW_ROWS, 64, math.gcd(256, *depths), 4, 4)
    k = math.gcd(128, *depths)
    if not (_streams_fast(product.dtype, layout.outer) and is_aligned(*layout.weight_edges)):
        return Tiles(32, 64, k, 8, 3)
    needs_registers = len(depths) > 1 or is_scaled  # for a second accumulator, or for a mask
    return Tiles(128, 64 if needs_registers else 128, k, 8, 3)


def few_rows_tiles(product: Product) -> Tiles:
    fast = _streams_fast(product.dtype, product.layout.inner)
    return Tiles(FEW_ROWS, 16, 128, 4, 2) if fast else Tiles(FEW_ROWS, 16, 32, 4, 2)


def gradient_tiles(dtype: torch.dtype, side: Side, stride: int) -> Tiles:
    """`m` rows at a time, against `n` ranks and `k` columns."""
    fast = _streams_fast(dtype, side) and is_aligned(stride)
    return Tiles(32, rank_tile(side.rank), 64 if fast else 32, 4, 3)


def gathered_tiles(dtype: torch.dtype, *widths: int) -> Tiles:
    """Low, as a run may be one token. The way down takes `k` columns at a time, and the way up `n`."""
    return Tiles(16, 128, 128, 4, 3) if is_half(dtype) and is_aligned(*widths) else Tiles(16, 64, 32, 4, 2)


def row_tiles(width: int) -> Tiles:
    """For work on whole rows, without a product."""
    return Tiles(8, 1, min(power_of_two(width), 256 if is_aligned(width) else 64), 4, 1)


def without_spills(tiles: Tiles, activation: str, rank: int) -> Tiles:
    return LEAN_GEMM if tiles == DEFAULT_GEMM and (activation == "gelu" or rank > 32) else tiles


def gemm_register_limit(tiles: Tiles, rank: int) -> int | None:
    """The large tiles are best left to ptxas, which fits two blocks on a multiprocessor without spilling."""
    return None if tiles.m == 128 and rank % 8 == 0 else ALL_REGISTERS


def int8_register_limit(tiles: Tiles, reach: int) -> int | None:
    """With more than one step of the update in its epilogue, two blocks on a multiprocessor may spill."""
    return gemm_register_limit(tiles, reach) if reach <= 16 else ALL_REGISTERS


def bottleneck_tiles(dtype: torch.dtype, width: int, bottleneck: int, activation: str) -> Tiles | None:
    """`n` holds the whole bottleneck; None if that does not fit on chip."""
    n = max(16, power_of_two(bottleneck))
    if not (is_half(dtype) and is_aligned(width, bottleneck)):
        return Tiles(32, n, 32, 8, 2) if n <= 64 else None
    if n <= 128:
        return Tiles(64, n, 64, 4, 3)
    return Tiles(64, n, 64, 8, 2) if n <= 256 and activation == "relu" else None
