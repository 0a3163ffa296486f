"""Launch settings. The defaults fit every supported GPU; `pyfact tune` chooses among the GEMM's candidates."""

from typing import NamedTuple

import torch


class Tiles(NamedTuple):
    m: int
    n: int
    k: int
    warps: int
    stages: int


# Left to itself, ptxas spills a few bytes to fit one more block on a multiprocessor.
ALL_REGISTERS = 255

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


def rank_tile(rank: int, dtype: torch.dtype) -> int:
    """Ranks are padded to the 16 that `tl.dot` needs; large ones are taken in several steps."""
    return min(max(16, power_of_two(rank)), 64 if is_half(dtype) and rank % 16 == 0 else 32)


def gemm_candidates(dtype: torch.dtype, widths: tuple[int, ...], arch: int = 86) -> list[Tiles]:
    """The default comes first."""
    if not (is_half(dtype) and is_aligned(*widths)):
        return [SMALL_GEMM]
    candidates = [DEFAULT_GEMM, Tiles(64, 128, 64, 4, 3)]
    if arch == 90:
        candidates += [Tiles(128, 128, 64, 8, 4), Tiles(64, 256, 64, 8, 4)]
    return candidates


def streaming_tiles(dtype: torch.dtype, *widths: int) -> Tiles:
    """For the kernels that read a wide array once against a rank-wide one."""
    return Tiles(64, 64, 64, 4, 3) if is_half(dtype) and is_aligned(*widths) else Tiles(32, 32, 32, 4, 2)


def project_tiles(dtype: torch.dtype, prologue: str, rank: int, *widths: int) -> Tiles:
    """`n` is the rank tile. A prologue needs registers of its own."""
    tiles, n = streaming_tiles(dtype, *widths), rank_tile(rank, dtype)
    warps = tiles.warps * (2 if prologue == "gelu" and rank > 16 else 1)
    return tiles._replace(n=n if prologue == "none" else min(32, n), warps=warps)


def factor_grad_tiles(dtype: torch.dtype, prologue: str, *widths: int) -> Tiles:
    """Recomputing a prologue needs registers of its own, and leaves the dot's left operand in them.

    Pipelined, the next step would then overwrite that operand while an unfinished wgmma reads it (Triton's issue 9433).
    """
    tiles = streaming_tiles(dtype, *widths)
    return tiles if prologue == "none" else tiles._replace(m=tiles.m // 2, stages=1)


def without_spills(tiles: Tiles, activation: str, rank: int) -> Tiles:
    return LEAN_GEMM if tiles == DEFAULT_GEMM and (activation == "gelu" or rank > 32) else tiles


def gemm_register_limit(tiles: Tiles, rank: int) -> int | None:
    """The large tiles are best left to ptxas, which fits two blocks on a multiprocessor without spilling."""
    return None if tiles.m == 128 and rank % 8 == 0 else ALL_REGISTERS


def bottleneck_tiles(dtype: torch.dtype, width: int, bottleneck: int, activation: str) -> Tiles | None:
    """`n` holds the whole bottleneck; None if that does not fit on chip."""
    n = max(16, power_of_two(bottleneck))
    if not (is_half(dtype) and is_aligned(width, bottleneck)):
        return Tiles(32, n, 32, 8, 2) if n <= 64 else None
    if n <= 128:
        return Tiles(64, n, 64, 4, 3)
    return Tiles(64, n, 32, 8, 3) if n <= 256 and activation == "relu" else None
