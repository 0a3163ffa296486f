"""The gathered kernels in plain PyTorch, one run of rows at a time. Arrays are [rows, width], of one dtype."""

from collections.abc import Callable, Iterator

import torch.nn.functional as F
from torch import Tensor

from .bank import Bank, Gathered
from .calls import ACTIVATIONS, Band


def _runs(gathered: Gathered, rows: int) -> Iterator[tuple[Bank, slice]]:
    mix = gathered.mix
    edges = mix.directory[:, 2:] * mix.rows_per_share(rows)
    return zip(mix.banks, [slice(*pair) for pair in edges.tolist()], strict=True)


def shrink(t: Tensor, x: Tensor, gathered: Gathered, activate: Callable[[Tensor, str], Tensor]) -> None:
    depth = t.shape[1] // len(gathered.sites)
    for bank, rows in _runs(gathered, len(x)):
        for index, (site, _) in enumerate(gathered.sites):
            for down in bank.records(site)[0]:
                weight = bank.factor(down.weight, down.rank, down.span).to(x.dtype)
                bias = bank.factor(down.bias, down.rank).to(x.dtype) if down.bias else None
                narrow = F.linear(Band(down.start, down.span).of(x[rows]), weight, bias)
                Band(index * depth + down.slot, down.rank).of(t[rows]).copy_(
                    activate(narrow, ACTIVATIONS[down.activation])
                )


def expand(y: Tensor, t: Tensor, gathered: Gathered) -> None:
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
