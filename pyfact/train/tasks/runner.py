"""Calls a task's steps, on one process or many."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Generic, TypeVar

import torch
from accelerate import Accelerator
from accelerate.utils import gather_object, send_to_device
from torch import nn

from ...models.state.tensors import is_sharded
from ..data.examples import Item
from ..threads import tracked
from .feed import Batch, Feed, Workers

MOST_WORKERS = 4
BATCHES_TO_A_WORKER = 4  # fewer are not worth its start

Member = TypeVar("Member")
Result = TypeVar("Result")


def make_accelerator() -> Accelerator:
    """For the processes and their devices. The precision and the batch are the settings', not the environment's."""
    accelerator = Accelerator(cpu=not torch.accelerator.is_available(), mixed_precision="no")
    accelerator.gradient_accumulation_steps = 1
    return accelerator


def groups_of(members: Sequence[Member], size: int) -> list[Sequence[Member]]:
    return [members[start : start + size] for start in range(0, len(members), size)]


def worker_count(device: torch.device, batches: int) -> int:
    """On a CPU they would take the cores from the model."""
    return min(MOST_WORKERS, batches // BATCHES_TO_A_WORKER) if device.type == "cuda" else 0


class Runner(Generic[Item]):
    """On the task's device, and under autocast if `bf16`."""

    def __init__(
        self, accelerator: Accelerator, task: nn.Module, feed: Feed[Item], batch_size: int, bf16: bool = False
    ) -> None:
        self.accelerator = accelerator
        self.task = task
        self.feed = feed
        self.batch_size = batch_size
        self.bf16 = bf16
        self.title = ""  # with one, a terminal shows the progress of `each`
        self._workers: Workers[Item] | None = None

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.accelerator.device.type, torch.bfloat16, enabled=self.bf16)

    def batches(self, groups: Sequence[Sequence[Item]]) -> Iterator[Batch]:
        device = self.accelerator.device
        training = self.task.training
        if count := worker_count(device, len(groups)):
            self._workers = self._workers or Workers(self.feed, count)
            batches = self._workers.batches(groups, training)
        else:
            batches = (self.feed.batch(group, training) for group in groups)
        return (send_to_device(batch, device) for batch in batches)

    @torch.no_grad()
    def call(self, step: Callable[..., Result], *args: object) -> Result:
        """`step` is a method of the task."""
        with self.autocast():
            return self.task(step.__name__, *send_to_device(args, self.accelerator.device))

    def passes(self, examples: Sequence[Item]) -> list[Sequence[Item]]:
        return [members for group in groups_of(examples, self.batch_size) for members in self.feed.passes(group)]

    def each(self, step: Callable[..., Result], passes: Sequence[Sequence[Item]]) -> list[Result]:
        """One result per pass, on every process. Shards must move in step, so then each process does all."""
        own = range(len(passes))
        is_split = not is_sharded(self.task)
        if is_split:
            own = own[self.accelerator.process_index :: self.accelerator.num_processes]
        batches = tracked(self.batches([passes[index] for index in own]), len(own), self.title)
        numbered = [(index, self.call(step, batch)) for index, batch in zip(own, batches, strict=True)]
        by_index = dict(gather_object(numbered) if is_split else numbered)
        return [by_index[index] for index in range(len(passes))]

    def map(self, step: Callable[..., Iterable[Result]], examples: Sequence[Item]) -> list[Result]:
        """One result per example, in their order, which the passes need not keep."""
        passes = self.passes(examples)
        found: dict[int, Result] = {}
        for members, results in zip(passes, self.each(step, passes), strict=True):
            found.update(zip(map(id, members), results, strict=True))
        return [found[id(example)] for example in examples]
