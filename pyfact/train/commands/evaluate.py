"""The scores of a saved adapter on any data."""

import json
from contextlib import suppress
from pathlib import Path

from ..data.sources import read_for_scoring
from ..media.decoded import readable
from ..notes import note
from ..results.plots import plot_confusion
from ..results.scores import Evaluation
from ..run.run_folder import write_json
from ..tasks.classes import check_known
from ..tasks.classification import Classification
from ..tasks.trained import Trained


def evaluate(trained: Trained, source: str, skip_bad: bool) -> tuple[Evaluation, dict[str, object]]:
    """The evaluation, and the JSON that reports it."""
    data, task, settings = read_for_scoring(source, trained.kind), trained.served(), trained.settings
    if not data.held_out and Path(source).resolve() == Path(settings.data).resolve():
        note(f"{source} has no held-out split, and the adapter was trained on it, which flatters the score")
    scored_on = "test" if data.test else "val" if data.val else "all"
    data = data.for_scoring()
    if isinstance(task, Classification):
        check_known(data.test, task.classes, f"{trained.folder} does not know")
    else:
        task.check_lengths(data.test)
    data, skipped = readable(data, task.decoded, int(settings.cache_gb * 1e9), skip_bad)
    evaluation = task.scored(data.test, settings.batch_size)
    facts = {"task": trained.kind, "adapter": trained.folder, "data": source, "scored_on": scored_on}
    counts = {"test_examples": len(data.test), "skipped": skipped}
    return evaluation, {**evaluation.as_json(), **facts, **counts, "wrong": evaluation.wrong}


def check_replaceable(file: Path) -> None:
    """An earlier evaluation is, but not the table or the run's own files, which a slip could name."""
    if not file.exists() or (file.is_file() and not file.stat().st_size):
        return
    with suppress(ValueError, TypeError):
        if "wrong" in json.loads(file.read_bytes()):
            return
    raise FileExistsError(f"{file} exists and is no earlier evaluation; choose another --out, or pass --overwrite")


def write_report(file: Path, evaluation: Evaluation, report: dict[str, object]) -> None:
    write_json(file, report)
    if evaluation.confusion is not None:
        plot_confusion(evaluation.confusion, file.with_suffix(".confusion.png"))
