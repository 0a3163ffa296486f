"""Predictions, printed as they come."""

import csv
import json
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from ..data.spreadsheets import guarded
from ..notes import printable

FORMATS = ("tsv", "csv", "json")
_ONE_LINE = str.maketrans({"\t": r"\t", "\n": r"\n", "\r": r"\r"})

Cell = str | float


class Printer:
    """Results go to standard output, and what could not be read to standard error."""

    def __init__(self, style: str, columns: Sequence[str]) -> None:
        self.style = style
        self.failures = 0
        if style == "csv":
            self._row(columns)

    def _row(self, cells: Sequence[Cell]) -> None:
        escape = guarded if self.style == "csv" else lambda text: text.translate(_ONE_LINE)
        texts = [escape(printable(cell)) if isinstance(cell, str) else f"{cell:.4f}" for cell in cells]
        if self.style == "csv":
            cut = any(re.search("[;\t\r]", text) for text in texts)  # where a spreadsheet may see separators too
            writer = csv.writer(sys.stdout, lineterminator="\n", quoting=csv.QUOTE_ALL if cut else csv.QUOTE_MINIMAL)
            writer.writerow(texts)
        else:
            print("\t".join(texts))

    def result(self, record: Mapping[str, object], rows: Sequence[Sequence[Cell]]) -> None:
        if self.style == "json":
            print(json.dumps(record))
        else:
            for row in rows:
                self._row(row)

    @contextmanager
    def going_on(self) -> Iterator[None]:
        """Bad input inside it is a failure, and does not end the command."""
        try:
            yield
        except ValueError as error:
            self.failure(str(error))

    def failure(self, message: str) -> None:
        self.failures += 1
        print(f"error: {printable(message)}", file=sys.stderr)
