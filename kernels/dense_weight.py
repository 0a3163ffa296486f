"""weight + scale * V core^T U^T, block by block, summed in fp32."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..numerics import ceil_div
from .launch import launch
from .primitives import cast

TILE = 64


@triton.jit
def dense_weight_kernel(
    weight_ptr: tl.tensor,
    u_ptr: tl.tensor,
    core_ptr: tl.tensor,
    v_ptr: tl.tensor,
    out_ptr: tl.tensor,
    scale: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    D: tl.constexpr,
    R1: tl.constexpr,
    R2: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    PER_BLOCK: tl.constexpr = (D + TILE - 1) // TILE
    IN_BLOCKS: tl.constexpr = (K + D - 1) // D
    row_tile, col_tile = tl.program_id(0) // (IN_BLOCKS * PER_BLOCK), tl.program_id(0) % (IN_BLOCKS * PER_BLOCK)
    b, a = row_tile // PER_BLOCK, col_tile // PER_BLOCK
    rows = row_tile % PER_BLOCK * TILE + tl.arange(0, TILE)[:, None]
    cols = col_tile % PER_BLOCK * TILE + tl.arange(0, TILE)[None, :]
    core_ptr += (b * IN_BLOCKS + a).to(tl.int64) * (R1 * R2)
    update = tl.zeros((TILE, TILE), tl.float32)
    for i0 in range(0, R1, 16):
        i = i0 + tl.arange(0, 16)
        left = tl.zeros((TILE, 16), tl.float32)
        for j0 in range(0, R2, 16):
            j = j0 + tl.arange(0, 16)
            v = tl.load(v_ptr + rows * R2 + j[None, :], (rows < D) & (j < R2)[None, :], 0.0)
            core = tl.load(core_ptr + i[None, :] * R2 + j[:, None], (i < R1)[None, :] & (j < R2)[:, None], 0.0)
            left = tl.dot(v.to(tl.float32), core.to(tl.float32), left, input_precision="ieee")
        u = tl.load(u_ptr + cols * R1 + i[:, None], (cols < D) & (i < R1)[:, None], 0.0)
        update = tl.dot(left, u.to(tl.float32), update, input_precision="ieee")
    at = (b * D + rows).to(tl.int64) * K + (a * D + cols)
    ok = (rows < D) & (b * D + rows < N) & (cols < D) & (a * D + cols < K)
    merged = tl.load(weight_ptr + at, ok, 0.0).to(tl.float32) + scale * update
    tl.store(out_ptr + at, cast(merged, out_ptr.dtype.element_ty), ok)


def dense_weight(weight: Tensor, u: Tensor, core: Tensor, v: Tensor, scale: float) -> Tensor:
    out = torch.empty_like(weight)
    (out_blocks, in_blocks, r1, r2), block = core.shape, u.shape[0]
    launch(
        dense_weight_kernel,
        out_blocks * in_blocks * ceil_div(block, TILE) ** 2,
        *(weight, u, core, v, out, scale, *weight.shape, block, r1, r2, TILE),
        num_warps=8,
        num_stages=1,
    )
    return out
