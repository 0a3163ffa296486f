"""The training loop, on one process or many. A batch is split among the processes, so their number changes nothing."""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Generic, TypeVar

import torch
from accelerate import Accelerator, DistributedType
from accelerate.utils import gather_object, send_to_device
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from torch import Tensor, nn
from torch.distributed.fsdp import fully_shard
from torch.optim import Optimizer
from torch.utils.data import DataLoader
from transformers import PreTrainedModel

from .. import backends
from ..backends import processor
from ..models.explain import explain
from ..models.family import find_blocks
from ..models.lifecycle import is_sharded
from .graphs import GraphedStep
from .images import Preprocess
from .progress_file import ProgressFile
from .settings import Settings

Metrics = dict[str, float]
Example = TypeVar("Example")
Result = TypeVar("Result")


class Task(nn.Module, Generic[Example]):
    """A model with its data. Every step goes through `forward`, where DDP, FSDP and autocast hook in."""

    kind: str
    model: PreTrainedModel
    preprocess: Preprocess
    train_set: Sequence[Example]
    test_set: Sequence[Example]

    def forward(self, step: str, *args: object) -> object:
        return getattr(self, step)(*args)

    def collate(self, examples: Sequence[Example]) -> dict[str, Tensor]:
        raise NotImplementedError

    def loss(self, batch: dict[str, Tensor]) -> Tensor:
        """The mean over the batch's examples."""
        raise NotImplementedError

    def evaluate(self, runner: "Runner[Example]") -> Metrics:
        raise NotImplementedError


def has_native_bf16() -> bool:
    """Whether the device that a run takes multiplies bf16 in hardware. Elsewhere fp32 is as fast, or faster."""
    if torch.cuda.is_available():
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return not torch.accelerator.is_available() and processor.is_native(torch.bfloat16)


def make_accelerator(precision: str = "auto") -> Accelerator:
    bf16 = precision == "bf16" or (precision == "auto" and has_native_bf16())
    return Accelerator(cpu=not torch.accelerator.is_available(), mixed_precision="bf16" if bf16 else "no")


