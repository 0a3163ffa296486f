"""A row of a table, and what its cells say."""

import math
import os
import re
from dataclasses import dataclass
from pathlib import Path

from ..notes import excerpt
from .examples import SPLIT_NAMES
from .parsing import Cells, Twice, key
from .spreadsheets import unguarded
from .text_files import TextFile, composed

MEDIA_COLUMNS = ("image", "video", "frames", "media", "path")
# Tables often have one of these beside one of the above, which then counts.
FILE_COLUMNS = ("file", "filename", "file_name", "filepath", "file_path", "image_path")
ANY_MEDIA = MEDIA_COLUMNS + FILE_COLUMNS
MAX_CELL = 2**17  # the csv module's limit


@dataclass
class Record:
    file: TextFile
    line: int
    cells: Cells
    usual_split: str  # that of the folder that its table is in

    @property
    def place(self) -> str:
        return self.file.place(self.line)

    def fills(self, column: str) -> bool:
        value = self.cells.get(column)
        return bool(value.strip()) if isinstance(value, str) else value is not None

    def _as_written(self, column: str, value: object) -> str:
        if isinstance(value, Twice):
            raise ValueError(f"{self.place}: the table has the column {column!r} twice")
        if isinstance(value, bool | list | dict | None) or (isinstance(value, float) and not math.isfinite(value)):
            raise ValueError(f"{self.place}: {column} must be text or a number, not {excerpt(str(value))}")
        text = str(int(value) if isinstance(value, float) and value.is_integer() else value)
        return self.file.checked(text, self.line)  # before it is stripped, as half of a garbled à is a space

    def _as_text(self, column: str, value: object) -> str:
        if isinstance(value, str) and len(value) > MAX_CELL:
            raise ValueError(f"{self.place}: the {column} is longer than {MAX_CELL:,} characters")
        return self._as_written(column, value).strip()

    def _filled(self, column: str) -> object:
        if not self.fills(column):
            raise ValueError(f"{self.place}: the {column} is missing")
        return self.cells[column]

    def text(self, column: str) -> str:
        return self._as_text(column, self._filled(column))

    def as_prose(self, name: str, value: object) -> str:
        """Text that a model reads. It keeps its lines and its indentation."""
        return tidy_prose(self._as_written(name, value))

    def prose(self, column: str) -> str:
        text = self.as_prose(column, self._filled(column))
        return unguarded(text) if self.file.path.suffix.lower() == ".csv" else text

    def _counts_frames(self, beside_media: bool) -> bool:
        """Rather than naming their folder. A folder may have a number for its name."""
        frames = str(self.cells["frames"]).strip()
        return (beside_media and frames.isdecimal()) or not os.path.exists(self.file.locate(frames))

    def media(self) -> Path:
        filled = list(filter(self.fills, MEDIA_COLUMNS))
        files = list(filter(self.fills, FILE_COLUMNS))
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
        return tuple(sorted(set(filter(None, map(tidy, names)))))

    def label(self) -> str:
        if self.fills("labels"):
            raise ValueError(f"{self.place}: it fills both label and labels; keep one of the two columns")
        return tidy(unguarded(self.text("label")))

    def split(self) -> str:
        if "split" not in self.cells:  # JSON may mark only the rows that are held out
            return self.usual_split
        name = self.text("split")
        if key(name) not in SPLIT_NAMES:
            raise ValueError(f"{self.place}: split must be one of {', '.join(SPLIT_NAMES)}; got {excerpt(name)}")
        return SPLIT_NAMES[key(name)]


def tidy_prose(text: str) -> str:
    return composed(text).replace("\r\n", "\n").rstrip()


def tidy(text: str) -> str:
    return " ".join(composed(text).replace("\0", " ").split())
