"""One fine-tuning run, from its settings to its output folder."""

import os
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple, cast

from accelerate import Accelerator

from ...adapting import apply
from ...checkpoints.saving import save_adapter
from ...models.state.tensors import is_sharded
from ..data.digests import Digests
from ..data.examples import Splits
from ..data.holdout import Holdout, Overlap
from ..media.images import open_image
from ..notes import flag, note
from ..pretrained.backbones import unshadowed
from ..results.plots import plot_confusion, plot_curves
from ..results.scores import Evaluation, Metrics
from ..run.graphs import check_capturable
from ..run.loop import backend_in_use, best_epoch, fit, precision_in_use
from ..run.progress_file import ProgressFile, trainable
from ..run.run_folder import CONFUSION, CURVES, METRICS, PROGRESS, RunFolder, locked, write_json
from ..settings import Settings, make_settings, settings_of
from ..tasks import TASKS, served, task_type
from ..tasks.feed import Feed
from ..tasks.runner import make_accelerator
from ..tasks.task import Task
from ..tasks.trained import Trained
from .reading import read_for_training, trained_on

EXAMPLE = "example.png"


class Run(NamedTuple):
    evaluation: Evaluation
    summary: str


class _Ready(NamedTuple):
    """An adapted task on the data that it will train and be scored on."""

    task: Task
    overlap: Overlap
    skipped: list[str]


class _Outcome(NamedTuple):
    """What is left of training once the adapter is saved."""

    data: Splits
    feed: Feed
    before: Metrics
    history: list[Metrics]
    warnings: list[str]
    facts: dict[str, object]


def recorded(settings: Settings) -> Settings:
    """The settings as they are stored: a local model by its full path, so that `predict` finds it from anywhere."""
    folder = Path(str(settings.model))
    return replace(settings, model=str(folder.resolve())) if folder.is_dir() else settings


def continuing(start: Trained, given: Mapping[str, object]) -> Settings:
    """The settings of a run that starts from this adapter, with those `given` that are not None."""
    fixed = settings_of(start.config) | {"image_size": start.record.get("preprocess", {}).get("size")}
    for name, value in fixed.items():
        if given.get(name) not in (None, value, getattr(start.settings, name) if start.record else None):
            raise ValueError(f"--from keeps the adapter's config and preprocessing, so leave out {flag(name)}")
    usual = {name: getattr(start.settings, name) for name in ("model", *task_type(start).inherited)}
    values = usual | {name: value for name, value in {**given, **fixed}.items() if value is not None}
    return make_settings(cast(str | None, values.pop("preset", None)), **values)


def _completed(settings: Settings, task: type[Task], start: Trained | None) -> Settings:
    """With the task's defaults, and checked."""
    if settings.model is None:
        settings = replace(settings, model=unshadowed(str(task.defaults["model"])))
    settings = task.completed(settings)
    settings.adapter_config()
    for name in (name for other in TASKS.values() for name in other.switches):
        if getattr(settings, name) and name not in task.switches:
            raise ValueError(f"{flag(name)} does not apply to data for {task.kind}")
    if start is not None and start.kind not in (task.kind, *task.also_continues):
        raise ValueError(f"{start.folder} was trained for {start.kind}, and this is data for {task.kind}")
    asked = os.environ.get("ACCELERATE_MIXED_PRECISION", "no").lower()
    taken = precision_in_use(settings)
    if asked not in ("no", "", taken):
        note(f"ACCELERATE_MIXED_PRECISION={asked} is ignored: --precision decides, and this run takes {taken}")
    return settings


def _adapted(settings: Settings, data: Splits, start: Trained | None) -> Task:
    task = TASKS[data.kind](settings, data, start)
    if start is None:
        apply(task.model, task.adapter_config())
    return task


def _ready(settings: Settings, data: Splits, start: Trained | None, holdout: Holdout, room: int) -> _Ready:
    """The model is tried before the files are read, as that is quicker."""
    task = _adapted(settings, holdout.divided(data), start)
    feed = task.feed
    data, skipped = feed.readable(data, room, settings.skip_bad)
    if skipped:  # the classes and the held-out fifth are those of the files that are left
        del task
        task = _adapted(settings, holdout.divided(data), start)
        task.feed.reuse(feed)
    task.data, overlap = holdout.apart(task.data)
    return _Ready(task, overlap, skipped)


def _trainable_count(task: Task) -> int:
    return sum(parameter.numel() for parameter in trainable(task))


def _announcement(task: Task, progress: ProgressFile) -> str:
    data = task.data
    validation = f", {len(data.val):,} to choose the best epoch" if data.val and data.test else ""
    return (
        f"{task.settings.model}, {task.settings.method}: {_trainable_count(task):,} trainable parameters; "
        f"{len(data.train):,} examples to train on{validation} and {len(data.held_out):,} held out, "
        f"{task.describe_input()}; {'resuming in' if progress.resumes else 'writing to'} {progress.path.parent}"
    )


def _scores_before(accelerator: Accelerator, task: Task) -> Metrics:
    """In fp32, like the final score."""
    if not task.is_scored_before:
        return {}
    evaluation = task.to(accelerator.device).eval().scored(task.data.held_out, task.settings.batch_size)
    accelerator.print(f"before training: held-out {evaluation.summary()}")
    return evaluation.scores


