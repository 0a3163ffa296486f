"""Tables whose rows pair an image or a clip with labels, with a question and its answer, or with a caption."""

import math
import os
import re
from dataclasses import dataclass
from pathlib import Path

from ..notes import excerpt, note, some
from .examples import CLASSES, MULTI_LABEL, QUESTIONS, RETRIEVAL, SPLIT_NAMES, Example, Row, Splits
from .parsing import Cells, Twice, csv_records, json_records, key
from .spreadsheets import unguarded
from .text_files import TextFile, composed

CSV_SUFFIXES, JSON_SUFFIXES = (".csv", ".tsv", ".txt"), (".jsonl", ".ndjson")
MEDIA_COLUMNS = ("image", "video", "frames", "media", "path")
# Tables often have one of these beside one of the above, which then counts.
FILE_COLUMNS = ("file", "filename", "file_name", "filepath", "file_path", "image_path")
# The first of these columns that holds anything decides the task.
TASK_OF_COLUMN = {"question": QUESTIONS, "caption": RETRIEVAL, "label": CLASSES, "labels": MULTI_LABEL}
MAX_CELL = 2**17  # the csv module's limit


@dataclass
class _Record:
    file: TextFile
    line: int
    cells: Cells

    @property
    def place(self) -> str:
        return self.file.place(self.line)

    def fills(self, column: str) -> bool:
        value = self.cells.get(column)
        return bool(value.strip()) if isinstance(value, str) else value is not None

    def _as_text(self, column: str, value: object) -> str:
        if isinstance(value, Twice):
            raise ValueError(f"{self.place}: the table has the column {column!r} twice")
        if isinstance(value, bool | list | dict | None) or (isinstance(value, float) and not math.isfinite(value)):
            raise ValueError(f"{self.place}: {column} must be text or a number, not {excerpt(str(value))}")
        text = str(int(value) if isinstance(value, float) and value.is_integer() else value)
        if len(text) > MAX_CELL:
            raise ValueError(f"{self.place}: the {column} is longer than {MAX_CELL:,} characters")
        return self.file.checked(text, self.line).strip()  # afterwards, as half of a garbled à is a space

    def text(self, column: str) -> str:
        if not self.fills(column):
            raise ValueError(f"{self.place}: the {column} is missing")
        return self._as_text(column, self.cells[column])

    def _counts_frames(self, beside_media: bool) -> bool:
        """Rather than naming their folder. A folder may have a number for its name."""
        frames = str(self.cells["frames"]).strip()
        return (beside_media and frames.isdecimal()) or not os.path.exists(self.file.locate(frames))

    def media(self) -> Path:
        filled, files = (list(filter(self.fills, columns)) for columns in (MEDIA_COLUMNS, FILE_COLUMNS))
        if "frames" in filled and (filled[1:] or files) and self._counts_frames(beside_media=bool(filled[1:])):
            filled.remove("frames")
        filled = filled or files
        if len(filled) != 1:
            columns = ", ".join(filled or (*MEDIA_COLUMNS, *FILE_COLUMNS[:2]))
            raise ValueError(f"{self.place}: a row must fill exactly one of {columns}")
        name = self.text(filled[0])
        if "\0" in name:
            raise ValueError(f"{self.place}: {excerpt(name)} cannot name a file")
        return Path(os.path.realpath(self.file.locate(unguarded(name))))

    def labels(self) -> tuple[str, ...]:
        if "labels" not in self.cells:
            raise ValueError(f"{self.place}: the labels are missing; for none, give an empty list")
        value = self.cells["labels"]
        if isinstance(value, list):
            names = [self._as_text("each label", name) for name in value]
        else:
            text = self.text("labels") if self.fills("labels") else ""
            if re.fullmatch(r"\[[^;|]*\]", text):
                raise ValueError(f"{self.place}: write the labels {excerpt(text)} without brackets, as in cat;dog")
            names = re.split("[;|]", unguarded(text))
        return tuple(sorted(set(filter(None, map(_tidy, names)))))

    def example(self, kind: str) -> Example | Row:
        if kind == CLASSES:
            return Example(self.media(), _tidy(unguarded(self.text("label"))), self.place)
        if kind == MULTI_LABEL:
            return Example(self.media(), self.labels(), self.place)
        if kind == QUESTIONS:
            return Row(self.media(), _tidy(self.text("question")), _tidy(self.text("answer")), self.place)
        return Row(self.media(), _tidy(self.text("caption")), None, self.place)

    def split(self) -> str:
        if "split" not in self.cells:  # JSON may mark only the rows that are held out
            return "train"
        name = self.text("split")
        if key(name) not in SPLIT_NAMES:
            raise ValueError(f"{self.place}: split must be one of {', '.join(SPLIT_NAMES)}; got {excerpt(name)}")
        return SPLIT_NAMES[key(name)]


def _tidy(text: str) -> str:
    return " ".join(composed(text).replace("\0", " ").split())


def is_table(path: Path) -> bool:
    return path.suffix.lower() in CSV_SUFFIXES + JSON_SUFFIXES and not path.is_dir()


def _task_of(records: list[_Record], path: Path) -> str:
    filled = [column for column in TASK_OF_COLUMN if any(record.fills(column) for record in records)]
    if not filled:
        raise ValueError(f"{path} has no rows that fill one of {', '.join(TASK_OF_COLUMN)}")
    if filled == ["label", "labels"]:
        raise ValueError(f"{path} fills both label and labels; keep one of the two columns")
    if filled[1:]:
        note(f"{path}: the {filled[0]} column decides the task, so these are not used: {some(filled[1:])}")
    return TASK_OF_COLUMN[filled[0]]


def read_table(path: Path) -> Splits:
    file = TextFile(path)
    is_json = path.suffix.lower() in JSON_SUFFIXES
    found = json_records(file) if is_json else csv_records(file, MEDIA_COLUMNS + FILE_COLUMNS, TASK_OF_COLUMN)
    records = [_Record(file, line, cells) for line, cells in found]
    data: Splits = Splits(_task_of(records, path), str(path))
    has_splits = any(record.fills("split") for record in records)
    for record in records:
        getattr(data, record.split() if has_splits else "train").append(record.example(data.kind))
    return data
