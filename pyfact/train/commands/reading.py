"""The data that a command is given, and the data that an adapter was trained on."""

import io
import json
import os
from contextlib import redirect_stderr, suppress
from dataclasses import replace
from pathlib import Path

from ...checkpoints.format import DESCRIPTION
from ..data.digests import Digests, TrainedOn
from ..data.examples import Listed, Splits
from ..data.shuffled import divided_by_shuffle
from ..data.sources import read_source
from ..notes import note
from ..run.run_folder import METRICS
from ..tasks import COLUMNS, TASKS
from ..tasks.trained import Trained


def read_for_scoring(source: str, kind: str) -> Splits:
    data = read_source(source, COLUMNS)
    if data.kind not in (kind, *TASKS[kind].also_scores):
        raise ValueError(f"{source} is data for {data.kind}, and this task is {kind}")
    if data.held_out and len(data.held_out) < len(data.all):
        split = "test" if data.test else "val"
        note(f"{source}: only its {split} split is scored, {len(data.held_out):,} of {len(data.all):,} examples")
    return data


def read_for_training(source: str, eval_source: str | None) -> Splits:
    data = read_source(source, COLUMNS)
    if eval_source is None:
        return data
    return replace(data, test=read_for_scoring(eval_source, data.kind).for_scoring().test)


def _found_again(trained: Trained) -> list[Listed] | None:
    """The training examples of a run that recorded none, if its data still gives the counts that the run did."""
    folder = Path(trained.folder).expanduser()
    metrics = json.loads((folder / METRICS).read_bytes())
    saved_at = (folder / DESCRIPTION).stat().st_mtime

    def was_there(example: Listed) -> bool:
        file = example.content
        return not isinstance(file, Path) or (os.path.exists(file) and file.stat().st_mtime <= saved_at)

    with redirect_stderr(io.StringIO()):  # its notes are not about this command's data
        now = read_source(trained.settings.data, COLUMNS)
    for data in (now, now.keeping(was_there)):
        if data.train and not (data.held_out or trained.settings.eval_data):
            data = divided_by_shuffle(data)
        holds_out_the_same = trained.settings.eval_data or len(data.held_out) == metrics["test_examples"]
        if len(data.train) == metrics["train_examples"] and holds_out_the_same:
            return data.train
    return None


def trained_on(trained: Trained | None) -> TrainedOn:
    if trained is None:
        return TrainedOn()
    if "trained_on" in trained.record:
        try:
            return TrainedOn.from_json(trained.record["trained_on"])
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"{trained.folder} has a damaged record of what it was trained on") from error
    with suppress(OSError, KeyError, TypeError, ValueError):
        if trained.record and (examples := _found_again(trained)):
            digests = frozenset(map(Digests(examples).of_example, examples))
            return TrainedOn(digests, is_complete=trained.settings.start is None)
    return TrainedOn(is_complete=False)
