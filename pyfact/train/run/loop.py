"""The training loop, on one process or many. A batch is split among the processes, so their number changes nothing."""

import math
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

import torch
from accelerate import Accelerator, DistributedType
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from torch import Tensor, nn
from torch.distributed.fsdp import fully_shard
from torch.optim import Optimizer

from ... import backends, processor
from ...models.discovery.family import find_blocks
from ...models.explain import explain
from ...quantising import quantize
from ..results.scores import Metrics
from ..settings import UNSHARDED_INT8, Settings
from ..tasks.feed import Batch
from ..tasks.runner import Runner, groups_of
from ..tasks.task import Task
from .graphs import GraphedStep
from .progress_file import History, ProgressFile, put_back, snapshot, trainable
from .rates import optimizer_for, own_rates

MAX_GRADIENT_NORM = 1.0


def has_native_bf16() -> bool:
    """Whether the device that a run takes multiplies bf16 in hardware. Elsewhere fp32 is as fast, or faster."""
    if torch.cuda.is_available():
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return not torch.accelerator.is_available() and processor.is_native(torch.bfloat16)


def runs_in_bf16(settings: Settings) -> bool:
    """With int8, this is about the rest of the step."""
    return settings.precision == "bf16" or (settings.precision != "fp32" and has_native_bf16())


def precision_in_use(settings: Settings) -> str:
    return "int8" if settings.precision == "int8" else "bf16" if runs_in_bf16(settings) else "fp32"


def rate_share(settings: Settings, step: int, steps: int) -> float:
    """Linear warm-up, then cosine decay."""
    warmup = round(settings.warmup * steps)
    return (step + 1) / warmup if step < warmup else (1 + math.cos(math.pi * (step - warmup) / (steps - warmup))) / 2


def backend_in_use(accelerator: Accelerator, settings: Settings) -> str:
    dtype = torch.bfloat16 if runs_in_bf16(settings) else torch.float32
    return backends.choose(
        "uniadapter" if settings.method == "uniadapter" else "tt_linear", None, accelerator.device, dtype
    )


def _prepare(accelerator: Accelerator, task: Task, settings: Settings) -> tuple[nn.Module, Optimizer]:
    rates = own_rates(task, settings)
    if settings.precision == "int8":
        if accelerator.distributed_type == DistributedType.FSDP:
            raise ValueError(UNSHARDED_INT8)
        quantize(task.model)
    if runs_in_bf16(settings):  # autocast would otherwise copy each frozen weight on every step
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
    optimizer = optimizer_for(task, settings, rates)
    return (task, optimizer) if shard else accelerator.prepare(task, optimizer)


class _Pass(NamedTuple):
    """A part of a batch that goes through the model at once."""

    examples: Sequence
    own: int  # the terms of its loss
    whole: int  # those of the batch
    ends: Sequence  # the batch, if this is its last pass


