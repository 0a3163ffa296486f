"""A chain of calls with their operands named by slot. A plan holds no tensor, so it is cached, and travels as text."""

import json
import typing
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from ..calls import Call
from ..calls.slots import Slot


class Plan(NamedTuple):
    steps: tuple[Call[Slot], ...]
    outputs: tuple[Slot, ...]
    trained: tuple[bool, ...]  # whether each input needs a gradient
    backend: str


def _records(kinds: Sequence[object]) -> dict[str, Callable[..., object]]:
    """The records among these types, and those in their fields, by name."""
    found: dict[str, Callable[..., object]] = {}
    for kind in kinds:
        record = typing.get_origin(kind) or kind
        if isinstance(record, type) and hasattr(record, "_fields"):
            found |= {record.__name__: record} | _records(list(record.__annotations__.values()))
        found |= _records(typing.get_args(kind))
    return found


_RECORDS = _records([Plan])


def to_plain(field: object) -> object:
    """Each record as a plain tuple that starts with its kind: the only form that the compiler passes as a constant."""
    if isinstance(field, tuple):
        return (type(field).__name__, *[to_plain(entry) for entry in field])
    return ("dtype", str(field).removeprefix("torch.")) if isinstance(field, torch.dtype) else field


def _from_json(field: object) -> object:
    if not isinstance(field, list):
        return field
    kind, entries = field[0], [_from_json(entry) for entry in field[1:]]
    if kind == "dtype":
        return getattr(torch, field[1])
    return tuple(entries) if kind == "tuple" else _RECORDS[kind](*entries)


def to_text(plain: object) -> str:
    return json.dumps(plain, separators=(",", ":"))


def from_text(text: str) -> Plan:
    return typing.cast(Plan, _from_json(json.loads(text)))
