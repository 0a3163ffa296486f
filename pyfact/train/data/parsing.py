"""The records of a CSV or JSON Lines file, each with its line."""

import csv
import functools
import json
import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from itertools import zip_longest
from typing import TYPE_CHECKING

from ..notes import excerpt, note
from .text_files import TextFile

if TYPE_CHECKING:
    from _csv import Reader

_HEADER_LINES = 50

Cells = dict[str, object]
Records = Iterator[tuple[int, Cells]]


class Twice:
    """The cell of a column that the header names more than once."""


@functools.lru_cache(1024)
def key(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().casefold())


def _by_key(pairs: Iterable[tuple[str, object]]) -> Cells:
    cells: Cells = {}
    for name, value in pairs:
        cells[key(name)] = Twice() if key(name) in cells else value
    return cells


def _parse(lines: Sequence[str], delimiter: str, strict: bool = False) -> "Reader":
    return csv.reader((f"{line}\n" for line in lines), delimiter=delimiter, skipinitialspace=True, strict=strict)


def _find_header(file: TextFile, needed: Sequence[Collection[str]]) -> tuple[int, str]:
    """Spreadsheets put titles above the header, and separate cells as their locale does."""
    for index, line in enumerate(file.lines[:_HEADER_LINES]):
        for delimiter in ",;\t|":
            names = set(map(key, next(_parse([line], delimiter))))
            if all(names.intersection(choices) for choices in needed):
                return index, delimiter
    wanted = ", and ".join(f"one of {', '.join(choices)}" for choices in needed)
    raise ValueError(f"{file.path} has no header that names {wanted}")


def _well_quoted(lines: Sequence[str], delimiter: str) -> bool:
    closing = re.compile(rf'" +(?={re.escape(delimiter)}|$)')  # spaces after a closing quote lose nothing
    try:
        list(_parse([closing.sub('"', line) for line in lines], delimiter, strict=True))
    except csv.Error:
        return False
    return True


def _readings(line: str, delimiter: str) -> tuple[list[str], list[str]]:
    """Its cells if it stood alone, with its quotes heeded and with them taken for text."""
    return next(_parse([line], delimiter)), line.split(delimiter)


def _check_quotes(lines: Sequence[str], delimiter: str, place: str, is_row: Callable[[list[str]], bool]) -> None:
    """A stray quote makes one cell of all the lines up to the next quote. `lines` are those of one record."""
    advice = 'to keep a quote in a cell, double it and quote the cell: """so"""'
    if lines[1:] and sum(any(map(is_row, _readings(line, delimiter))) for line in lines) > 1:
        raise ValueError(f"{place}: a quote is never closed, and takes in the rows below; {advice}")
    if not _well_quoted(lines, delimiter):
        if len(lines) > 1:
            raise ValueError(f"{place}: a quote is never closed; {advice}")
        note(f"{place}: stray quotes were dropped from {excerpt(lines[0])}; {advice}")


def csv_records(file: TextFile, media: Collection[str], contents: Collection[str]) -> Records:
    """The header is the first line that names one of `media`, whose cells name files, and one of `contents`."""

    def names_a_file(cells: list[str]) -> bool:
        named = (cell.strip() for name, cell in zip(header, cells, strict=False) if name in media)
        return any(name and os.path.exists(file.locate(name)) for name in named)

    line = 1
    try:
        start, delimiter = _find_header(file, (media, contents))
        reader = _parse(file.lines[start:], delimiter)
        header = list(map(key, next(reader)))
        line = start + reader.line_num + 1
        for cells in reader:
            place, lines = file.place(line), file.lines[line - 1 : start + reader.line_num]
            if '"' in lines[0]:
                _check_quotes(lines, delimiter, place, names_a_file)
            if sorted(filter(None, map(key, cells))) == sorted(filter(None, header)):  # of a second file, joined on
                header = list(map(key, cells))
            elif any(cell.strip() for cell in cells):
                yield line, _by_column(header, cells, delimiter, place)
            line = start + reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"{file.place(line)}: {error}; is a quote never closed?") from error


def _by_column(header: Sequence[str], cells: Sequence[str], delimiter: str, place: str) -> Cells:
    named = max(index for index, name in enumerate(header) if name) + 1
    if any(cell.strip() for cell in cells[named:]):
        raise ValueError(f"{place}: more cells than the header has; quote any text that holds {delimiter!r}")
    return _by_key(zip_longest(header, cells[: len(header)], fillvalue=""))


def json_records(file: TextFile) -> Records:
    for number, line in enumerate(file.lines, 1):
        if not line.strip():
            continue
        try:
            cells = json.loads(line, object_pairs_hook=_by_key)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{file.place(number)}: not valid JSON ({getattr(error, 'msg', error)})") from error
        if not isinstance(cells, dict):
            raise ValueError(f"{file.place(number)}: each line must be one JSON object")
        yield number, cells
