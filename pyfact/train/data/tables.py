"""Tables of examples. Their columns decide the task."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..notes import note, some
from .examples import Listed, Splits
from .one_hot import NotOneHot, with_labels
from .parsing import csv_rows, find_header, json_rows
from .records import ANY_MEDIA, Record
from .text_files import TextFile

CSV_SUFFIXES = (".csv", ".tsv", ".txt")
JSON_SUFFIXES = (".jsonl", ".ndjson")
ONE_HOT_NAME = "_classes.csv"  # always one-hot, even with a class that is called label or caption


@dataclass(frozen=True)
class Columns:
    """One way for a table to state a kind of task."""

    kind: str
    deciding: str
    beside: tuple[str, ...]  # one of these is needed too, unless there are none
    example: Callable[[Record], Listed]

    def are_among(self, names: Collection[str]) -> bool:
        return self.deciding in names and (not self.beside or any(name in names for name in self.beside))


class NoTask(ValueError):
    """A table whose columns state none."""


def is_table(path: Path) -> bool:
    return path.suffix.lower() in CSV_SUFFIXES + JSON_SUFFIXES and not path.is_dir()


def _wanted(choices: Sequence[Columns]) -> str:
    ways = []
    for beside in dict.fromkeys(columns.beside for columns in choices):
        deciding = ", ".join(columns.deciding for columns in choices if columns.beside == beside)
        ways.append(f"one of {deciding}" + (f" beside one of {', '.join(beside)}" if beside else ""))
    return "; or ".join([*ways, "a file's column and one of 0 and 1 for each class"])


def _records(path: Path, split: str, choices: Sequence[Columns]) -> list[Record]:
    file = TextFile(path)
    if path.suffix.lower() in JSON_SUFFIXES:
        rows = json_rows(file)
    else:
        header = find_header(file, lambda names: any(columns.are_among(names) for columns in choices))
        header = header or find_header(file, lambda names: len(names) > 1 and not names.isdisjoint(ANY_MEDIA))
        if header is None:
            raise NoTask(f"{path} has no header that names {_wanted(choices)}")
        rows = csv_rows(file, header, ANY_MEDIA)
    records = [Record(file, line, cells, usual_split=split) for line, cells in rows]
    if not records:
        raise NoTask(f"{path} has no rows")
    return records


def _stated(records: Sequence[Record], choices: Sequence[Columns]) -> list[Columns]:
    named = {name for columns in choices for name in (columns.deciding, *columns.beside)}
    filled = {name for name in named if any(record.fills(name) for record in records)}
    return [columns for columns in choices if columns.are_among(filled)]


def read_tables(source: str, tables: Mapping[Path, str], choices: Sequence[Columns]) -> Splits:
    """`tables` has the split of each one's rows, where they state none. The first of `choices` that fits decides."""
    records = [record for path, split in tables.items() for record in _records(path, split, choices)]
    if all(path.name == ONE_HOT_NAME for path in tables) or not _stated(records, choices):
        try:
            records = with_labels(records)
        except NotOneHot as error:
            raise NoTask(f"{error}, and no header and rows give a task. A table needs {_wanted(choices)}") from None
    if not (stated := _stated(records, choices)):
        raise NoTask(f"{source} has no rows that fill {_wanted(choices)}")
    columns, *others = stated
    if unused := [other.deciding for other in others if other.deciding not in (columns.deciding, *columns.beside)]:
        note(f"{source}: the {columns.deciding} column decides the task, so these are not used: {some(unused)}")
    data: Splits = Splits(columns.kind, source)
    with_splits = {record.file for record in records if record.fills("split")}
    for record in records:
        split = record.split() if record.file in with_splits else record.usual_split
        getattr(data, split).append(columns.example(record))
    return data
