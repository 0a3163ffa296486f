"""The scores of a saved adapter on any data."""

import json
from contextlib import suppress
from pathlib import Path

from ..data.digests import Digests
from ..data.holdout import Holdout
from ..results.plots import plot_confusion
from ..results.scores import Evaluation
from ..run.run_folder import write_json
from ..tasks import served, task_type
from ..tasks.trained import Trained
from .reading import read_for_scoring, trained_on


def evaluate(
    trained: Trained, source: str, skip_bad: bool, include_trained: bool = False
) -> tuple[Evaluation, dict[str, object]]:
    """The evaluation, and the JSON that reports it."""
    given = read_for_scoring(source, task_type(trained).kind)
    data = given.for_scoring()
    task = served(trained)
    task.check_scorable(data.test)
    holdout = Holdout(Digests(data.test), before=trained_on(trained))
    data, overlap = (data, holdout.whole(data)) if include_trained else holdout.apart(data)
    data, skipped = task.feed.readable(data, int(trained.settings.cache_gb * 1e9), skip_bad)
    evaluation = task.scored(data.test, trained.settings.batch_size)
    evaluation.warnings += overlap.warnings()
    return evaluation, {
        **evaluation.as_json(),
        "task": trained.kind,
        "adapter": trained.folder,
        "data": source,
        "scored_on": "test" if given.test else "val" if given.val else "all",
        "test_examples": len(data.test),
        **overlap.as_json(),
        "skipped": skipped,
        "wrong": evaluation.wrong,
    }


def summary_line(evaluation: Evaluation, report: dict[str, object], out: Path) -> str:
    count = f"{report['test_examples']:,}"
    wrong = evaluation.wrong
    counts = f"{count} rows, written to" if wrong is None else f"{len(wrong):,} of {count} wrong, listed in"
    return f"{evaluation.summary()}; {counts} {out}{evaluation.caveats()}"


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
