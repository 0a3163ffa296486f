"""Many adapters in one batch: each adapter's factors as a `Bank`, and the rows that pick each one as a `Mix`.

A site is a place in a model, such as a linear, that has a number. There an adapter takes x down to a narrow t, and t up
to what y gains. The kernels reach a bank through its address, so it is never moved, and never padded to another's rank.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..numerics import ceil_div
from .neighbours import ACTIVATIONS
from .operands import Band, blocks_of, joined
from .updates import Update

RANK_TILE = 16  # a down record has at most this rank, and is one Triton program's work
ALIGNMENT = 16  # of every factor, in values. The C++ kernels read so far past the last.


class Down(NamedTuple):
    """t[:, slot:] = act(x[:, start:] weight^T + bias)"""

    weight: Tensor  # [rank, span]
    start: int = 0
    slot: int = 0
    bias: Tensor | None = None
    activation: str = "none"


class Up(NamedTuple):
    """y[:, column:] += t[:, slot:] core weight + bias"""

    weight: Tensor  # [rank, width]
    column: int = 0
    slot: int = 0
    core: Tensor | None = None  # [depth, rank]
    bias: Tensor | None = None


class Steps(NamedTuple):
    """What one adapter does at one site."""

    downs: Sequence[Down]
    ups: Sequence[Up] = ()


class DownRecord(NamedTuple):
    """csrc/ops/gathered.h and kernels/gathered.py read it field for field. A factor is its offset, or 0 for none."""

    start: int
    span: int
    slot: int
    rank: int
    weight: int
    bias: int
    activation: int


class UpRecord(NamedTuple):
    column: int
    width: int
    slot: int
    depth: int
    rank: int
    core: int
    weight: int
    bias: int


def steps_of(
    updates: Sequence[Update[Tensor]], shares: Sequence[Sequence[Band]], in_features: int, scale: float
) -> Steps:
    """A format's updates, each with the bands of the output that it covers."""
    downs, ups, slot = [], [], 0
    for (down, cores, up), bands in zip(updates, shares, strict=True):
        first, rank, core = slot, up.shape[-1], scale * joined(cores, 0).flatten(1, 2) if cores else None
        for a, (start, span) in enumerate(blocks_of([Band(0, in_features)], down.shape[-2])):
            downs.append(Down((down if down.dim() == 2 else down[a])[:span].T, start, slot))
            slot += down.shape[-1]
        for b, (column, width) in enumerate(blocks_of(bands, up.shape[-2])):
            weight = (up if up.dim() == 2 else up[b])[:width].T
            ups.append(
                Up(scale * weight, column, first + b * rank) if core is None else Up(weight, column, first, core[b])
            )
    return Steps(downs, ups)


class _Packing:
    """Gives each factor its offset. One that many sites share is stored once."""

    def __init__(self) -> None:
        self.size = ALIGNMENT
        self.placed: dict[object, tuple[int, Tensor]] = {}

    def offset(self, factor: Tensor | None) -> int:
        if factor is None:
            return 0
        key = factor.data_ptr(), factor.shape, factor.stride()
        if key not in self.placed:
            self.placed[key] = self.size, factor
            self.size += ceil_div(factor.numel(), ALIGNMENT) * ALIGNMENT
        return self.placed[key][0]

    def down_records(self, down: Down) -> Iterator[DownRecord]:
        (rank, span), weight, bias = down.weight.shape, self.offset(down.weight), self.offset(down.bias)
        for first in range(0, rank, RANK_TILE):
            part = down.slot + first, min(RANK_TILE, rank - first), weight + first * span, bias and bias + first
            yield DownRecord(down.start, span, *part, ACTIVATIONS.index(down.activation))

    def up_record(self, up: Up) -> UpRecord:
        rank, width = up.weight.shape
        depth = rank if up.core is None else len(up.core)
        return UpRecord(up.column, width, up.slot, depth, rank, *map(self.offset, (up.core, up.weight, up.bias)))

    def values(self, dtype: torch.dtype) -> Tensor:
        if self.size >= 2**31:
            raise ValueError(f"an adapter may hold 2^31 numbers, and this one has {self.size}")
        values = torch.zeros(self.size + ALIGNMENT, dtype=dtype, device="cpu")
        for offset, factor in self.placed.values():
            values[offset : offset + factor.numel()].view(factor.shape).copy_(factor.detach())
        return values


