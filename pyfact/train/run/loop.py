"""The training loop, on one process or many. A batch is split among the processes, so their number changes nothing."""

import math
import time
from collections.abc import Callable, Collection, Sequence

import torch
from accelerate import Accelerator, DistributedType
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.optim import Optimizer

from ... import backends
from ...backends import processor
from ...models.explain import explain
from ...models.family import find_blocks
from ..results.scores import Metrics
from ..settings import Settings
from ..tasks.task import Runner, Task, groups_of
from .graphs import GraphedStep
from .progress_file import History, ProgressFile, put_back, snapshot, trainable

MAX_GRADIENT_NORM = 1.0
# Under Adam a step moves a logit by about the rate times the head's width. Larger moves wreck the features below.
MAX_HEAD_RATE_TIMES_WIDTH = 0.8


def has_native_bf16() -> bool:
    """Whether the device that a run takes multiplies bf16 in hardware. Elsewhere fp32 is as fast, or faster."""
    if torch.cuda.is_available():
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return not torch.accelerator.is_available() and processor.is_native(torch.bfloat16)


def precision_in_use(settings: Settings) -> str:
    return "bf16" if settings.precision == "bf16" or (settings.precision == "auto" and has_native_bf16()) else "fp32"


def rate_share(settings: Settings, step: int, steps: int) -> float:
    """Linear warm-up, then cosine decay."""
    warmup = round(settings.warmup * steps)
    return (step + 1) / warmup if step < warmup else (1 + math.cos(math.pi * (step - warmup) / (steps - warmup))) / 2


def backend_in_use(accelerator: Accelerator, settings: Settings) -> str:
    dtype = torch.bfloat16 if precision_in_use(settings) == "bf16" else torch.float32
    return backends.choose(
        "uniadapter" if settings.method == "uniadapter" else "tt_linear", None, accelerator.device, dtype
    )


def what_runs(runner: Runner) -> str:
    """`explain`'s one line, for a training step. Every process calls this, since shards move in step."""
    batch = next(runner.batches(runner.task.data.train, [[0]]))
    with runner.autocast():
        return f"{explain(runner.task.train(), 'loss', batch).summary()}; {'bf16' if runner.bf16 else 'fp32'}"


def _optimizer(task: Task, settings: Settings) -> Optimizer:
    peak = float(settings.lr or 0)
    heads = [
        {"params": list(layer.parameters()), "peak": min(peak, MAX_HEAD_RATE_TIMES_WIDTH / layer.in_features)}
        for layer in task.class_layers()
        if settings.steady and layer.weight.requires_grad
    ]
    capped = {id(parameter) for head in heads for parameter in head["params"]}  # type: ignore[attr-defined]
    others = {"params": [parameter for parameter in trainable(task) if id(parameter) not in capped], "peak": peak}
    return torch.optim.AdamW([others, *heads], weight_decay=settings.weight_decay)


def _prepare(accelerator: Accelerator, task: Task, settings: Settings) -> tuple[nn.Module, Optimizer]:
    if precision_in_use(settings) == "bf16":  # autocast would otherwise copy each frozen weight on every step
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
    optimizer = _optimizer(task, settings)
    return (task, optimizer) if shard else accelerator.prepare(task, optimizer)


def _train_epoch(
    runner: Runner, optimizer: Optimizer, settings: Settings, epoch: int, advance: Callable[[int], None]
) -> float:
    accelerator, examples = runner.accelerator, runner.task.data.train
    rank, world = accelerator.process_index, accelerator.num_processes
    # Each epoch seeds itself, so that a resumed run draws what an unbroken one would.
    seed = hash((settings.seed, epoch))
    order = torch.randperm(len(examples), generator=torch.Generator().manual_seed(seed)).tolist()
    torch.manual_seed(hash((seed, rank)))
    groups, total = groups_of(order, settings.batch_size), torch.zeros((), device=accelerator.device)
    parameters = [parameter for options in optimizer.param_groups for parameter in options["params"]]
    runner.wrapped.train()
    # A process whose share is empty runs a stand-in with weight zero, to stay in step.
    shares = [group[rank::world] or group[:1] for group in groups]
    for index, (group, batch) in enumerate(zip(groups, runner.batches(examples, shares), strict=True)):
        share = rate_share(settings, epoch * len(groups) + index, settings.epochs * len(groups))
        for options in optimizer.param_groups:
            options["lr"] = options["peak"] * share
        total += runner.backward(batch, len(group[rank::world]), len(group))
        if settings.steady:
            accelerator.clip_grad_norm_(parameters, MAX_GRADIENT_NORM)
        optimizer.step()
        optimizer.zero_grad()
        advance(len(group))
    return accelerator.reduce(total, "sum").item() / len(examples)


def best_epoch(task: Task, records: Sequence[Metrics]) -> int:
    """The latest that scored best on validation data. Without any it is the last: test data must not choose."""
    scored = [record for record in records if task.data.val and task.criterion in record]
    return int(max(reversed(scored), key=lambda record: record[task.criterion], default=records[-1])["epoch"])


def fit(
    accelerator: Accelerator,
    task: Task,
    settings: Settings,
    *,
    progress_file: ProgressFile | None = None,
    scored_epochs: Collection[int] | None = None,
    quiet: bool = False,
) -> list[Metrics]:
    """Trains, and leaves the task as it was after its best epoch. With a progress file it goes on where that left off.

    Returns each epoch's loss, and for `scored_epochs` (by default all) the scores on validation or else test data.
    """
    wrapped, optimizer = _prepare(accelerator, task, settings)
    runner = Runner(accelerator, task, wrapped, settings.batch_size, precision_in_use(settings) == "bf16")
    if settings.cuda_graph:
        runner.graphed = GraphedStep(runner.loss, trainable(task))
    history = progress_file.restore(task, optimizer) if progress_file else History()
    if not quiet:
        accelerator.print(what_runs(runner))
    quiet, backend = quiet or not accelerator.is_main_process, backend_in_use(accelerator, settings)
    columns = TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    with Progress(*columns, disable=quiet) as progress:
        size = len(task.data.train)
        bar = progress.add_task(backend, total=settings.epochs * size, completed=len(history.records) * size)

        def advance(count: int) -> None:
            speed = (progress.tasks[0].completed + count - epoch * size) / (time.perf_counter() - start)
            progress.update(bar, advance=count, description=f"{speed:.1f} images/s, {backend} back end")

        for epoch in range(len(history.records), settings.epochs):
            start = time.perf_counter()
            record = {"epoch": epoch + 1, "loss": _train_epoch(runner, optimizer, settings, epoch, advance)}
            record["images_per_second"] = size / (time.perf_counter() - start)
            if not math.isfinite(record["loss"]):
                raise FloatingPointError(f"the loss is {record['loss']} in epoch {epoch + 1}; lower --lr or --scale")
            if scored_epochs is None or epoch + 1 in scored_epochs:
                record |= task.eval().evaluate(runner, task.data.val or task.data.test).scores
            history.records.append(record)
            if task.data.val and best_epoch(task, history.records) == epoch + 1:
                history.best = snapshot(task)
            if progress_file:
                progress_file.store(task, optimizer, history, write=accelerator.is_main_process)
            if not quiet:
                print("  ".join(f"{name.replace('_', ' ')} {value:.4g}" for name, value in record.items()), flush=True)
    if history.best:
        put_back(task, history.best)
    return history.records
