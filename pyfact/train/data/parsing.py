"""The cells of each row of a CSV, JSON or text file, with its line."""

import csv
import functools
import json
import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from itertools import zip_longest
from typing import TYPE_CHECKING, NamedTuple

from ..notes import excerpt
from .text_files import TextFile

if TYPE_CHECKING:
    from _csv import Reader

_HEADER_LINES = 50
_NO_DELIMITER = "\x1f"  # of a table with one column, whose text may hold any of the usual ones
_BETWEEN_OBJECTS = re.compile(r"[\s,]*")
_QUOTE_ADVICE = 'to keep a quote in a cell, double it and quote the cell: """so"""'


class Twice:
    """The cell of a column that the header names more than once."""


@functools.lru_cache(1024)
def key(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().casefold())


class Cells(dict[str, object]):
    """By each column's key. `written` has them under the names that the file gives."""

    def __init__(self, pairs: Iterable[tuple[str, object]]) -> None:
        self.written = list(pairs)
        for name, value in self.written:
            self[key(name)] = Twice() if key(name) in self else value


class Header(NamedTuple):
    lines_above: int
    delimiter: str


Rows = Iterator[tuple[int, Cells]]


def _parse(lines: Sequence[str], delimiter: str, strict: bool = False) -> "Reader":
    return csv.reader((f"{line}\n" for line in lines), delimiter=delimiter, skipinitialspace=True, strict=strict)


def find_header(file: TextFile, is_header: Callable[[set[str]], bool]) -> Header | None:
    """Spreadsheets put titles above the header, and separate cells as their locale does."""
    for index, line in enumerate(file.lines[:_HEADER_LINES]):
        for delimiter in ",;\t|":
            try:
                names = next(_parse([line], delimiter))
            except csv.Error as error:
                raise ValueError(f"{file.place(index + 1)}: {error}") from error
            if is_header(set(filter(None, map(key, names)))):
                return Header(lines_above=index, delimiter=delimiter if names[1:] else _NO_DELIMITER)
    return None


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


def _with_stray_quotes(lines: Sequence[str], delimiter: str, place: str) -> list[str]:
    """The cells of a row that is not well quoted. Quotes that do not enclose a whole cell are text."""
    if len(lines) > 1:
        raise ValueError(f"{place}: a quote is never closed; {_QUOTE_ADVICE}")
    heeded, literal = _readings(lines[0], delimiter)
    if len(heeded) != len(literal):
        raise ValueError(f"{place}: stray quotes make the cells of {excerpt(lines[0])} ambiguous; {_QUOTE_ADVICE}")
    return [cell if _well_quoted([text], delimiter) else text for cell, text in zip(heeded, literal, strict=True)]


def _check_closed(lines: Sequence[str], delimiter: str, place: str, is_row: Callable[[list[str]], bool]) -> None:
    """A stray quote makes one cell of all the lines up to the next quote. `lines` are those of one row."""
    if lines[1:] and sum(any(map(is_row, _readings(line, delimiter))) for line in lines) > 1:
        raise ValueError(f"{place}: a quote is never closed, and takes in the rows below; {_QUOTE_ADVICE}")


def _keys(names: Iterable[str]) -> list[str]:
    return sorted(filter(None, map(key, names)))


class _Row(NamedTuple):
    line: int
    lines: Sequence[str]
    cells: list[str]


def _rows_from(file: TextFile, header: Header) -> Iterator[_Row]:
    start, delimiter = header
    line = start + 1
    reader = _parse(file.lines[start:], delimiter)
    try:
        for cells in reader:
            yield _Row(line, file.lines[line - 1 : start + reader.line_num], cells)
            line = start + reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"{file.place(line)}: {error}; is a quote never closed?") from error


def csv_rows(file: TextFile, header: Header, file_columns: Collection[str], label_columns: Collection[str]) -> Rows:
    """A line shows itself to be a row by a file's name, or by a label that another row has, in one of those columns."""

    def under(columns: Collection[str], cells: list[str]) -> set[str]:
        return {cell.strip() for name, cell in zip(names, cells, strict=False) if key(name) in columns} - {""}

    def is_row(cells: list[str]) -> bool:
        has_label = len(cells) == len(names) and not labels.isdisjoint(under(label_columns, cells))
        return has_label or any(os.path.exists(file.locate(name)) for name in under(file_columns, cells))

    delimiter = header.delimiter
    (_, _, names), *rows = _rows_from(file, header)
    labels = {label for row in rows if not row.lines[1:] for label in under(label_columns, row.cells)}
    for line, lines, cells in rows:
        place = file.place(line)
        if '"' in lines[0]:
            _check_closed(lines, delimiter, place, is_row)
            if not _well_quoted(lines, delimiter):
                cells = _with_stray_quotes(lines, delimiter, place)
        if _keys(cells) == _keys(names):  # the header of a second file, joined on
            names = cells
        elif any(cell.strip() for cell in cells):
            yield line, _by_column(names, cells, delimiter, place)


def _by_column(header: Sequence[str], cells: Sequence[str], delimiter: str, place: str) -> Cells:
    named = max(index for index, name in enumerate(header) if key(name)) + 1
    if any(cell.strip() for cell in cells[named:]):
        raise ValueError(f"{place}: more cells than the header has; quote any text that holds {delimiter!r}")
    return Cells(zip_longest(header, cells[: len(header)], fillvalue=""))


def json_rows(file: TextFile) -> Rows:
    """Objects one after another, each on a line or on several, or all in one list."""
    text = "\n".join(file.lines).rstrip()
    is_list = text.lstrip().startswith("[") and text.endswith("]")
    end = text.index("[") + 1 if is_list else 0
    decoder = json.JSONDecoder(object_pairs_hook=Cells)
    line = 1
    counted = 0
    while (start := _BETWEEN_OBJECTS.match(text, end).end()) < len(text) - is_list:  # type: ignore[union-attr]
        line += text.count("\n", counted, start)
        counted = start
        if text[start] != "{":
            found = excerpt(text[start : start + 200].partition("\n")[0], 40)
            raise ValueError(f"{file.place(line)}: each row must be one JSON object, and here is {found}")
        try:
            cells, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{file.place(line)}: not valid JSON ({getattr(error, 'msg', error)})") from error
        yield line, cells


def text_rows(file: TextFile) -> Rows:
    return ((number, Cells([("text", line)])) for number, line in enumerate(file.lines, 1) if line.strip())
