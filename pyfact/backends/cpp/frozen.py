"""The frozen product of a linear, as the GEMM's terms, and the left operands that a pass over the rows must fill."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...calls.linear import LinearCall
from ...calls.operands import Band, as_rows, rows_in, side_by_side
from ...weights import rotated
from . import extension as c
from .extension import matrix, maybe
from .gemm import Term


class RoundedRows(NamedTuple):
    """The left operand of a product in int8."""

    values: Tensor
    scales: Tensor

    @staticmethod
    def allocate(like: Tensor, width: int) -> "RoundedRows":
        rows = rows_in(like)
        values = like.new_empty((rows, rotated.padded(width)), dtype=torch.int8)
        return RoundedRows(values, like.new_empty((rows, 1), dtype=torch.float32))

    def of(self, band: Band, gain: Tensor | None = None) -> c.Rounding:
        return c.Rounding(band.start, band.width, maybe(gain), matrix(self.values), matrix(self.scales))


class Product(NamedTuple):
    terms: Sequence[Term]
    rounded: Sequence[RoundedRows] = ()  # kept alive here, since a description does not


def forward_product(call: LinearCall[Tensor]) -> tuple[Product, c.GemmInput]:
    """z weights^T, and what is yet to be written of z."""
    width = call.weights[0].shape[1]
    bands = side_by_side(call.weights)
    out = c.GemmInput(c.TYPES[call.dtype])
    if rotated.is_rotated(call.weights[0]):
        rows = RoundedRows.allocate(call.x, width)
        terms = [
            Term(rows.values, values.T, band.start, c.Scales(matrix(rows.scales), matrix(weight.scales[0]), band.width))
            for weight, values, band in zip(call.weights, call.matrices, bands, strict=True)
        ]
        return Product(terms, [rows]), out._replace(rounding=rows.of(Band(0, width)))
    if call.prologue.is_identity and call.x.dtype == call.dtype:
        z = as_rows(call.x)
    else:
        z = call.x.new_empty((rows_in(call.x), width), dtype=call.dtype)
        out = out._replace(z=matrix(z))
    return Product([Term(z, weight.T, band.start) for weight, band in zip(call.matrices, bands, strict=False)]), out


def backward_product(call: LinearCall[Tensor], dy: Tensor) -> tuple[Product, list[c.Rounding]]:
    """dy weights, and what is yet to be rounded of dy. Each weight's band gets row scales of its own."""
    bands = side_by_side(call.weights)
    if not rotated.is_rotated(call.weights[0]):
        return Product([Term(band.of(dy), weight) for band, weight in zip(bands, call.matrices, strict=False)]), []
    width = call.weights[0].shape[1]
    rounded = [RoundedRows.allocate(dy, band.width) for band in bands]
    terms = [
        Term(rows.values, values, 0, c.Scales(matrix(rows.scales), None, width))
        for rows, values in zip(rounded, call.matrices, strict=True)
    ]
    roundings = [
        rows.of(band, gain=weight.scales[0]) for rows, band, weight in zip(rounded, bands, call.weights, strict=True)
    ]
    return Product(terms, rounded), roundings