class Bank:
    """One adapter, which never changes.

    `table` starts with four entries for each site: where its down records lie, their count, and the same for its ups.
    """

    __slots__ = "aligned", "needs", "table", "values"

    def __init__(self, steps: Mapping[int, Steps], sites: int, device: torch.device, dtype: torch.dtype) -> None:
        packing, table, edges = _Packing(), [0] * (4 * sites), []
        self.needs = np.zeros((sites, 2), np.int32)  # for each site: down records, and the width of t
        for site, own in steps.items():
            downs = [record for down in own.downs for record in packing.down_records(down)]
            ups = [packing.up_record(up) for up in own.ups]
            for at, records in ((4 * site, downs), (4 * site + 2, ups)):
                table[at : at + 2] = len(table), len(records)
                table += itertools.chain.from_iterable(records)
                edges += [edge for record in records for edge in record[:2]]
            self.needs[site] = len(downs), max(record.slot + record.rank for record in downs)
        self.aligned = all(edge % ALIGNMENT == 0 for edge in edges)
        self.table = torch.tensor(table, dtype=torch.int32, device=device)
        self.values = packing.values(dtype).to(device)

    def records(self, site: int) -> tuple[list[DownRecord], list[UpRecord]]:
        first_down, downs, first_up, ups = self.table[4 * site : 4 * site + 4].tolist()

        def rows(first: int, count: int, fields: int) -> list[list[int]]:
            return self.table[first : first + count * fields].view(count, fields).tolist()

        return (
            [DownRecord(*row) for row in rows(first_down, downs, len(DownRecord._fields))],
            [UpRecord(*row) for row in rows(first_up, ups, len(UpRecord._fields))],
        )

    def factor(self, offset: int, *shape: int) -> Tensor:
        return self.values[offset:][: torch.Size(shape).numel()].view(shape)


class Mix:
    """Runs of rows, each with its bank, which the mix keeps alive.

    The rows of an array fall into `shares` equal parts, whatever their number, and sample i has `counts[i]` of those.
    Each row of `directory` is a run: the addresses of its bank's table and values, its first share, and its end.
    """

    def __init__(self, banks: Sequence[Bank], counts: Sequence[int]) -> None:
        present = [(bank, count) for bank, count in zip(banks, counts, strict=True) if count]
        runs = [(bank, sum(n for _, n in run)) for bank, run in itertools.groupby(present, lambda pair: pair[0])]
        self.banks, lengths = [bank for bank, _ in runs], np.array([length for _, length in runs])
        lengths //= np.gcd.reduce(lengths)
        self.shares, self.longest, ends = int(lengths.sum()), int(lengths.max()), lengths.cumsum()
        addresses = [(bank.table.data_ptr(), bank.values.data_ptr()) for bank in self.banks]
        directory = torch.from_numpy(np.column_stack([addresses, ends - lengths, ends]))
        self.directory = directory.to(banks[0].table.device)
        self.needs: list[list[int]] = np.max([bank.needs for bank in self.banks], 0).tolist()
        self.aligned = all(bank.aligned for bank in self.banks)

    def rows_per_share(self, rows: int) -> int:
        if rows % self.shares:
            raise ValueError(f"{rows} rows do not fall into {self.shares} equal shares")
        return rows // self.shares


class Gathered(NamedTuple):
    """Sites that read one x, each with the first column of y that is its own. Their t's lie side by side."""

    mix: Mix
    sites: tuple[tuple[int, int], ...]

    @property
    def most_downs(self) -> int:
        return max([self.mix.needs[site][0] for site, _ in self.sites])

    @property
    def depth(self) -> int:
        """The room for each site in t."""
        return max([self.mix.needs[site][1] for site, _ in self.sites])
