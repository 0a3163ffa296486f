"""One fine-tuning run, from its settings to its output folder."""

import hashlib
import json
import os
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from ..checkpoints.adapter import save_adapter
from ..checkpoints.files import replacing
from ..checkpoints.format import DESCRIPTION
from ..models.lifecycle import apply, is_sharded
from . import classification, language, rows
from .graphs import check_capturable
from .images import open_image
from .labelled import Example, Labelled, load_labelled
from .loop import Metrics, backend_in_use, fit, make_accelerator, precision_in_use
from .progress_file import ProgressFile
from .settings import Settings

METRICS, CURVES, PROGRESS, EXAMPLE = "metrics.json", "curves.png", "progress.pt", "example.png"
_NOT_SCORES = ("epoch", "loss", "images_per_second")


def write_json(file: Path, content: object) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    with replacing(file) as draft:
        draft.write_text(json.dumps(content, indent=2) + "\n")


def plot_curves(history: Sequence[Metrics], file: Path) -> None:
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    left, right = figure.subplots(1, 2)
    left.plot([record["epoch"] for record in history], [record["loss"] for record in history], marker=".")
    left.set(xlabel="epoch", ylabel="training loss")
    for name in [name for name in history[-1] if name.startswith("R@")] or ["accuracy"]:
        scored = [record for record in history if name in record]
        right.plot([record["epoch"] for record in scored], [record[name] for record in scored], marker=".", label=name)
    right.set(xlabel="epoch", ylabel="held-out score")
    right.legend()
    for axes in (left, right):
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.grid(alpha=0.3)
    with replacing(file) as draft:
        figure.savefig(draft, format="png", dpi=120)


def _claim(out: Path, settings: Settings, examples: Sequence[Example | rows.Row], overwrite: bool) -> ProgressFile:
    """Refuses a folder that holds another run, before any time is spent."""
    listing = [[str(part) for part in example[:3] if isinstance(part, str | Path)] for example in examples]
    chosen = {name: value for name, value in asdict(settings).items() if name != "cuda_graph"}  # it changes no result
    progress = ProgressFile(out / PROGRESS, hashlib.sha256(json.dumps([chosen, listing]).encode()).hexdigest())
    earlier = [name for name in (DESCRIPTION, METRICS, CURVES, PROGRESS) if (out / name).exists()]
    if earlier and not overwrite and not progress.resumable():
        raise FileExistsError(f"{out} holds an earlier run ({earlier[0]}); choose another --out, or pass --overwrite")
    nearest = next(folder for folder in (out, *out.parents) if folder.exists())
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise PermissionError(f"cannot write to {out}: {nearest} is not a writable folder")
    return progress


def recorded(settings: Settings) -> dict[str, object]:
    """The settings as they are stored: a local model by its full path, so that `predict` finds it from anywhere."""
    folder = Path(str(settings.model))
    return asdict(settings) | ({"model": str(folder.resolve())} if folder.is_dir() else {})


def finetune(
    settings: Settings,
    out: Path,
    *,
    overwrite: bool = False,
    data: Labelled | None = None,
    evaluate_each_epoch: bool = True,
) -> Metrics:
    """Trains, writes the adapter, the metrics and the curves, and returns the scores. A killed run resumes."""
    is_table = data is None and Path(settings.data).suffix.lower() in rows.SUFFIXES
    settings = settings.with_defaults(**(language if is_table else classification).DEFAULTS)
    settings.adapter_config()
    accelerator = make_accelerator(settings.precision)
    backend_in_use(accelerator, settings)
    if settings.cuda_graph:
        check_capturable(accelerator)
    task: language.LanguageTask | classification.Classification
    if is_table:
        train, test = rows.load_rows(settings.data, settings.eval_data)
        progress = _claim(out, settings, train + test, overwrite)
        task = (language.Retrieval if train[0].answer is None else language.Questions)(settings, train, test)
        heads = task.heads
    else:
        data = data or load_labelled(settings.data, settings.eval_data)
        progress = _claim(out, settings, data.train + data.test, overwrite)
        task, heads = classification.classification_task(settings, data), None
    apply(task.model, settings.adapter_config(heads))
    trainable = sum(parameter.numel() for parameter in task.parameters() if parameter.requires_grad)
    accelerator.print(
        f"{settings.model}, {settings.method}: {trainable:,} trainable parameters; {len(task.train_set):,} examples "
        f"to train on and {len(task.test_set):,} held out, at {task.preprocess.size} px; "
        f"{'resuming in' if progress.resumable() else 'writing to'} {out}"
    )
    accelerator.wait_for_everyone()
    history = fit(accelerator, task, settings, progress_file=progress, evaluate_each_epoch=evaluate_each_epoch)

    record = {"task": task.kind, "settings": recorded(settings), "preprocess": asdict(task.preprocess)}
    scores = {name: value for name, value in history[-1].items() if name not in _NOT_SCORES}
    facts = {
        "trainable_parameters": trainable,
        "backend": backend_in_use(accelerator, settings),
        "precision": precision_in_use(accelerator),
        "processes": accelerator.num_processes,
        "train_examples": len(task.train_set),
        "test_examples": len(task.test_set),
    }
    if accelerator.is_main_process or is_sharded(task):
        save_adapter(task.model, out, metadata=record)
    if accelerator.is_main_process:
        if data is not None and settings.data == "digits":  # so that `predict` has a file to try
            open_image(data.test[-1][0]).save(out / EXAMPLE)
        plot_curves(history, out / CURVES)
        write_json(out / METRICS, {**scores, **facts, **record, "history": history})
        (out / PROGRESS).unlink(missing_ok=True)
    accelerator.wait_for_everyone()
    return scores