class Runner(Generic[Example]):
    """Calls a task's steps on its device."""

    def __init__(self, accelerator: Accelerator, task: Task[Example], wrapped: nn.Module, batch_size: int) -> None:
        self.accelerator, self.task, self.wrapped, self.batch_size = accelerator, task, wrapped, batch_size
        self.graphed: GraphedStep | None = None

    def loss(self, batch: dict[str, Tensor]) -> Tensor:
        with self.accelerator.autocast():
            return self.wrapped("loss", batch)

    def backward(self, batch: dict[str, Tensor], own: int, whole: int) -> Tensor:
        """Finds the gradients for a batch of `whole` examples. Returns the summed loss of this process's `own`."""
        if self.graphed is not None:
            return self.graphed(batch) * own
        summed = self.loss(batch) * own
        self.accelerator.backward(summed * self.accelerator.num_processes / whole)
        return summed.detach()

    def batches(self, examples: Sequence[Example], groups: Sequence[Sequence[int]]) -> Iterator[dict[str, Tensor]]:
        device = self.accelerator.device
        loader: DataLoader[Example] = DataLoader(
            examples,  # type: ignore[arg-type]
            batch_sampler=[list(group) for group in groups],
            collate_fn=self.task.collate,
            num_workers=min(4, len(groups) // 4) if device.type == "cuda" else 0,
            generator=torch.Generator(),
        )
        return (send_to_device(batch, device) for batch in loader)

    @torch.no_grad()
    def call(self, step: Callable[..., Result], *args: object) -> Result:
        """`step` is a method of the task."""
        with self.accelerator.autocast():
            return self.task(step.__name__, *send_to_device(args, self.accelerator.device))

    def map(self, step: Callable[..., Iterable[Result]], examples: Sequence[Example]) -> list[Result]:
        """One result per example, on every process. Shards must move in step, so then each process does all."""
        groups = _groups(range(len(examples)), self.batch_size)
        split = not is_sharded(self.task)
        mine = groups[self.accelerator.process_index :: self.accelerator.num_processes] if split else groups
        results = [
            pair
            for group, batch in zip(mine, self.batches(examples, mine), strict=True)
            for pair in zip(group, self.call(step, batch), strict=True)
        ]
        return [result for _, result in sorted(gather_object(results) if split else results, key=lambda pair: pair[0])]


def _groups(indices: Sequence[int], size: int) -> list[Sequence[int]]:
    return [indices[start : start + size] for start in range(0, len(indices), size)]


def learning_rate(settings: Settings, step: int, steps: int) -> float:
    """Linear warm-up, then cosine decay."""
    warmup = round(settings.warmup * steps)
    share = (step + 1) / warmup if step < warmup else (1 + math.cos(math.pi * (step - warmup) / (steps - warmup))) / 2
    return float(settings.lr or 0) * share


def backend_in_use(accelerator: Accelerator, settings: Settings) -> str:
    dtype = torch.bfloat16 if accelerator.mixed_precision == "bf16" else torch.float32
    return backends.choose(
        "uniadapter" if settings.method == "uniadapter" else "tt_linear", None, accelerator.device, dtype
    )


def precision_in_use(accelerator: Accelerator) -> str:
    return "bf16" if accelerator.mixed_precision == "bf16" else "fp32"


def what_runs(runner: Runner[Example]) -> str:
    """`explain`'s one line, for a training step. Every process calls this, since shards move in step."""
    batch = next(runner.batches(runner.task.train_set, [[0]]))
    with runner.accelerator.autocast():
        return f"{explain(runner.task.train(), 'loss', batch).summary()}; {precision_in_use(runner.accelerator)}"


def _prepare(accelerator: Accelerator, task: Task, settings: Settings) -> tuple[nn.Module, Optimizer]:
    if accelerator.mixed_precision == "bf16":  # autocast would otherwise copy each frozen weight on every step
        for block in find_blocks(task):
            for layer in block.module.modules():
                if isinstance(layer, nn.Linear) and not layer.weight.requires_grad:
                    layer.to(torch.bfloat16)
    shard = settings.shard and accelerator.distributed_type != DistributedType.FSDP
    if shard:
        if accelerator.num_processes < 2:
            raise ValueError("--shard needs several processes: start it with torchrun or accelerate launch")
        task.to(accelerator.device)
        for module in (*(block.module for block in find_blocks(task)), task):
            fully_shard(module)
    trainable = [parameter for parameter in task.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trainable, weight_decay=settings.weight_decay)
    return (task, optimizer) if shard else accelerator.prepare(task, optimizer)


def _train_epoch(
    runner: Runner, optimizer: Optimizer, settings: Settings, epoch: int, advance: Callable[[int], None]
) -> float:
    accelerator, examples = runner.accelerator, runner.task.train_set
    rank, world = accelerator.process_index, accelerator.num_processes
    # Each epoch seeds itself, so that a resumed run draws what an unbroken one would.
    seed = hash((settings.seed, epoch))
    order = torch.randperm(len(examples), generator=torch.Generator().manual_seed(seed)).tolist()
    torch.manual_seed(hash((seed, rank)))
    groups, total = _groups(order, settings.batch_size), torch.zeros((), device=accelerator.device)
    runner.wrapped.train()
    # A process whose share is empty runs a stand-in with weight zero, to stay in step.
    shares = [group[rank::world] or group[:1] for group in groups]
    for index, (group, batch) in enumerate(zip(groups, runner.batches(examples, shares), strict=True)):
        for options in optimizer.param_groups:
            options["lr"] = learning_rate(settings, epoch * len(groups) + index, settings.epochs * len(groups))
        total += runner.backward(batch, len(group[rank::world]), len(group))
        optimizer.step()
        optimizer.zero_grad()
        advance(len(group))
    return accelerator.reduce(total, "sum").item() / len(examples)


def fit(
    accelerator: Accelerator,
    task: Task,
    settings: Settings,
    *,
    progress_file: ProgressFile | None = None,
    evaluate_each_epoch: bool = True,
    quiet: bool = False,
) -> list[Metrics]:
    """Trains, and returns each epoch's loss and metrics. With a progress file it goes on where that left off."""
    wrapped, optimizer = _prepare(accelerator, task, settings)
    runner = Runner(accelerator, task, wrapped, settings.batch_size)
    if settings.cuda_graph:
        runner.graphed = GraphedStep(runner.loss, optimizer.param_groups[0]["params"])
    history = progress_file.restore(task, optimizer) if progress_file else []
    if not quiet:
        accelerator.print(what_runs(runner))
    quiet, backend = quiet or not accelerator.is_main_process, backend_in_use(accelerator, settings)
    columns = TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    with Progress(*columns, disable=quiet) as progress:
        size = len(task.train_set)
        bar = progress.add_task(backend, total=settings.epochs * size, completed=len(history) * size)

        def advance(count: int) -> None:
            speed = (progress.tasks[0].completed + count - epoch * size) / (time.perf_counter() - start)
            progress.update(bar, advance=count, description=f"{speed:.1f} images/s, {backend} back end")

        for epoch in range(len(history), settings.epochs):
            start = time.perf_counter()
            record = {"epoch": epoch + 1, "loss": _train_epoch(runner, optimizer, settings, epoch, advance)}
            record["images_per_second"] = size / (time.perf_counter() - start)
            if not math.isfinite(record["loss"]):
                raise FloatingPointError(f"the loss is {record['loss']} in epoch {epoch + 1}; lower --lr or --scale")
            if evaluate_each_epoch or epoch + 1 == settings.epochs:
                record |= task.eval().evaluate(runner)
            history.append(record)
            if progress_file:
                progress_file.store(task, optimizer, history, write=accelerator.is_main_process)
            if not quiet:
                print("  ".join(f"{name.replace('_', ' ')} {value:.4g}" for name, value in record.items()), flush=True)
    accelerator.free_memory()
    return history
