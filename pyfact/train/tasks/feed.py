"""Examples into batches, in this process or in a loader's workers."""

from collections.abc import Iterator, Sequence
from typing import Generic, NamedTuple, Self

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from ..data.examples import Item, Splits

Batch = dict[str, Tensor]


class Feed(Generic[Item]):
    """The part of a task that makes its batches. Workers get a copy, so it must pickle, and it holds no model."""

    def readable(self, data: Splits[Item], room: int, skip_bad: bool) -> tuple[Splits[Item], list[str]]:
        """The data without what cannot be read, and the fault of each. It may keep `room` bytes of what it reads."""
        return data, []

    def reuse(self, other: Self) -> None:
        """Takes over what another feed of this run has kept."""

    def passes(self, examples: Sequence[Item]) -> list[Sequence[Item]]:
        """A batch, in parts that go through the model one after another."""
        return [examples] if examples else []

    def fetch(self, example: Item) -> object:
        """What is kept of an example. The main process looks it up, and `collate` gets it."""
        return None

    def collate(self, examples: Sequence[Item], fetched: Sequence[object], training: bool) -> Batch:
        raise NotImplementedError

    def batch(self, examples: Sequence[Item], training: bool = False) -> Batch:
        return self.collate(examples, list(map(self.fetch, examples)), training)


class _Job(NamedTuple):
    examples: Sequence
    fetched: list[object]
    training: bool
    seed: int


class _Jobs:
    """A loader's sampler is fixed, so what it gives is changed here."""

    pending: Iterator[_Job] = iter(())

    def __iter__(self) -> Iterator[_Job]:
        return self.pending


class _Worker(Dataset[Batch]):
    def __init__(self, feed: Feed) -> None:
        self.feed = feed

    def __getitem__(self, job: _Job) -> Batch:
        torch.default_generator.manual_seed(job.seed)
        return self.feed.collate(job.examples, job.fetched, job.training)


class Workers(Generic[Item]):
    """Processes that make batches ahead. They last for the run: unless forked, each must first import torch."""

    def __init__(self, feed: Feed[Item], count: int) -> None:
        self._feed = feed
        self._jobs = _Jobs()
        self._loader = DataLoader(
            _Worker(feed),
            sampler=self._jobs,
            batch_size=None,
            num_workers=count,
            persistent_workers=True,
            generator=torch.Generator(),  # or starting them would draw from the run's random stream
        )

    def batches(self, groups: Sequence[Sequence[Item]], training: bool) -> Iterator[Batch]:
        seed = torch.initial_seed()  # the epoch's, so that a resumed run gets the same crops
        self._jobs.pending = (
            _Job(group, list(map(self._feed.fetch, group)), training, seed=hash((seed, index)))
            for index, group in enumerate(groups)
        )
        return iter(self._loader)
