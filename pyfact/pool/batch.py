"""One run of a pool's model: the adapter of each sample, which the modules look up while they run."""

import functools
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from .. import backends
from ..calls import Backend
from ..calls.bank import Bank, Mix
from .rows import Place, Rows, RowShares

OP = "the gathered kernels"


@dataclass(frozen=True, eq=False, slots=True)
class Entry:
    """A loaded adapter. It never changes, and its memory is freed when the pool and the last batch let go of it."""

    bank: Bank
    tensors: Mapping[str, Tensor]  # by path: those of its head that are in no plain linear
    labels: tuple[str, ...] | None
    identity: str = field(default_factory=lambda: uuid.uuid4().hex)  # by which a cache knows it, and keeps none of it


class Split:
    """The samples' adapters over one layout of rows."""

    def __init__(self, entries: Sequence[Entry], layout: RowShares) -> None:
        self.entries, (self.counts, self.tokens_first) = entries, layout
        self.mix = Mix([entry.bank for entry in entries], self.counts)
        self.stacks: dict[str, Tensor] = {}

    @functools.cached_property
    def owners(self) -> list[Entry]:
        """Of each equal share of the rows."""
        return [entry for entry, count in zip(self.entries, self.counts, strict=True) for _ in range(count)]

    @functools.cached_property
    def depths(self) -> np.ndarray:
        """[shares, sites]: the width of t, which at a head is its number of classes."""
        return np.stack([owner.bank.needs[:, 1] for owner in self.owners])

    def swapped(self, x: Tensor) -> Tensor:
        """Between the model's layout and the one in which each sample's rows lie together, in either direction."""
        return x.transpose(0, 1).contiguous() if self.tokens_first else x

    def rows(self, x: Tensor) -> Tensor:
        return self.swapped(x).reshape(-1, x.shape[-1]).contiguous()

    def restored(self, rows: Tensor, like: Tensor) -> Tensor:
        lead = (like.shape[1], like.shape[0]) if self.tokens_first else like.shape[:-1]
        return self.swapped(rows.view(*lead, rows.shape[-1]))


class Batch:
    """With `spared`, it is a probe: wherever an adapter acts, the rows of every other sample become NaN."""

    def __init__(self, entries: Sequence[Entry], nobody: Split, rows: Rows, spared: int | None = None) -> None:
        self.entries, self.nobody, self.rows, self.spared = entries, nobody, rows, spared
        self.is_uniform = len(set(entries)) == 1
        self.whole = Split(entries[:1], RowShares((1,))) if self.is_uniform else Split(entries, rows.even)
        self.splits = {rows.even: self.whole}
        self.changed = {path for entry in self.whole.entries for path in entry.tensors}
        self.touched: set[Place] = set()
        self.running: object = None  # the stand-in whose own module is being called
        self.channels: list[int] | None = None  # each sample's classes, if a convolution gives unequal numbers
        self.stops_at_first_token = False

    def uses(self, *sites: int) -> bool:
        needs = self.whole.mix.needs
        return any([needs[site][0] for site in sites])

    def split(self, place: Place, shape: Sequence[int], is_used: bool = True) -> Split:
        """Rows need telling apart only where some of them are treated differently."""
        if not is_used:
            return self.nobody
        if self.is_uniform:
            return self.whole
        self.touched.add(place)
        layout = self.rows.layout(place, shape)
        if layout not in self.splits:
            self.splits[layout] = Split(self.entries, layout)
        return self.splits[layout]

    def backend_name(self, x: Tensor, dtype: torch.dtype) -> str:
        held = self.whole.mix.directory.device
        if x.device != held:
            raise ValueError(f"a layer's input is on {x.device}, but the pool was made for a model on {held}")
        return backends.choose(OP, None, x.device, dtype)

    def backend(self, x: Tensor, dtype: torch.dtype) -> Backend:
        return backends.load(self.backend_name(x, dtype))

    def probed(self, y: Tensor, split: Split) -> Tensor:
        """y is contiguous, with each sample's rows together."""
        if self.spared is not None and split is not self.nobody and y.is_floating_point():
            shares, first = y.view(sum(split.counts), -1), sum(split.counts[: self.spared])
            shares[:first], shares[first + split.counts[self.spared] :] = torch.nan, torch.nan
        return y

    @contextmanager
    def entered(self) -> Iterator[None]:
        device = self.whole.mix.directory.device
        if device.type == "cuda":  # another thread may unload an adapter while this stream still has to read it
            for entry in self.whole.entries:
                for tensor in (entry.bank.table, entry.bank.values, *entry.tensors.values()):
                    tensor.record_stream(torch.cuda.current_stream(device))
        token = current.set(self)
        try:
            with torch.no_grad(), torch.cuda.device(device if device.type == "cuda" else -1):
                yield
        finally:
            current.reset(token)


current: ContextVar[Batch | None] = ContextVar("pyfact_batch", default=None)
