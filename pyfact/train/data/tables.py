"""Tables of examples. Their columns decide the task."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..notes import note, some
from .examples import Listed, Splits
from .one_hot import NotOneHot, with_labels
from .parsing import Header, Rows, csv_rows, find_header, json_rows, text_rows
from .records import ANY_MEDIA, Record
from .text_files import TextFile

CSV_SUFFIXES = (".csv", ".tsv", ".txt")
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
LABEL_COLUMNS = ("label", "labels")
ONE_HOT_NAME = "_classes.csv"  # always one-hot, even with a class that is called label or caption


@dataclass(frozen=True)
class Columns:
    """One way for a table to state a kind of task."""

    kind: str
    deciding: str
    beside: tuple[str, ...]  # one of these is needed too, unless there are none
    example: Callable[[Record], Listed]
    without: tuple[str, ...] = ()  # any of these rules it out
    used: Callable[[Record], Collection[str]] | None = None  # of a row's columns; a note then names the others

    def are_among(self, names: Collection[str]) -> bool:
        has_company = not self.beside or any(name in names for name in self.beside)
        return self.deciding in names and has_company and not any(name in names for name in self.without)


class NoTask(ValueError):
    """A table whose columns state none."""


def is_table(path: Path) -> bool:
    return path.suffix.lower() in CSV_SUFFIXES + JSON_SUFFIXES and not path.is_dir()


def _wanted(choices: Sequence[Columns]) -> str:
    def either(names: Sequence[str]) -> str:
        return "/".join(names)

    ways = []
    for beside in dict.fromkeys(columns.beside for columns in choices):
        deciding = either([columns.deciding for columns in choices if columns.beside == beside])
        ways.append(f"{deciding} beside {either(beside)}" if beside else deciding)
    ways.append("a file's column and one of 0 and 1 for each class")
    return f"{'; or '.join(ways)}. A table of text must have no file's column"


def _header(file: TextFile, choices: Sequence[Columns], alone: Collection[str]) -> Header | None:
    """A title or a sentence may happen to hold one column's name, so those that do `alone` are looked for last."""
    paired = [columns for columns in choices if columns.beside]
    header = find_header(file, lambda names: any(columns.are_among(names) for columns in paired))
    header = header or find_header(file, lambda names: len(names) > 1 and not names.isdisjoint(ANY_MEDIA))
    if header is None and (header := find_header(file, lambda names: not names.isdisjoint(alone))):
        if _is_prose(file) and (header.lines_above or header.delimiter in ",;|"):
            return None
        if any(map(str.strip, file.lines[: header.lines_above])):
            note(f"{file.place(header.lines_above + 1)} is taken for the header, and what is above it for a title")
    return header


def _is_prose(file: TextFile) -> bool:
    """Rather than a table that a spreadsheet saved as text."""
    return file.path.suffix.lower() == ".txt" and not all("\t" in line.strip() for line in file.lines if line.strip())


def _rows(file: TextFile, choices: Sequence[Columns], alone: Collection[str], wanted: str) -> Rows:
    if not any(map(str.strip, file.lines)):
        raise NoTask(f"{file.path} has no rows")
    if file.path.suffix.lower() in JSON_SUFFIXES:
        return json_rows(file)
    if header := _header(file, choices, alone):
        return csv_rows(file, header, ANY_MEDIA, LABEL_COLUMNS)
    if not _is_prose(file):
        raise NoTask(f"{file.path} has no header that names {wanted}")
    note(f"{file.path} has no header, so each of its lines is a row of text")
    return text_rows(file)


def _records(file: TextFile, rows: Rows, split: str) -> list[Record]:
    records = [Record(file, line, cells, usual_split=split) for line, cells in rows]
    if not records:
        raise NoTask(f"{file.path} has no rows")
    return records


def rows_to_predict(path: Path, columns: Sequence[str]) -> list[Record]:
    """Those of a table that has one of these columns."""
    if not (is_table(path) and path.exists()):
        raise ValueError(f"{path} is no {'/'.join(CSV_SUFFIXES + JSON_SUFFIXES)} file; give a text itself as --text")
    file = TextFile(path)
    records = _records(file, _rows(file, [], columns, "/".join(columns)), "test")
    if not any(name in record.cells for record in records for name in columns):
        raise ValueError(f"{path} has no column {'/'.join(columns)}")
    return records


def _examples_in(path: Path, split: str, choices: Sequence[Columns]) -> list[Record]:
    file = TextFile(path)
    alone = [columns.deciding for columns in choices if not columns.beside]
    return _records(file, _rows(file, choices, alone, _wanted(choices)), split)


def _stated(records: Sequence[Record], choices: Sequence[Columns]) -> list[Columns]:
    named = {name for columns in choices for name in (columns.deciding, *columns.beside, *columns.without)}
    filled = {name for name in named if any(record.fills(name) for record in records)}
    return [columns for columns in choices if columns.are_among(filled)]


def _unused(records: Sequence[Record], columns: Columns, others: Sequence[Columns]) -> list[str]:
    if columns.used is None:
        return [other.deciding for other in others if other.deciding not in (columns.deciding, *columns.beside)]
    unused: dict[str, None] = {}
    for record in records:
        used = ("", "split", *columns.used(record))
        unused |= dict.fromkeys(name for name in record.cells if name not in used and record.fills(name))
    return list(unused)


def read_tables(source: str, tables: Mapping[Path, str], choices: Sequence[Columns]) -> Splits:
    """`tables` has the split of each one's rows, where they state none. The first of `choices` that fits decides."""
    records = [record for path, split in tables.items() for record in _examples_in(path, split, choices)]
    has_files = any(name in record.cells for record in records for name in ANY_MEDIA)
    if all(path.name == ONE_HOT_NAME for path in tables) or (has_files and not _stated(records, choices)):
        try:
            records = with_labels(records)
        except NotOneHot as error:
            raise NoTask(f"{error}, and no header and rows give a task. A table needs {_wanted(choices)}") from None
    if not (stated := _stated(records, choices)):
        filled = dict.fromkeys(name for record in records for name in record.cells if record.fills(name))
        raise NoTask(f"{source} fills {some(list(filled), 10) or 'no column'}, and a table needs {_wanted(choices)}")
    columns, *others = stated
    if unused := _unused(records, columns, others):
        decided = f"the {columns.deciding} column decides the task"
        note(f"{source}: {decided}, so these are not used: {some(unused)}. The task is {columns.kind}.")
    data: Splits = Splits(columns.kind, source)
    with_splits = {record.file for record in records if record.fills("split")}
    for record in records:
        split = record.split() if record.file in with_splits else record.usual_split
        getattr(data, split).append(columns.example(record))
    return data