def _train(
    accelerator: Accelerator, settings: Settings, data: Splits, start: Trained | None, folder: RunFolder, scored: bool
) -> _Outcome:
    holdout = Holdout(Digests(data.all), before=trained_on(start))
    room = int(settings.cache_gb * 1e9 / accelerator.num_processes)
    task, overlap, skipped = _ready(settings, data, start, holdout, room)
    warnings = overlap.warnings() + task.start_training()
    progress = folder.claim(settings, task.data)
    accelerator.print(_announcement(task, progress))
    for warning in warnings:
        note(warning)
    accelerator.wait_for_everyone()
    before = _scores_before(accelerator, task)
    try:
        history = fit(accelerator, task, settings, progress_file=progress, scored_epochs=None if scored else ())
    except FloatingPointError:  # there is nothing to resume, and it would bar the next attempt
        progress.path.unlink(missing_ok=True)
        raise
    record = {"task": task.kind, "settings": asdict(recorded(settings)), **task.record()}
    if accelerator.is_main_process or is_sharded(task):
        metadata = record | {"trained_on": holdout.trained_on(task.data).as_json()}
        save_adapter(task.model, folder.path, labels=task.labels(), metadata=metadata)
    accelerator.wait_for_everyone()
    facts = {
        "best_epoch": best_epoch(task, history),
        "scored_on": "test" if task.data.test else "val",
        "trainable_parameters": _trainable_count(task),
        "backend": backend_in_use(accelerator, settings),
        "precision": precision_in_use(settings),
        "processes": accelerator.num_processes,
        "train_examples": len(task.data.train),
        "val_examples": len(task.data.val),
        "test_examples": len(task.data.held_out),
        **overlap.as_json(),
        "skipped": skipped,
    }
    return _Outcome(
        data=task.data, feed=task.feed, before=before, history=history, warnings=warnings, facts=facts | record
    )


def _final_score(out: Path, settings: Settings, outcome: _Outcome) -> Evaluation:
    """That of the files as `predict` and `evaluate` load them, whatever precision they trained in."""
    task = served(Trained(str(out), settings.model))
    task.feed.reuse(outcome.feed)
    evaluation = task.scored(outcome.data.held_out, settings.batch_size)
    evaluation.warnings += outcome.warnings
    if outcome.before:
        evaluation.before = outcome.before
        earlier = replace(evaluation, scores=outcome.before)
        if task.criterion.merit(evaluation.for_history()) <= task.criterion.merit(earlier.for_history()):
            evaluation.warnings.append("the score is no better than before training")
    return evaluation


def _write_results(out: Path, outcome: _Outcome, evaluation: Evaluation) -> None:
    if outcome.data.source == "digits":  # so that `predict` has a file to try
        open_image(outcome.data.test[-1].media).save(out / EXAMPLE)
    scores = evaluation.for_history()
    history = [*outcome.history[:-1], scores | outcome.history[-1]]  # for a run that scored no epoch
    plot_curves(history, scores, out / CURVES)
    if evaluation.confusion is None:
        (out / CONFUSION).unlink(missing_ok=True)
    else:
        plot_confusion(evaluation.confusion, out / CONFUSION)
    write_json(out / METRICS, {**evaluation.as_json(), **outcome.facts, "history": history})
    (out / PROGRESS).unlink(missing_ok=True)


def finetune(
    settings: Settings,
    out: Path,
    *,
    overwrite: bool = False,
    start: Trained | None = None,
    data: Splits | None = None,
    evaluate_each_epoch: bool = True,
) -> Run:
    """Trains, and writes the adapter, its scores and their pictures. A killed run resumes."""
    data = data or read_for_training(settings.data, settings.eval_data)
    settings = _completed(settings, TASKS[data.kind], start)
    accelerator = make_accelerator()
    backend_in_use(accelerator, settings)
    if settings.cuda_graph:
        check_capturable(accelerator)
    with locked(out):
        outcome = _train(accelerator, settings, data, start, RunFolder(out, overwrite), evaluate_each_epoch)
        accelerator.free_memory()
        evaluation = _final_score(out, settings, outcome)
        if accelerator.is_main_process:
            _write_results(out, outcome, evaluation)
        accelerator.wait_for_everyone()
    chosen = f" after epoch {outcome.facts['best_epoch']}" if outcome.data.val else ""
    if not outcome.data.test:
        chosen += ", which the same data chose"
    return Run(evaluation, f"held-out {evaluation.summary()}{chosen}; the adapter is in {out}{evaluation.caveats()}")


def finetune_as_given(given: Mapping[str, Any], out: Path, overwrite: bool) -> Run:
    """From the command's options. One that is None is left to the preset, the adapter to start from, or the task."""
    settings = make_settings(**given)
    start = None if settings.start is None else Trained(settings.start, given["model"])
    if start is not None:
        settings = continuing(start, given)
    data = read_for_training(settings.data, settings.eval_data)
    schedule = {name: value for name, value in TASKS[data.kind].schedule.items() if given[name] is None}
    return finetune(settings.with_values(schedule), out, overwrite=overwrite, start=start, data=data)
