"""The ways to multiply a `Product` out. Forward and backward take the same ones."""

import torch.nn.functional as F
from torch import Tensor

from ...calls.operands import Band, in_dtype, side_by_side
from ...kernels.gemm import LowRank, gemm
from ...kernels.launch import planned_rows
from ...kernels.linear.pack import Packed
from ...kernels.linear.project import project
from ...kernels.product import Product
from ...kernels.tiles import Tiles, is_half
from ...numerics import ceil_div

# Costs on an H100, from its data sheet, in elements moved to or from memory.
LAUNCH = 4_000_000
HALF_MULTIPLY_ADD, FP32_MULTIPLY_ADD = 1 / 250, 1 / 40


def _depth(product: Product) -> int:
    """The inner size with the rank appended, in whole steps of cuBLAS's loop."""
    inner, outer, step = product.layout.inner, product.layout.outer, 64 if is_half(product.dtype) else 16
    return inner.width if product.narrow is None else ceil_div(inner.width + outer.blocks * outer.rank, step) * step


def packing_is_cheaper(product: Product) -> bool:
    """Whether to copy the weights, and not to seed the output. It pays for wide outputs, many rows and many weights."""
    rows = planned_rows(product.rows)
    inner, outer = product.layout.inner.width, product.layout.outer.width
    weights, added = product.frozen.weights, _depth(product) - inner
    multiply_add = HALF_MULTIPLY_ADD if is_half(product.dtype) else FP32_MULTIPLY_ADD
    packing = 2 * inner * outer + rows * outer * added * multiply_add
    if added and product.reads_source:
        packing += rows * inner
    seeding = 2 * rows * outer if added or len(weights) > 1 else 0
    seeding += (len(weights) - 1) * (LAUNCH + rows * (2 * outer if product.layout.backward else inner))
    seeding += sum(LAUNCH + 2 * weight.numel() for weight in weights if weight.dtype != product.dtype)
    return packing < seeding


def _packed(product: Product) -> tuple[Tensor, Tensor]:
    """[z | h] [W | V]^T in one call of cuBLAS."""
    depth, outer, backward = _depth(product), product.layout.outer.width, product.layout.backward
    bias = product.new(outer) if any(bias is not None for bias in product.frozen.biases) else None
    matrix = product.new(depth, outer) if backward else product.new(outer, depth)
    z = project(product, packed=Packed(matrix, bias))
    return z, z @ matrix if backward else F.linear(z, matrix, bias)


def _plain(product: Product) -> tuple[Tensor, Tensor]:
    (weights, biases, _), z = product.frozen, project(product)
    weight = weights[0].to(product.dtype)
    return z, z @ weight if product.layout.backward else F.linear(z, weight, in_dtype(biases[0], product.dtype))


def _seeded(product: Product, addend: Tensor | None) -> tuple[Tensor, Tensor]:
    """cuBLAS accumulates onto an output that holds everything else."""
    out, weights = product.new(product.rows, product.layout.outer.width), product.frozen.weights
    z = project(product, seed=out, addend=addend)
    for band, weight in zip(side_by_side(weights), weights, strict=True):
        if product.layout.backward:
            out.addmm_(band.of(z), weight.to(product.dtype))
        else:
            band.of(out).addmm_(z, weight.to(product.dtype).T)
    return z, out


def _fused(product: Product, addend: Tensor | None, tiles: Tiles) -> tuple[Tensor, Tensor]:
    """Our GEMM, whose accumulator takes the update too."""
    assert product.narrow is not None
    side, (weights, biases, _), narrow, z = product.layout.outer, product.frozen, product.narrow, project(product)
    out = product.new(product.rows, side.width)
    if product.layout.backward:
        low_rank: LowRank | None = LowRank(narrow.second, narrow.outer_factor)
        for band, weight in zip(side_by_side(weights), weights, strict=True):
            gemm(out, band.of(z), weight.to(product.dtype), low_rank=low_rank, addend=addend, tiles=tiles)
            low_rank, addend = None, out
        return z, out
    for source, offset, start, width, first_block in side.spans:
        band, own, bias, factor = Band(start, width), slice(offset, offset + width), biases[source], narrow.outer_factor
        update = first_block >= 0 and LowRank(
            narrow.second[:, first_block * side.rank :], factor if factor.dim() == 2 else factor[first_block:]
        )
        gemm(
            *(band.of(out), z, weights[source][own].to(product.dtype).T),
            low_rank=update or None,
            bias=None if bias is None else bias[own],
            addend=None if addend is None else band.of(addend),
            tiles=tiles,
        )
    return z, out


def multiply(product: Product, addend: Tensor | None, tiles: Tiles | None) -> tuple[Tensor, Tensor]:
    """z, and the product plus an addend of its dtype. With `tiles` the GEMM is ours, and else it is cuBLAS's."""
    if not product.frozen.weights:  # a called weight's product is the addend
        return _seeded(product, addend)
    if tiles is not None:
        return _fused(product, addend, tiles)
    if addend is None and packing_is_cheaper(product):
        return _packed(product)
    if addend is None and product.narrow is None and len(product.frozen.weights) == 1:
        return _plain(product)
    return _seeded(product, addend)