class Training:
    """A task with its optimiser, made ready for this run's processes, and as far on as its progress file."""

    def __init__(
        self, accelerator: Accelerator, task: Task, settings: Settings, progress_file: ProgressFile | None = None
    ) -> None:
        self.accelerator = accelerator
        self.task = task
        self.settings = settings
        self.wrapped, self.optimizer = _prepare(accelerator, task, settings)
        self.runner = Runner(accelerator, task, task.feed, settings.batch_size, runs_in_bf16(settings))
        self.graphed = GraphedStep(self._loss, trainable(task)) if settings.cuda_graph else None
        self.progress_file = progress_file
        self.history = progress_file.restore(task, self.optimizer) if progress_file else History()
        self.steps_per_epoch = math.ceil(len(task.data.train) / settings.batch_size)

    def store(self) -> None:
        if self.progress_file:
            self.progress_file.store(self.task, self.optimizer, self.history, write=self.accelerator.is_main_process)

    def what_runs(self) -> str:
        """`explain`'s one line, for a training step. Every process calls this, since shards move in step."""
        batch = next(self.runner.batches(self.runner.passes(self.task.data.train[:1])[:1]))
        with self.runner.autocast():
            report = explain(self.task.train(), "loss", batch)
        told = [report.summary(), precision_in_use(self.settings)]
        if loss := report.loss:
            told.insert(1, f"{loss.name} are {'fused' if loss.reason is None else f'not fused: {loss.reason}'}")
        return "; ".join(told)

    def _loss(self, batch: Batch) -> Tensor:
        with self.runner.autocast():
            return self.wrapped("loss", batch)

    def _backward(self, batch: Batch, own: int, whole: int) -> Tensor:
        """Finds the gradients of the mean over `whole` terms. Returns the sum of this pass's `own`."""
        if self.graphed is not None:
            return self.graphed(batch) * own
        summed = self._loss(batch) * own
        self.accelerator.backward(summed * self.accelerator.num_processes / whole)
        return summed.detach()

    def _step(self, share_of_peak: float) -> None:
        groups = self.optimizer.param_groups
        for group in groups:
            group["lr"] = group["peak"] * share_of_peak
        if self.settings.steady:
            self.accelerator.clip_grad_norm_([p for group in groups for p in group["params"]], MAX_GRADIENT_NORM)
        self.optimizer.step()
        self.optimizer.zero_grad()

    def _shuffled(self, seed: int) -> list[Sequence]:
        examples = self.task.data.train
        order = torch.randperm(len(examples), generator=torch.Generator().manual_seed(seed)).tolist()
        return groups_of([examples[index] for index in order], self.settings.batch_size)

    def _passes(self, group: Sequence) -> Iterator[_Pass]:
        """This process's. One that has fewer than another runs stand-ins with weight zero, to stay in step."""
        processes = self.accelerator.num_processes
        shares = [self.task.feed.passes(group[index::processes]) for index in range(processes)]
        own = shares[self.accelerator.process_index]
        whole = self.task.terms(group)
        count = max(map(len, shares))
        for index in range(count):
            examples = own[index] if index < len(own) else shares[0][-1][-1:]
            terms = self.task.terms(examples) if index < len(own) else 0
            yield _Pass(examples, own=terms, whole=whole, ends=group if index == count - 1 else ())

    def _train_on(self, groups: Sequence[Sequence], step: int, advance: Callable[[int], None]) -> float:
        """Takes a step on each, from this one of the run. Returns the sum of the loss's terms."""
        passes = [each for group in groups for each in self._passes(group)]
        total = torch.zeros((), device=self.accelerator.device)
        for each, batch in zip(passes, self.runner.batches([each.examples for each in passes]), strict=True):
            total += self._backward(batch, own=each.own, whole=each.whole)
            if each.ends:
                self._step(rate_share(self.settings, step, self.settings.epochs * self.steps_per_epoch))
                advance(self.task.amount(each.ends))
                step += 1
        return self.accelerator.reduce(total, "sum").item()

    def epoch(self, epoch: int, advance: Callable[[int], None]) -> float:
        """Runs what is left of it, and returns its mean loss."""
        history = self.history
        seed = hash((self.settings.seed, epoch))
        groups = self._shuffled(seed)
        self.wrapped.train()
        while stretch := groups[history.steps : history.steps + self.task.steps_between_saves]:
            # What follows a save seeds itself, so that a resumed run draws what an unbroken one would.
            torch.manual_seed(hash((seed + history.steps, self.accelerator.process_index)))
            history.summed_loss += self._train_on(stretch, epoch * len(groups) + history.steps, advance)
            history.steps += len(stretch)
            if not math.isfinite(history.summed_loss):
                raise FloatingPointError(
                    f"the loss is {history.summed_loss} in epoch {epoch + 1}; lower --lr or --scale"
                )
            if history.steps < len(groups):
                self.store()
        loss = history.summed_loss / self.task.terms(self.task.data.train)
        history.steps = 0
        history.summed_loss = 0.0
        return loss


class _Bar:
    """The progress of a run, and the speed of the epoch at hand."""

    def __init__(self, progress: Progress, training: Training, backend: str) -> None:
        task = training.task
        size = task.amount(task.data.train)
        epochs_done = len(training.history.records) + training.history.steps / training.steps_per_epoch
        self._progress = progress
        self._id = progress.add_task(backend, total=training.settings.epochs * size, completed=int(epochs_done * size))
        self._label = f"{task.unit}/s, {backend} back end"
        self.start_epoch()

    def start_epoch(self) -> None:
        self._started = time.perf_counter()
        self._done = 0

    def speed(self) -> float:
        return self._done / (time.perf_counter() - self._started)

    def advance(self, count: int) -> None:
        self._done += count
        self._progress.update(self._id, advance=count, description=f"{self.speed():.1f} {self._label}")


def best_epoch(task: Task, records: Sequence[Metrics]) -> int:
    """The latest that scored best on validation data. Without any it is the last: test data must not choose."""
    scored = [record for record in records if task.data.val and task.criterion.score in record]
    return int(max(reversed(scored), key=task.criterion.merit, default=records[-1])["epoch"])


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
    training = Training(accelerator, task, settings, progress_file)
    history = training.history
    if not quiet:
        accelerator.print(training.what_runs())
    is_shown = not quiet and accelerator.is_main_process
    columns = TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    with Progress(*columns, disable=not is_shown) as progress:
        bar = _Bar(progress, training, backend_in_use(accelerator, settings))
        for epoch in range(len(history.records), settings.epochs):
            bar.start_epoch()
            loss = training.epoch(epoch, bar.advance)
            record = {"epoch": epoch + 1, "loss": loss, f"{task.unit}_per_second": bar.speed()}
            if scored_epochs is None or epoch + 1 in scored_epochs:
                record |= task.eval().evaluate(training.runner, task.data.val or task.data.test).for_history()
            history.records.append(record)
            if task.data.val and best_epoch(task, history.records) == epoch + 1:
                history.best = snapshot(task)
            training.store()
            if is_shown:
                print("  ".join(f"{name.replace('_', ' ')} {value:.4g}" for name, value in record.items()), flush=True)
    if history.best:
        put_back(task, history.best)
    return history.records
