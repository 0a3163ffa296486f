"""Tables with a column of 0 and 1 for each class, as labelling tools export them."""

import re
from collections.abc import Sequence
from dataclasses import replace

from ..notes import excerpt
from .parsing import Cells, key
from .records import ANY_MEDIA, Record

_SET = re.compile(r"true|1([.,]0*)?(e\+?0+)?", re.I)
_UNSET = re.compile(r"false|0([.,]0*)?(e\+?0+)?", re.I)


class NotOneHot(ValueError):
    pass


def _flag(value: object) -> bool | None:
    text = str(value).strip()
    return True if _SET.fullmatch(text) else False if _UNSET.fullmatch(text) else None


def _parted(record: Record) -> tuple[list[tuple[str, object]], list[str]]:
    """The cells that give the file and the split, and the classes that are marked. A class may have any name."""
    written = [(name, value) for name, value in record.cells.written if key(name)]
    file = next((cell for cell in written if key(cell[0]) in ANY_MEDIA), None)
    splits = [(name, value) for name, value in written if key(name) == "split" and _flag(value) is None]
    classes = [cell for cell in written if cell is not file and cell not in splits]
    if file is None or not classes:
        raise NotOneHot(f"{record.place} has no columns for a file and its classes")
    for name, value in classes:
        if _flag(value) is None:
            raise NotOneHot(f"{record.place} has {excerpt(str(value))} under {excerpt(name.strip())}, not 0 or 1")
    return [file, *splits], [name for name, value in classes if _flag(value)]


def with_labels(records: Sequence[Record]) -> list[Record]:
    """With a label column instead if every row marks one class, and otherwise with a labels column."""
    parted = list(map(_parted, records))
    is_single = all(len(marked) == 1 for _, marked in parted)
    return [
        replace(record, cells=Cells([*others, ("label", marked[0]) if is_single else ("labels", marked)]))
        for record, (others, marked) in zip(records, parted, strict=True)
    ]
