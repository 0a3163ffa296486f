"""Linears in which each row has its own adapter. A mix is no constant of a plan, so these calls have no step.

The twin takes one run of rows at a time, on [rows, width] arrays of one dtype.
"""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from .bank import Bank, Gathered
from .linear import LinearCall, finished, frozen_product
from .neighbours import ACTIVATIONS, activated
from .operands import Band, working_dtype


def _runs(gathered: Gathered, rows: int) -> Iterator[tuple[Bank, slice]]:
    mix = gathered.mix
    edges = mix.directory[:, 2:] * mix.rows_per_share(rows)
    return zip(mix.banks, [slice(*pair) for pair in edges.tolist()], strict=True)


def _shrink(t: Tensor, x: Tensor, gathered: Gathered) -> None:
    depth = t.shape[1] // len(gathered.sites)
    for bank, rows in _runs(gathered, len(x)):
        for index, (site, _) in enumerate(gathered.sites):
            for down in bank.records(site)[0]:
                weight = bank.factor(down.weight, down.rank, down.span).to(x.dtype)
                bias = bank.factor(down.bias, down.rank).to(x.dtype) if down.bias else None
                narrow = F.linear(Band(down.start, down.span).of(x[rows]), weight, bias)
                Band(index * depth + down.slot, down.rank).of(t[rows]).copy_(
                    activated(narrow, ACTIVATIONS[down.activation])
                )


def _expand(y: Tensor, t: Tensor, gathered: Gathered) -> None:
    depth = t.shape[1] // len(gathered.sites)
    for bank, rows in _runs(gathered, len(y)):
        for index, (site, column) in enumerate(gathered.sites):
            for up in bank.records(site)[1]:
                h = Band(index * depth + up.slot, up.depth).of(t[rows])
                if up.core:
                    h = h @ bank.factor(up.core, up.depth, up.rank).to(t.dtype)
                bias = bank.factor(up.bias, up.width).to(t.dtype) if up.bias else None
                gain = F.linear(h, bank.factor(up.weight, up.rank, up.width).to(t.dtype).T, bias)
                Band(column + up.column, up.width).of(y[rows]).add_(gain)


class GatheredTwin:
    def gathered_linear(self, call: LinearCall[Tensor], gathered: Gathered) -> Tensor:
        """A call without an adaptation, in which each row gains the update of its own adapter."""
        z, y, _ = frozen_product(call, working_dtype(call.dtype, call.x))
        self.add_gathered(y, z, gathered, z.dtype)
        return finished(call, y)

    def add_gathered(self, y: Tensor, x: Tensor, gathered: Gathered, dtype: torch.dtype) -> None:
        """Adds to each row of y its own adapter's update on x. Both are [rows, width]."""
        x = x.to(working_dtype(dtype, x))
        t = x.new_empty((len(x), len(gathered.sites) * gathered.depth))
        _shrink(t, x, gathered)
        _expand(y, t, gathered)

    def gathered_head(self, out: Tensor, x: Tensor, gathered: Gathered) -> None:
        """Writes each row's t at the start of its row of `out`, and leaves the rest: a head has no way up."""
        _shrink(out, x.to(working_dtype(out.dtype, x)), gathered)
