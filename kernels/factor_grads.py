"""All factor gradients in one launch. Rows are summed in a fixed number of fp32 buffers, so runs repeat exactly."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..numerics import ceil_div
from .primitives import cast, dot, dot_precision, gelu, gelu_slope, normalize
from .project import Factored
from .tiles import ALL_REGISTERS, factor_grad_tiles, rank_tile

ROW_SPLITS = 16


@triton.jit
def _outer_sum(
    tile: tl.tensor,
    split: tl.tensor,
    begin: tl.tensor,
    count: tl.tensor,
    wide_ptr: tl.tensor,
    narrow_ptr: tl.tensor,
    partial_ptr: tl.tensor,
    gamma_ptr: tl.tensor,
    beta_ptr: tl.tensor,
    stats_ptr: tl.tensor,
    grad_ptr: tl.tensor,
    WIDTH: tl.constexpr,
    D: tl.constexpr,
    BLOCK_STEP: tl.constexpr,
    BLOCKS: tl.constexpr,
    RANK: tl.constexpr,
    PROLOGUE: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_R: tl.constexpr,
) -> None:
    """One tile of partial[split, block] = prologue(wide_block)^T narrow_block, over `count` rows from `begin`."""
    DTYPE: tl.constexpr = narrow_ptr.dtype.element_ty
    RANK_TILES: tl.constexpr = (RANK + BLOCK_R - 1) // BLOCK_R
    COLUMN_TILES: tl.constexpr = (D + BLOCK_C - 1) // BLOCK_C
    block = tile // (RANK_TILES * COLUMN_TILES)
    cols = tile // RANK_TILES % COLUMN_TILES * BLOCK_C + tl.arange(0, BLOCK_C)
    ranks = tile % RANK_TILES * BLOCK_R + tl.arange(0, BLOCK_R)
    rows = tl.arange(0, BLOCK_M)
    col_ok = (cols < D) & (block * BLOCK_STEP + cols < WIDTH)
    wide_ptr += block * BLOCK_STEP
    wide_at = rows[:, None] * WIDTH + cols[None, :]
    narrow_at = rows[:, None] * (BLOCKS * RANK) + block * RANK + ranks[None, :]

    acc = tl.zeros((BLOCK_C, BLOCK_R), tl.float32)
    tl.assume(count > 0)  # a loop that may not run gets its wgmma instructions serialised
    for m0 in range(0, count, BLOCK_M):
        row0 = begin + m0
        row_ok = m0 + rows < count
        wide_ok = row_ok[:, None] & col_ok[None, :]
        z = tl.load(wide_ptr + row0 * WIDTH + wide_at, wide_ok, 0.0)
        if PROLOGUE == "gelu":
            x = z.to(tl.float32)
            if grad_ptr is not None:
                # dz becomes dx while x is at hand; one program per element does it.
                grad_ptrs, mine = grad_ptr + row0 * WIDTH + block * D + wide_at, wide_ok & (tile % RANK_TILES == 0)
                tl.store(grad_ptrs, cast(tl.load(grad_ptrs, mine, 0.0).to(tl.float32) * gelu_slope(x), DTYPE), mine)
            z = cast(gelu(x), DTYPE)
        if PROLOGUE == "layer_norm":
            mean = tl.load(stats_ptr + 2 * (row0 + rows), row_ok, 0.0)
            rstd = tl.load(stats_ptr + 2 * (row0 + rows) + 1, row_ok, 0.0)
            at = block * D + cols
            z = cast(normalize(z.to(tl.float32), mean, rstd, gamma_ptr + at, beta_ptr + at, col_ok), DTYPE)
        if partial_ptr is not None:
            narrow_ok = row_ok[:, None] & (ranks < RANK)[None, :]
            narrow = tl.load(narrow_ptr + row0 * (BLOCKS * RANK) + narrow_at, narrow_ok, 0.0)
            acc = dot(tl.trans(z), narrow, acc, PRECISION)
    if partial_ptr is not None:
        partial_ptr += (split * BLOCKS + block).to(tl.int64) * (D * RANK)
        tl.store(
            partial_ptr + (cols[:, None] * RANK + ranks[None, :]), acc, (cols < D)[:, None] & (ranks < RANK)[None, :]
        )


@triton.jit(do_not_specialize=["M", "rows_per_split"])
def factor_grads_kernel(
    x_ptr: tl.tensor,
    dy_ptr: tl.tensor,
    t_ptr: tl.tensor,
    h_ptr: tl.tensor,
    g_ptr: tl.tensor,
    dt_ptr: tl.tensor,
    gamma_ptr: tl.tensor,
    beta_ptr: tl.tensor,
    stats_ptr: tl.tensor,
    dz_ptr: tl.tensor,
    ddown_ptr: tl.tensor,
    dcore_ptr: tl.tensor,
    dup_ptr: tl.tensor,
    M: tl.tensor,
    rows_per_split: tl.tensor,
    K: tl.constexpr,
    N: tl.constexpr,
    D: tl.constexpr,
    IN_RANK: tl.constexpr,
    OUT_RANK: tl.constexpr,
    DOWN_TILES: tl.constexpr,
    UP_TILES: tl.constexpr,
    PROLOGUE: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_IN: tl.constexpr,
    BLOCK_OUT: tl.constexpr,
) -> None:
    IN_BLOCKS: tl.constexpr = (K + D - 1) // D
    OUT_BLOCKS: tl.constexpr = (N + D - 1) // D
    T_WIDTH: tl.constexpr = IN_BLOCKS * IN_RANK
    tile, split = tl.program_id(0), tl.program_id(1)
    begin = split.to(tl.int64) * rows_per_split
    count = tl.minimum(M - begin, rows_per_split).to(tl.int32)
    # fmt: off
    if tile < DOWN_TILES:
        if DOWN_TILES > 0:  # dU = z^T dt
            _outer_sum(tile, split, begin, count, x_ptr, dt_ptr, ddown_ptr,
                       gamma_ptr, beta_ptr, stats_ptr, dz_ptr,
                       K, D, D, IN_BLOCKS, IN_RANK, PROLOGUE, PRECISION, BLOCK_M, BLOCK_C, BLOCK_IN)
    elif tile < DOWN_TILES + UP_TILES:
        if dup_ptr is not None:  # dV = dy^T h
            _outer_sum(tile - DOWN_TILES, split, begin, count, dy_ptr, h_ptr, dup_ptr,
                       None, None, None, None,
                       N, D, D, OUT_BLOCKS, OUT_RANK, "none", PRECISION, BLOCK_M, BLOCK_C, BLOCK_OUT)
    elif dcore_ptr is not None:  # dcore_b = t^T g_b
        _outer_sum(tile - DOWN_TILES - UP_TILES, split, begin, count, t_ptr, g_ptr, dcore_ptr,
                   None, None, None, None,
                   T_WIDTH, T_WIDTH, 0, OUT_BLOCKS, OUT_RANK, "none", PRECISION, BLOCK_M, BLOCK_C, BLOCK_OUT)
    # fmt: on


def factor_grads(
    layer: Factored,
    dy: Tensor,
    g: Tensor,
    dt: Tensor,
    dz: Tensor | None,
    needs: Sequence[bool],
) -> list[Tensor | None]:
    """Returns the gradients of down, core and up. After a GELU, it also turns `dz` into dx in place."""
    (rows, width), in_rank, out_rank = layer.x.shape, layer.down.shape[-1], layer.up.shape[-1]
    in_blocks, out_blocks = ceil_div(width, layer.block), ceil_div(dy.shape[1], layer.block)
    tiles = factor_grad_tiles(dy.dtype, layer.prologue, width, dy.shape[1], layer.block)
    rows_per_split = max(1, ceil_div(rows, ROW_SPLITS * tiles.m)) * tiles.m
    splits = ceil_div(rows, rows_per_split)
    dz = dz if layer.prologue == "gelu" else None
    shapes = (
        (in_blocks, layer.block, in_rank),
        (out_blocks, in_blocks * in_rank, out_rank),
        (out_blocks, layer.block, out_rank),
    )
    partials = [
        layer.x.new_empty((splits, *shape), dtype=torch.float32) if need else None
        for shape, need in zip(shapes, needs, strict=True)
    ]
    down_tiles, core_tiles, up_tiles = (
        blocks * ceil_div(height, tiles.n) * ceil_div(rank, rank_tile(rank, dy.dtype)) * runs
        for (blocks, height, rank), runs in zip(shapes, (needs[0] or dz is not None, *needs[1:]), strict=True)
    )
    if down_tiles + core_tiles + up_tiles:
        factor_grads_kernel[(down_tiles + core_tiles + up_tiles, splits)](
            layer.x,
            dy,
            layer.t if needs[1] else None,
            layer.h,
            g,
            dt,
            layer.norm_weight,
            layer.norm_bias,
            layer.stats if layer.prologue == "layer_norm" else None,
            dz,
            *partials,
            rows,
            rows_per_split,
            K=width,
            N=dy.shape[1],
            D=layer.block,
            IN_RANK=in_rank,
            OUT_RANK=out_rank,
            DOWN_TILES=down_tiles,
            UP_TILES=up_tiles,
            PROLOGUE=layer.prologue,
            PRECISION=dot_precision(dy.dtype),
            BLOCK_M=tiles.m,
            BLOCK_C=tiles.n,
            BLOCK_IN=rank_tile(in_rank, dy.dtype),
            BLOCK_OUT=rank_tile(out_rank, dy.dtype),
            num_warps=tiles.warps,
            num_stages=tiles.stages,
            maxnreg=ALL_REGISTERS,
        )
    return [
        None if partial is None or like is None else partial.view(-1, *like.shape).sum(0).to(like.dtype)
        for partial, like in zip(partials, (layer.down, layer.core, layer.up), strict=True)
    ]
