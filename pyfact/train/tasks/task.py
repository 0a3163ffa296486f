"""A model with its data, and the runner that calls its steps on one process or many."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Generic, TypeVar

import torch
from accelerate import Accelerator
from accelerate.utils import gather_object, send_to_device
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers import PreTrainedModel

from ...models.lifecycle import is_sharded
from ..data.examples import Item, Splits
from ..media.decoded import Decoded
from ..media.preprocessing import Preprocessing
from ..results.scores import Evaluation
from ..run.graphs import Batch, GraphedStep

Result = TypeVar("Result")


class Task(nn.Module, Generic[Item]):
    """Every step goes through `forward`, where DDP, FSDP and autocast hook in."""

    model: PreTrainedModel
    preprocess: Preprocessing
    data: Splits[Item]
    decoded: Decoded
    criterion = "accuracy"  # the score that chooses the best epoch
    heads: tuple[str, ...] | None = None  # None leaves it to `apply` to find them

    def forward(self, step: str, *args: object) -> object:
        return getattr(self, step)(*args)

    def collate(self, examples: Sequence[Item]) -> Batch:
        raise NotImplementedError

    def loss(self, batch: Batch) -> Tensor:
        """The mean over the batch's examples."""
        raise NotImplementedError

    def evaluate(self, runner: "Runner[Item]", examples: Sequence[Item]) -> Evaluation:
        raise NotImplementedError

    def class_layers(self) -> list[nn.Linear]:
        return []

    def scored(self, examples: Sequence[Item], batch_size: int) -> Evaluation:
        """The evaluation outside training: in fp32, as `predict` runs."""
        return self.evaluate(Runner(make_accelerator(), self, self, batch_size), examples)

    def train(self, mode: bool = True) -> "Task[Item]":
        """A frozen batch norm keeps its statistics, since new ones would not be saved with the adapter."""
        super().train(mode)
        for module in self.modules():
            if getattr(module, "track_running_stats", False) and not any(p.requires_grad for p in module.parameters()):
                module.eval()
        return self


def make_accelerator() -> Accelerator:
    """For the processes and their devices. The precision and the batch are the settings', not the environment's."""
    accelerator = Accelerator(cpu=not torch.accelerator.is_available(), mixed_precision="no")
    accelerator.gradient_accumulation_steps = 1
    return accelerator


def groups_of(indices: Sequence[int], size: int) -> list[Sequence[int]]:
    return [indices[start : start + size] for start in range(0, len(indices), size)]


class Runner(Generic[Item]):
    """Calls a task's steps on its device, under autocast if `bf16`."""

    def __init__(
        self, accelerator: Accelerator, task: Task[Item], wrapped: nn.Module, batch_size: int, bf16: bool = False
    ) -> None:
        self.task: Task[Item] = task
        self.accelerator, self.wrapped, self.batch_size, self.bf16 = accelerator, wrapped, batch_size, bf16
        self.graphed: GraphedStep | None = None

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.accelerator.device.type, torch.bfloat16, enabled=self.bf16)

    def loss(self, batch: Batch) -> Tensor:
        with self.autocast():
            return self.wrapped("loss", batch)

    def backward(self, batch: Batch, own: int, whole: int) -> Tensor:
        """Finds the gradients for a batch of `whole` examples. Returns the summed loss of this process's `own`."""
        if self.graphed is not None:
            return self.graphed(batch) * own
        summed = self.loss(batch) * own
        self.accelerator.backward(summed * self.accelerator.num_processes / whole)
        return summed.detach()

    def batches(self, examples: Sequence[Item], groups: Sequence[Sequence[int]]) -> Iterator[Batch]:
        device = self.accelerator.device
        loader: DataLoader[Item] = DataLoader(
            examples,  # type: ignore[arg-type]
            batch_sampler=[list(group) for group in groups],
            collate_fn=self.task.collate,
            num_workers=min(4, len(groups) // 4) if device.type == "cuda" else 0,
            generator=torch.Generator().manual_seed(torch.initial_seed()),  # the workers' crops follow the epoch
        )
        return (send_to_device(batch, device) for batch in loader)

    @torch.no_grad()
    def call(self, step: Callable[..., Result], *args: object) -> Result:
        """`step` is a method of the task."""
        with self.autocast():
            return self.task(step.__name__, *send_to_device(args, self.accelerator.device))

    def map(self, step: Callable[..., Iterable[Result]], examples: Sequence[Item]) -> list[Result]:
        """One result per example, on every process. Shards must move in step, so then each process does all."""
        groups = groups_of(range(len(examples)), self.batch_size)
        split = not is_sharded(self.task)
        mine = groups[self.accelerator.process_index :: self.accelerator.num_processes] if split else groups
        results = [
            pair
            for group, batch in zip(mine, self.batches(examples, mine), strict=True)
            for pair in zip(group, self.call(step, batch), strict=True)
        ]
        return [result for _, result in sorted(gather_object(results) if split else results, key=lambda pair: pair[0])]
