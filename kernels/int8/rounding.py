"""The two operands of the GEMM in int8. These are stages of `project_kernel`."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...weights import rotated
from ..operands import input_tile, load_tile
from ..primitives import cast, triton_dtype
from ..product import Product, edges, widths_between
from ..tiles import rounding_step
from .hadamard import BLOCK, hadamard_block, rotate

LARGEST = tl.constexpr(float(rotated.LARGEST))
SMALLEST_PEAK = tl.constexpr(rotated.SMALLEST_PEAK)
INFINITY = tl.constexpr(float("inf"))
ROUNDER = tl.constexpr(1.5 * 2**23)  # a sum with it has the nearest whole number in its last bits


class Bands(NamedTuple):
    """A side's columns, cut where one weight ends and the next begins. Each band is rotated by itself."""

    edges: tuple[int, ...]
    padded: tuple[int, ...]  # the same, with each band in whole blocks

    @staticmethod
    def of(own_edges: tuple[int, ...]) -> "Bands":
        return Bands(own_edges, edges([rotated.padded(width) for width in widths_between(own_edges)]))


def inner_and_outer_bands(product: Product) -> tuple[Bands, Bands]:
    layout = product.layout
    of_weights = Bands.of(layout.weight_edges)
    if layout.backward:
        return of_weights, Bands.of((0, layout.outer.width))
    return Bands.of((0, layout.inner.width)), of_weights


class Rounded(NamedTuple):
    """z H = row_scales * whole, with a scale for each row of each band."""

    whole: Tensor | None = None
    row_scales: Tensor | None = None
    transposed: Tensor | None = None  # going back, Q^T of the weights side by side

    @staticmethod
    def allocate(product: Product) -> "Rounded":
        inner, outer = inner_and_outer_bands(product)
        like, depth = product.frozen.weights[0], inner.padded[-1]
        return Rounded(
            whole=like.new_empty((product.rows, depth)),
            row_scales=like.new_empty((product.rows, len(inner.edges) - 1), dtype=torch.float32),
            transposed=like.new_empty((outer.padded[-1], depth)) if product.layout.backward else None,
        )


class Rounding(NamedTuple):
    """What is compiled into these stages."""

    bands: Bands
    dtype: tl.dtype  # of z
    step: int  # columns at a time

    @staticmethod
    def of(product: Product) -> "Rounding":
        return Rounding(inner_and_outer_bands(product)[0], triton_dtype(product.dtype), rounding_step(product))


@triton.jit
def round_band(
    wide: tl.tuple,
    z_ptr: tl.tensor,
    scales: tl.tuple,
    rounded: tl.tuple,
    rows: tl.tensor,
    row_ok: tl.tensor,
    mean: tl.tensor,
    rstd: tl.tensor,
    tokens: tl.tensor,
    LAYOUT: tl.constexpr,
    ROUNDING: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """The first pass finds each row's peak, and the second rounds. Without `z_ptr`, z comes from its one source."""
    BANDS: tl.constexpr = ROUNDING.bands
    STEP: tl.constexpr = ROUNDING.step
    DTYPE: tl.constexpr = ROUNDING.dtype
    START: tl.constexpr = BANDS.edges[INDEX]
    WIDTH: tl.constexpr = BANDS.edges[INDEX + 1] - START
    PADDED: tl.constexpr = BANDS.padded[INDEX + 1] - BANDS.padded[INDEX]
    COUNT: tl.constexpr = len(BANDS.edges) - 1
    HEIGHT: tl.constexpr = rows.shape[0]
    block = hadamard_block()
    peaks = tl.full((HEIGHT, STEP), SMALLEST_PEAK, tl.float32)
    for second_pass in tl.static_range(2):
        if second_pass:
            peak = tl.max(tl.where(peaks == peaks, peaks, INFINITY), 1)  # it would skip a NaN
            row_scale = tl.div_rn(peak, LARGEST)
            tl.store(rounded.row_scales + rows * COUNT + INDEX, row_scale, row_ok)
            reciprocal = 1.0 / row_scale
        for k0 in range(0, PADDED, STEP):
            cols = k0 + tl.arange(0, STEP)
            if z_ptr is None:
                z = input_tile(wide, rows, row_ok, START + cols, cols < WIDTH, mean, rstd, tokens, LAYOUT, 0)
                z = cast(z, DTYPE).to(tl.float32)
            else:
                z = load_tile(z_ptr + START, rows, cols, row_ok[:, None] & (cols < WIDTH)[None, :], LAYOUT.inner.width)
            tile = tl.reshape(rotate(tl.reshape(z, (HEIGHT * STEP // BLOCK, BLOCK)), block, DTYPE), (HEIGHT, STEP))
            if LAYOUT.backward:
                tile *= tl.load(scales[INDEX] + cols, cols < PADDED, 0.0)[None, :]
            if second_pass:
                whole = (tile * reciprocal[:, None] + ROUNDER).to(tl.int32, bitcast=True).to(tl.int8)
                at = rows[:, None] * BANDS.padded[COUNT] + BANDS.padded[INDEX] + cols[None, :]
                tl.store(rounded.whole + at, whole, row_ok[:, None] & (cols < PADDED)[None, :])
            else:
                peaks = tl.maximum(peaks, tl.abs(tile), tl.PropagateNan.ALL)


def transposing_programs(rounded: Rounded) -> int:
    return 0 if rounded.transposed is None else rounded.transposed.numel() // rotated.BLOCK**2


@triton.jit
def transpose(
    program: tl.tensor, weights: tl.tuple, out_ptr: tl.tensor, LAYOUT: tl.constexpr, ROUNDING: tl.constexpr
) -> None:
    """One block of Q^T. Tensor cores take int8 only with the sum's axis contiguous."""
    BANDS: tl.constexpr = ROUNDING.bands
    ACROSS: tl.constexpr = (LAYOUT.outer.width + BLOCK - 1) // BLOCK
    COUNT: tl.constexpr = len(BANDS.edges) - 1
    top = program // ACROSS * BLOCK
    weight_ptr, own_top = weights[0], top
    for i in tl.static_range(1, COUNT):
        weight_ptr = tl.where(top >= BANDS.padded[i], weights[i], weight_ptr)
        own_top = tl.where(top >= BANDS.padded[i], top - BANDS.padded[i], own_top)
    within = tl.arange(0, BLOCK).to(tl.int64)
    cols = program % ACROSS * BLOCK + within
    tile = tl.load(weight_ptr + (own_top + within)[:, None] * (ACROSS * BLOCK) + cols[None, :])
    tl.store(out_ptr + cols[:, None] * BANDS.padded[COUNT] + (top + within)[None, :], tl.trans(tile))
