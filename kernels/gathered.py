"""A mixed batch's updates, in two launches: `shrink` takes x down to a narrow t, and `expand` adds t's way up to y.

A program finds its run's adapter in the directory, and reads its ranks and offsets from that adapter's table
(`calls/bank.py`). None of them is compiled in, and no tile of rows spans two runs.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..numerics import ceil_div
from .launch import launch
from .operands import load_tile, scaled
from .primitives import activate, cast, dot, dot_precision, store_tile, triton_dtype
from .product import Scaling
from .tiles import ALL_REGISTERS, Tiles, gathered_tiles

DOWN_FIELDS, UP_FIELDS = tl.constexpr(7), tl.constexpr(8)
RELU, GELU = tl.constexpr(1), tl.constexpr(2)


class Runs(NamedTuple):
    directory: Tensor  # [runs, 4]
    sites: Tensor  # [sites, 2]: number, and first column of y
    rows_per_share: int
    longest: int  # in rows
    alignment: int  # divides the edges of every record's columns


@triton.jit
def _run_of(
    directory_ptr: tl.tensor, tile: tl.tensor, tiles_per_run: tl.tensor, rows_per_share: tl.tensor, HEIGHT: tl.constexpr
) -> tl.tensor:
    """The adapter's table and values, the tile's first row, and the end of its run."""
    entry = directory_ptr + 4 * (tile // tiles_per_run)
    table = tl.load(entry).to(tl.pointer_type(tl.int32))
    values = tl.multiple_of(tl.load(entry + 1).to(tl.pointer_type(tl.float32)), 16)
    first = tl.load(entry + 2) * rows_per_share + tile % tiles_per_run * HEIGHT
    return table, values, first, tl.load(entry + 3) * rows_per_share


@triton.jit(do_not_specialize=["tiles_per_run", "rows_per_share", "downs", "depth"])
def shrink_kernel(
    x_ptr: tl.tensor,
    t_ptr: tl.tensor,
    directory_ptr: tl.tensor,
    sites_ptr: tl.tensor,
    tiles_per_run: tl.tensor,
    rows_per_share: tl.tensor,
    downs: tl.tensor,
    depth: tl.tensor,
    SITES: tl.constexpr,
    WIDTH: tl.constexpr,
    ALIGN: tl.constexpr,
    DTYPE: tl.constexpr,
    PRECISION: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    job, site, tile = tl.program_id(0) % downs, tl.program_id(0) // downs % SITES, tl.program_id(0) // downs // SITES
    table, values, first, end = _run_of(directory_ptr, tile, tiles_per_run, rows_per_share, TILES.m)
    entry = table + 4 * tl.load(sites_ptr + 2 * site)
    if (first < end) & (job < tl.load(entry + 1)):
        record = table + tl.load(entry) + job * DOWN_FIELDS
        start, span = tl.multiple_of(tl.load(record), ALIGN), tl.multiple_of(tl.load(record + 1), ALIGN)
        slot, rank, weight = tl.load(record + 2), tl.load(record + 3), tl.multiple_of(tl.load(record + 4), ALIGN)
        bias, activation = tl.load(record + 5), tl.load(record + 6)
        rows, ranks = first + tl.arange(0, TILES.m), tl.arange(0, 16)
        row_ok, rank_ok = rows < end, ranks < rank
        t = tl.full((TILES.m, 16), 0.0, tl.float32)
        for k0 in range(0, span, TILES.k):
            inner = k0 + tl.arange(0, TILES.k)
            x = load_tile(x_ptr + start, rows, inner, row_ok[:, None] & (inner < span)[None, :], WIDTH)
            down = load_tile(values + weight, ranks, inner, rank_ok[:, None] & (inner < span)[None, :], span)
            t = dot(cast(x, DTYPE), tl.trans(cast(down, DTYPE)), t, PRECISION)
        t += tl.load(values + bias + ranks, rank_ok & (bias != 0), 0.0)[None, :]
        t = tl.where(activation == GELU, activate(t, "gelu"), tl.where(activation == RELU, activate(t, "relu"), t))
        store_tile(t_ptr + site * depth + slot, t, rows, ranks, row_ok[:, None] & rank_ok[None, :], SITES * depth)


@triton.jit
def _add_up(
    acc: tl.tensor,
    record: tl.tensor,
    values: tl.tensor,
    t_rows: tl.tensor,
    row_ok: tl.tensor,
    within: tl.tensor,
    width: tl.tensor,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """acc + t core weight + bias, at the columns `within` the record's."""
    DTYPE: tl.constexpr = t_rows.dtype.element_ty
    t_rows, depth, rank = t_rows[:, None] + tl.load(record + 2), tl.load(record + 3), tl.load(record + 4)
    core, weight, bias = tl.load(record + 5), tl.multiple_of(tl.load(record + 6), 16), tl.load(record + 7)
    col_ok = (within >= 0) & (within < width)
    for r0 in tl.range(0, rank, 16, num_stages=1):
        ranks = r0 + tl.arange(0, 16)
        if core == 0:
            h = tl.load(t_rows + ranks[None, :], row_ok[:, None] & (ranks < rank)[None, :], 0.0)
        else:
            total = tl.zeros((acc.shape[0], 16), tl.float32)
            for d0 in tl.range(0, depth, 16, num_stages=1):
                slots = d0 + tl.arange(0, 16)
                t = tl.load(t_rows + slots[None, :], row_ok[:, None] & (slots < depth)[None, :], 0.0)
                link = load_tile(values + core, slots, ranks, (slots < depth)[:, None] & (ranks < rank)[None, :], rank)
                total = dot(t, cast(link, DTYPE), total, PRECISION)
            h = cast(total, DTYPE)
        up = load_tile(values + weight, ranks, within, (ranks < rank)[:, None] & col_ok[None, :], width)
        acc = dot(h, cast(up, DTYPE), acc, PRECISION)
    return acc + tl.load(values + bias + within, col_ok & (bias != 0), 0.0)[None, :]


