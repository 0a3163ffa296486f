"""Tables whose rows pair an image or a clip with a question and its answer, or with a caption."""

import csv
import io
import json
import random
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from .images import Picture
from .labelled import HELD_OUT
from .text_files import composed, locate, read_text

SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson")
MEDIA_COLUMNS = ("image", "video", "frames", "media", "path")
_TEXT_COLUMNS = ("question", "answer", "caption", "split")
_SPLITS = {"train": True, "test": False, "val": False, "validation": False}
_HEADER_LINES = 50


class Row(NamedTuple):
    media: Path | tuple[Picture, ...]
    text: str
    answer: str | None = None  # None makes the text a caption
    train: bool | None = None
    place: str = ""


def _key(name: str) -> str:
    return name.strip().casefold()


def _find_header(lines: Sequence[str], file: Path) -> tuple[int, str]:
    """Spreadsheets put titles above the header, and separate cells as their locale does."""
    for index, line in enumerate(lines[:_HEADER_LINES]):
        for delimiter in ",;\t|":
            names = {_key(cell) for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])}
            if names & set(MEDIA_COLUMNS) and names & {"question", "caption"}:
                return index, delimiter
    raise ValueError(f"{file} has no header that names one of {', '.join(MEDIA_COLUMNS)}, and question or caption")


def _csv_records(text: str, file: Path) -> Iterator[tuple[int, Mapping[str, object]]]:
    lines = text.split("\n")
    start, delimiter = _find_header(lines, file)
    reader = csv.reader(io.StringIO("\n".join(lines[start:])), delimiter=delimiter, skipinitialspace=True)
    header = [_key(cell) for cell in next(reader)]
    if twice := [name for name in (*MEDIA_COLUMNS, *_TEXT_COLUMNS) if header.count(name) > 1]:
        raise ValueError(f"{file}, line {start + 1}: the header has {twice[0]!r} twice")
    named = max(index for index, name in enumerate(header) if name) + 1
    line = start + reader.line_num + 1
    for cells in reader:
        if any(cell.strip() for cell in cells[named:]):
            raise ValueError(
                f"{file}, line {line}: more cells than the header has; quote any text that holds {delimiter!r}"
            )
        if "\n".join(lines[line - 1 : start + reader.line_num]).count('"') % 2 and any("\n" in cell for cell in cells):
            raise ValueError(f"{file}, line {line}: a quote is never closed")
        if any(cell.strip() for cell in cells) and [_key(cell) for cell in cells] != header:
            yield line, dict.fromkeys(header) | dict(zip(header, cells, strict=False))
        line = start + reader.line_num + 1


def _json_records(text: str, file: Path) -> Iterator[tuple[int, Mapping[str, object]]]:
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip():
            continue
        try:
            record = json.loads(line.lstrip("\ufeff"))
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{file}, line {number}: not valid JSON ({getattr(error, 'msg', error)})") from error
        if not isinstance(record, dict):
            raise ValueError(f"{file}, line {number}: each line must be one JSON object")
        yield number, {_key(name): value for name, value in record.items()}


def _row(record: Mapping[str, object], file: Path, line: int) -> Row:
    place, cells = f"{file}, line {line}", {}
    for name in (*MEDIA_COLUMNS, *_TEXT_COLUMNS):
        value = record.get(name)
        if isinstance(value, bool | list | dict):
            raise ValueError(f"{place}: {name} must be text or a number, not {json.dumps(value)[:80]}")
        if value is not None and str(value).strip():
            cells[name] = str(value).strip()
    media = [cells[name] for name in MEDIA_COLUMNS if name in cells]
    if len(media) != 1:
        raise ValueError(f"{place}: a row must fill exactly one of {', '.join(MEDIA_COLUMNS)}")
    needed = ("question", "answer") if "question" in record else ("caption",)
    if missing := [name for name in needed if name not in cells]:
        raise ValueError(f"{place}: the {missing[0]} is missing")
    if "split" in record and _key(cells.get("split", "")) not in _SPLITS:
        raise ValueError(f"{place}: split must be one of {', '.join(_SPLITS)}; got {cells.get('split', '')!r}")
    text, *answer = (" ".join(composed(cells[name]).split()) for name in needed)
    train = _SPLITS.get(_key(cells.get("split", "")))
    return Row(locate(media[0], file, line).resolve(), text, answer[0] if answer else None, train, place)


def read_rows(file: Path) -> list[Row]:
    records = _csv_records if file.suffix.lower() in (".csv", ".tsv") else _json_records
    try:
        rows = [_row(record, file, line) for line, record in records(read_text(file), file)]
    except csv.Error as error:
        raise ValueError(f"{file}: {error}") from error
    if not rows:
        raise ValueError(f"{file} has no rows")
    return rows


def load_rows(source: str, eval_source: str | None = None) -> tuple[list[Row], list[Row]]:
    """Training and evaluation rows: from two files, by a `split` column, or with a fifth of the media held out."""
    rows = read_rows(Path(source).expanduser())
    if eval_source is not None:
        train, test = [row for row in rows if row.train is not False], read_rows(Path(eval_source).expanduser())
    elif any(row.train is not None for row in rows):
        train, test = [row for row in rows if row.train is not False], [row for row in rows if row.train is False]
    else:
        media = list(dict.fromkeys(row.media for row in rows))
        held = set(random.Random(0).sample(media, max(1, round(HELD_OUT * len(media)))))
        train, test = [row for row in rows if row.media not in held], [row for row in rows if row.media in held]
    if not (train and test):
        raise ValueError(
            f"{source} leaves {len(train)} rows to train on and {len(test)} to evaluate on; both are needed"
        )
    for row in train + test:
        if (row.answer is None) != (train[0].answer is None):
            raise ValueError(f"{row.place}: questions and captions cannot be mixed")
    return train, test
