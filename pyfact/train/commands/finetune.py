"""One fine-tuning run, from its settings to its output folder."""

import os
from dataclasses import asdict, replace
from pathlib import Path
from typing import NamedTuple

from accelerate import Accelerator

from ...checkpoints.adapter import save_adapter
from ...models.lifecycle import apply, is_sharded
from ..data.examples import TEXT_KINDS, Splits, media_key
from ..data.sources import read_for_training
from ..media.decoded import Decoded, readable
from ..media.images import open_image
from ..notes import note
from ..pretrained.backbones import unshadowed
from ..results.plots import plot_confusion, plot_curves
from ..results.scores import Evaluation, Metrics
from ..run.graphs import check_capturable
from ..run.loop import backend_in_use, best_epoch, fit, precision_in_use
from ..run.progress_file import ProgressFile, trainable
from ..run.run_folder import CONFUSION, CURVES, METRICS, PROGRESS, RunFolder, locked, write_json
from ..settings import Settings
from ..tasks import blip, classification
from ..tasks.classes import note_slips
from ..tasks.classification import Classification
from ..tasks.task import Task, make_accelerator
from ..tasks.trained import TEXT_TASKS, Record, Trained

EXAMPLE = "example.png"


class Run(NamedTuple):
    evaluation: Evaluation
    summary: str


class _Outcome(NamedTuple):
    """What is left of training once the adapter is saved."""

    data: Splits
    decoded: Decoded
    history: list[Metrics]
    facts: dict[str, object]


def recorded(settings: Settings) -> Settings:
    """The settings as they are stored: a local model by its full path, so that `predict` finds it from anywhere."""
    folder = Path(str(settings.model))
    return replace(settings, model=str(folder.resolve())) if folder.is_dir() else settings


def _completed(settings: Settings, kind: str, start: Trained | None) -> Settings:
    """With the task's defaults, and checked."""
    defaults = blip.DEFAULTS if kind in TEXT_KINDS else classification.DEFAULTS
    if settings.model is None:
        settings = replace(settings, model=unshadowed(str(defaults["model"])))
    settings = settings.with_defaults(**defaults)
    settings.adapter_config()
    if kind in TEXT_KINDS and (settings.augment or settings.balance):
        raise ValueError(f"--augment and --balance are for classes, and this is data for {kind}")
    if start is not None and start.kind != kind and {start.kind, kind}.intersection(TEXT_KINDS):
        raise ValueError(f"{start.folder} was trained for {start.kind}, and this is data for {kind}")
    asked, taken = os.environ.get("ACCELERATE_MIXED_PRECISION", "no").lower(), precision_in_use(settings)
    if asked not in ("no", "", taken):
        note(f"ACCELERATE_MIXED_PRECISION={asked} is ignored: --precision decides, and this run takes {taken}")
    return settings


def _adapted_task(settings: Settings, data: Splits, start: Trained | None) -> Task:
    if start is not None:
        return start.task(settings, data)
    task = (
        TEXT_TASKS[data.kind](settings, data)
        if data.kind in TEXT_KINDS
        else classification.classification_task(settings, data)
    )
    apply(task.model, settings.adapter_config(task.heads))
    return task


def _checked_task(settings: Settings, data: Splits, start: Trained | None, room: int) -> tuple[Task, list[str]]:
    """The task on its readable files, and the faults of the others. The model is tried first, as that is quicker."""
    task = _adapted_task(settings, data.divided(), start)
    decoded = task.decoded
    data, skipped = readable(data, decoded, room, settings.skip_bad)
    if skipped:  # the classes and the held-out fifth are those of the files that are left
        del task
        task = _adapted_task(settings, data.divided(), start)
        task.decoded = decoded
    trained_on = {media_key(example.media) for example in task.data.train}
    if isinstance(task, Classification):
        note_slips(task.data, task.classes)
        if leaked := sum(media_key(example.media) in trained_on for example in task.data.val + task.data.test):
            note(f"{leaked:,} of the held-out images are also trained on, which flatters the score")
        if settings.augment:
            task.augment()
        if settings.balance:
            task.balance()
    return task, skipped


def _announcement(task: Task, settings: Settings, progress: ProgressFile) -> str:
    data, count = task.data, sum(parameter.numel() for parameter in trainable(task))
    validation = f", {len(data.val):,} to choose the best epoch" if data.val and data.test else ""
    return (
        f"{settings.model}, {settings.method}: {count:,} trainable parameters; {len(data.train):,} examples to train "
        f"on{validation} and {len(data.held_out):,} held out, at {task.preprocess.size} px; "
        f"{'resuming in' if progress.resumes else 'writing to'} {progress.path.parent}"
    )


def _train(
    accelerator: Accelerator, settings: Settings, data: Splits, start: Trained | None, folder: RunFolder, scored: bool
) -> _Outcome:
    room = int(settings.cache_gb * 1e9 / accelerator.num_processes)
    task, skipped = _checked_task(settings, data, start, room)
    progress, settings, task.data = folder.claim(settings, task.data)
    accelerator.print(_announcement(task, settings, progress))
    accelerator.wait_for_everyone()
    try:
        history = fit(accelerator, task, settings, progress_file=progress, scored_epochs=None if scored else ())
    except FloatingPointError:  # there is nothing to resume, and it would bar the next attempt
        progress.path.unlink(missing_ok=True)
        raise
    record = Record(task=data.kind, settings=asdict(recorded(settings)), preprocess=task.preprocess.record())
    if accelerator.is_main_process or is_sharded(task):
        labels = task.classes if isinstance(task, Classification) else None
        save_adapter(task.model, folder.path, labels=labels, metadata=record)
    accelerator.wait_for_everyone()
    facts = {
        "best_epoch": best_epoch(task, history),
        "scored_on": "test" if task.data.test else "val",
        "trainable_parameters": sum(parameter.numel() for parameter in trainable(task)),
        "backend": backend_in_use(accelerator, settings),
        "precision": precision_in_use(settings),
        "processes": accelerator.num_processes,
        "train_examples": len(task.data.train),
        "val_examples": len(task.data.val),
        "test_examples": len(task.data.held_out),
        "skipped": skipped,
    }
    return _Outcome(task.data, task.decoded, history, facts | record)


def _write_results(out: Path, outcome: _Outcome, evaluation: Evaluation) -> None:
    if outcome.data.source == "digits":  # so that `predict` has a file to try
        open_image(outcome.data.test[-1].media).save(out / EXAMPLE)
    history = [*outcome.history[:-1], evaluation.scores | outcome.history[-1]]  # for a run that scored no epoch
    plot_curves(history, out / CURVES)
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
    settings, accelerator = _completed(settings, data.kind, start), make_accelerator()
    backend_in_use(accelerator, settings)
    if settings.cuda_graph:
        check_capturable(accelerator)
    with locked(out):
        outcome = _train(accelerator, settings, data, start, RunFolder(out, overwrite), evaluate_each_epoch)
        accelerator.free_memory()
        # The score is that of the files as `predict` and `evaluate` load them, whatever precision they trained in.
        task = Trained(str(out), settings.model).served()
        task.decoded = outcome.decoded
        evaluation = task.scored(outcome.data.held_out, settings.batch_size)
        if accelerator.is_main_process:
            _write_results(out, outcome, evaluation)
        accelerator.wait_for_everyone()
    chosen = f" after epoch {outcome.facts['best_epoch']}" if outcome.data.val else ""
    if not outcome.data.test:
        chosen += ", which the same data chose"
    return Run(evaluation, f"held-out {evaluation.summary()}{chosen}; the adapter is in {out}{evaluation.caveats()}")