@triton.jit(do_not_specialize=["tiles_per_run", "rows_per_share", "depth", "tokens"])
def expand_kernel(
    y_ptr: tl.tensor,
    t_ptr: tl.tensor,
    scaling: tl.tuple,
    directory_ptr: tl.tensor,
    sites_ptr: tl.tensor,
    tiles_per_run: tl.tensor,
    rows_per_share: tl.tensor,
    depth: tl.tensor,
    tokens: tl.tensor,
    SITES: tl.constexpr,
    WIDTH: tl.constexpr,
    ALIGN: tl.constexpr,
    PRECISION: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    ACROSS: tl.constexpr = (WIDTH + TILES.n - 1) // TILES.n
    left, tile = tl.program_id(0) % ACROSS * TILES.n, tl.program_id(0) // ACROSS
    table, values, first, end = _run_of(directory_ptr, tile, tiles_per_run, rows_per_share, TILES.m)
    if first < end:
        rows, cols = first + tl.arange(0, TILES.m), left + tl.arange(0, TILES.n)
        acc = tl.full((TILES.m, TILES.n), 0.0, tl.float32)  # before Triton 3.8, `zeros` takes no field of a record
        met = 0
        for site in tl.range(SITES, num_stages=1):
            entry, t_rows = table + 4 * tl.load(sites_ptr + 2 * site), t_ptr + (rows * SITES + site) * depth
            for index in tl.range(tl.load(entry + 3), num_stages=1):
                record = table + tl.load(entry + 2) + index * UP_FIELDS
                column = tl.multiple_of(tl.load(sites_ptr + 2 * site + 1) + tl.load(record), ALIGN)
                width = tl.multiple_of(tl.load(record + 1), ALIGN)
                if (column < left + TILES.n) & (left < column + width):
                    acc = _add_up(acc, record, values, t_rows, rows < end, cols - column, width, PRECISION)
                    met += 1
        if met > 0:
            ok = (rows < end)[:, None] & (cols < WIDTH)[None, :]
            acc = scaled(acc, scaling, rows, rows < end, cols, cols < WIDTH, tokens, WIDTH)
            store_tile(y_ptr, acc + load_tile(y_ptr, rows, cols, ok, WIDTH), rows, cols, ok, WIDTH)


def _settings(runs: Runs, wide: Tensor, dtype: torch.dtype, tiles: Tiles) -> dict[str, object]:
    return {
        "SITES": len(runs.sites),
        "WIDTH": wide.shape[1],
        "ALIGN": runs.alignment,
        "PRECISION": dot_precision(dtype),
        "TILES": tiles,
        "num_warps": tiles.warps,
        "num_stages": tiles.stages,
        "maxnreg": ALL_REGISTERS,
    }


def shrink(t: Tensor, x: Tensor, runs: Runs, downs: int, dtype: torch.dtype) -> None:
    """`downs` is the most down records that a run has at a site. Arrays are contiguous, and of two dimensions."""
    tiles = gathered_tiles(dtype, runs.alignment, x.shape[1])
    tiles_per_run, downs = ceil_div(runs.longest, tiles.m), max(downs, 1)
    launch(
        shrink_kernel,
        len(runs.directory) * tiles_per_run * len(runs.sites) * downs,
        *(x, t, runs.directory, runs.sites, tiles_per_run, runs.rows_per_share, downs, t.shape[1] // len(runs.sites)),
        DTYPE=triton_dtype(dtype),
        **_settings(runs, x, dtype, tiles),
    )


def expand(y: Tensor, t: Tensor, runs: Runs, scaling: Scaling, tokens: int) -> None:
    """y += scaling * each row's update, with products in t's dtype."""
    tiles = gathered_tiles(t.dtype, runs.alignment, y.shape[1])
    tiles_per_run, depth = ceil_div(runs.longest, tiles.m), t.shape[1] // len(runs.sites)
    launch(
        expand_kernel,
        len(runs.directory) * tiles_per_run * ceil_div(y.shape[1], tiles.n),
        *(y, t, scaling, runs.directory, runs.sites, tiles_per_run, runs.rows_per_share, depth, tokens),
        **_settings(runs, y, t.dtype, tiles),
    )
