"""The rotation by H, on tensor cores."""

import triton
import triton.language as tl

from ...weights import rotated
from ..primitives import cast, dot

BLOCK = tl.constexpr(rotated.BLOCK)
ENTRY = tl.constexpr(rotated.BLOCK**-0.5)


@triton.jit
def hadamard_block() -> tl.tensor:
    """Its sign at [i, j] is the parity of the bits that i and j share."""
    shared = tl.arange(0, BLOCK)[:, None] & tl.arange(0, BLOCK)[None, :]
    shared ^= shared >> 4
    shared ^= shared >> 2
    shared ^= shared >> 1
    return cast(tl.where((shared & 1) == 0, ENTRY, -ENTRY), tl.bfloat16)


@triton.jit
def rotate(tile: tl.tensor, block: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """An fp32 tile times one block of H, to DTYPE's precision.

    H is exact in bf16. So the tile is multiplied as a sum of bf16 parts, of which each holds 8 more of its bits.
    """
    PARTS: tl.constexpr = 1 if tl.bfloat16 == DTYPE else 2 if tl.float16 == DTYPE else 3
    total = tl.zeros(tile.shape, tl.float32)
    for _ in tl.static_range(PARTS):
        part = cast(tile, tl.bfloat16)
        total = dot(part, block, total, "ieee")
        tile -= part.to(tl.float32)
    return total
