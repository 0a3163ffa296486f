"""All that comes after a linear's backward GEMM, in one launch: the factors' gradients, and dx through the prologue.

Rows are summed into a fixed number of fp32 terms, which `sum_terms` adds up later. So runs repeat exactly.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...numerics import ceil_div
from ..launch import launch
from ..operands import load_tile, normalized
from ..primitives import cast, dot, dot_precision, store_tile
from ..product import Side, Span
from ..tiles import ALL_REGISTERS, Tiles, gradient_tiles, row_tiles
from .prologue_backward import Through, through_activation, through_norm

ROW_SPLITS = 16


class OuterSum(NamedTuple):
    """terms[split, block] = wide_block^T narrow_block, over the rows of that split."""

    wide: Tensor | None  # None is z, which is recomputed
    narrow: Tensor
    terms: Tensor


class SumLayout(NamedTuple):
    side: Side
    stride: int  # of the wide array
    step: int  # from one block's columns to the next's; 0 if all blocks read the same
    tiles: Tiles
    programs: int  # for each split


class GradientLayout(NamedTuple):
    down: SumLayout | None
    up: SumLayout | None
    core: SumLayout | None
    width: int  # of z
    activation: str
    gated: bool
    precision: str
    row_tiles: Tiles | None  # None unless dx needs programs of its own


@triton.jit
def _block_columns(block: tl.tensor, SUM: tl.constexpr) -> tl.tensor:
    """Where a block starts, and where its span ends."""
    start, end = block * 0, block * 0
    for i in tl.static_range(len(SUM.side.spans)):
        if SUM.side.spans[i].first_block >= 0:
            reached = block >= SUM.side.spans[i].first_block
            start = tl.where(
                reached, SUM.side.spans[i].start + (block - SUM.side.spans[i].first_block) * SUM.step, start
            )
            end = tl.where(reached, SUM.side.spans[i].start + SUM.side.spans[i].width, end)
    return start, end


@triton.jit
def _outer_sum(
    program: tl.tensor,
    operands: tl.tuple,
    through: tl.tuple,
    M: tl.tensor,
    rows_per_split: tl.tensor,
    SUM: tl.constexpr,
    LAYOUT: tl.constexpr,
) -> None:
    SIDE: tl.constexpr = SUM.side
    TILES: tl.constexpr = SUM.tiles
    RANK_TILES: tl.constexpr = (SIDE.rank + TILES.n - 1) // TILES.n
    DTYPE: tl.constexpr = operands.narrow.dtype.element_ty
    ACTIVATION: tl.constexpr = LAYOUT.activation
    PRECISION: tl.constexpr = LAYOUT.precision
    split, tile = (program // SUM.programs).to(tl.int64), program % SUM.programs
    block, rank_tile = tile // (SUM.programs // SIDE.blocks), tile % RANK_TILES
    in_block = tile % (SUM.programs // SIDE.blocks) // RANK_TILES * TILES.k + tl.arange(0, TILES.k)
    start, end = _block_columns(block, SUM)
    cols, ranks = start + in_block, rank_tile * TILES.n + tl.arange(0, TILES.n)
    col_ok, rank_ok = (in_block < SIDE.block) & (cols < end), ranks < SIDE.rank
    count = tl.minimum(M - split * rows_per_split, rows_per_split).to(tl.int32)

    # z is the right operand. On the left, a pipelined wgmma would read it from registers that the next step overwrites.
    acc = tl.full((TILES.n, TILES.k), 0.0, tl.float32)
    for m0 in range(0, count, TILES.m):
        rows = split * rows_per_split + m0 + tl.arange(0, TILES.m)
        row_ok = m0 + tl.arange(0, TILES.m) < count
        ok = row_ok[:, None] & col_ok[None, :]
        if operands.wide is not None:
            z = load_tile(operands.wide, rows, cols, ok, SUM.stride)
        elif through.norm.weight is None:
            z = through_activation(through, rows, cols, ok, ok & (rank_tile == 0), SIDE.width, ACTIVATION, LAYOUT.gated)
        else:
            mean = tl.load(through.norm.stats + 2 * rows, row_ok, 0.0)
            rstd = tl.load(through.norm.stats + 2 * rows + 1, row_ok, 0.0)
            z = normalized(load_tile(through.x, rows, cols, ok, SIDE.width), through.norm, mean, rstd, cols, col_ok)
        narrow_ptr, narrow_ok = operands.narrow + block * SIDE.rank, row_ok[:, None] & rank_ok[None, :]
        narrow = load_tile(narrow_ptr, rows, ranks, narrow_ok, SIDE.blocks * SIDE.rank)
        acc = dot(tl.trans(cast(narrow, DTYPE)), cast(z, DTYPE), acc, PRECISION)
    terms_ptr = operands.terms + (split * SIDE.blocks + block) * (SIDE.block * SIDE.rank)
    store_tile(
        terms_ptr, tl.trans(acc), in_block, ranks, (in_block < SIDE.block)[:, None] & rank_ok[None, :], SIDE.rank
    )


@triton.jit
def _input_gradient(program: tl.tensor, through: tl.tuple, M: tl.tensor, LAYOUT: tl.constexpr) -> None:
    TILES: tl.constexpr = LAYOUT.row_tiles
    ACTIVATION: tl.constexpr = LAYOUT.activation
    rows = program.to(tl.int64) * TILES.m + tl.arange(0, TILES.m)
    if through.norm.weight is not None:
        through_norm(through, rows, rows < M, LAYOUT.width, TILES.k)
    else:
        for k0 in range(0, LAYOUT.width, TILES.k):
            cols = k0 + tl.arange(0, TILES.k)
            ok = (rows < M)[:, None] & (cols < LAYOUT.width)[None, :]
            through_activation(through, rows, cols, ok, ok, LAYOUT.width, ACTIVATION, LAYOUT.gated)


@triton.jit(do_not_specialize=["M", "rows_per_split"])
def gradients_kernel(
    through: tl.tuple,
    down: tl.tuple,
    up: tl.tuple,
    core: tl.tuple,
    M: tl.tensor,
    rows_per_split: tl.tensor,
    LAYOUT: tl.constexpr,
) -> None:
    DOWN: tl.constexpr = LAYOUT.down
    UP: tl.constexpr = LAYOUT.up
    CORE: tl.constexpr = LAYOUT.core
    # Each job takes the next run of programs.
    program, splits = tl.program_id(0), tl.cdiv(M, rows_per_split)
    if DOWN is not None:
        if program < splits * DOWN.programs:
            _outer_sum(program, down, through, M, rows_per_split, DOWN, LAYOUT)
        program -= splits * DOWN.programs
    if UP is not None:
        if (program >= 0) & (program < splits * UP.programs):
            _outer_sum(program, up, through, M, rows_per_split, UP, LAYOUT)
        program -= splits * UP.programs
    if CORE is not None:
        if (program >= 0) & (program < splits * CORE.programs):
            _outer_sum(program, core, through, M, rows_per_split, CORE, LAYOUT)
        program -= splits * CORE.programs
    if LAYOUT.row_tiles is not None:
        if program >= 0:
            _input_gradient(program, through, M, LAYOUT)


class Wanted(NamedTuple):
    """The gradient of one factor: a sum over rows of wide^T narrow."""

    wide: Tensor | None  # None is z
    narrow: Tensor
    side: Side | None  # None is the core's, whose every block reads all of t


def _sum_layout(wanted: Wanted, core_rank: int) -> SumLayout:
    wide, narrow, side = wanted
    stride, step = 0 if wide is None else wide.stride(0), 0 if side is None else side.block
    side = side or Side((Span(0, 0, 0, stride, 0),), stride, stride, core_rank, narrow.shape[1] // core_rank, 0)
    tiles = gradient_tiles(narrow.dtype, side, stride)
    programs = side.blocks * ceil_div(side.block, tiles.k) * ceil_div(side.rank, tiles.n)
    return SumLayout(side, stride, step, tiles, programs)


def gradients(
    through: Through, activation: str, gated: bool, sums: tuple[Wanted | None, ...] = (None,) * 3, core_rank: int = 0
) -> list[Tensor | None]:
    """Writes dx, if there is one. `sums` are those of down, up and core; returns their [splits, blocks, d, rank]."""
    rows, width = through.x.shape[0], through.x.shape[1] // (1 + gated)
    rows_per_split = 64 * max(1, ceil_div(rows, 64 * ROW_SPLITS))
    splits = ceil_div(rows, rows_per_split)
    down, up, core = layouts = [wanted and _sum_layout(wanted, core_rank) for wanted in sums]
    operands: list[OuterSum | None] = []
    programs = 0
    for wanted, layout in zip(sums, layouts, strict=True):
        if wanted is None or layout is None:
            operands.append(None)
            continue
        shape = splits, layout.side.blocks, layout.side.block, layout.side.rank
        operands.append(OuterSum(wanted.wide, wanted.narrow, through.x.new_empty(shape, dtype=torch.float32)))
        programs += splits * layout.programs
    # An activation's slope is applied while down's gradient has x at hand. A norm needs whole rows.
    by_rows = row_tiles(width) if through.dx is not None and (through.norm.weight is not None or down is None) else None
    precision = dot_precision(next((wanted.narrow.dtype for wanted in sums if wanted), torch.bfloat16))
    launch(
        gradients_kernel,
        programs + (ceil_div(rows, by_rows.m) if by_rows else 0),
        *(through, *operands, rows, rows_per_split),
        LAYOUT=GradientLayout(down, up, core, width, activation, gated, precision, by_rows),
        num_warps=4,
        num_stages=3,
        maxnreg=ALL_REGISTERS,
    )
    return [operand and operand.terms for operand in operands]
