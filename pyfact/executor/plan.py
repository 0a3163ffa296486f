"""A chain of calls with their operands named by slot. A plan holds no tensor, so it is cached, and travels as text."""

import json
from collections.abc import Callable
from typing import NamedTuple, TypeVar, cast

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar

from ..backends import calls

T = TypeVar("T")
Call = (
    calls.LinearCall[T]
    | calls.NormCall[T]
    | calls.AdapterCall[T]
    | calls.AttentionCall[T]
    | calls.FlashCall[T]
    | calls.PfaCall[T]
    | calls.DenseWeightCall[T]
)

INPUT = -1


class Slot(NamedTuple):
    """One of a step's results or, if `step` is INPUT, one of the plan's inputs."""

    step: int
    position: int


Value = Tensor | Slot


class Plan(NamedTuple):
    steps: tuple[Call[Slot], ...]
    outputs: tuple[Slot, ...]
    trained: tuple[bool, ...]  # whether each input needs a gradient
    backend: str


_OPERANDS = Tensor, Slot
_CONSTANTS = frozenset({type(None), bool, int, float, str, torch.dtype, calls.Band})


def _replaced(record: tuple[object, ...], replace: Callable[..., object]) -> object:
    """This runs for each call of each step, so it looks at no more than each field's type."""
    fields = []
    for field in record:
        if type(field) not in _CONSTANTS:
            if isinstance(field, _OPERANDS):
                field = replace(field)
            elif isinstance(field, tuple):
                field = _replaced(field, replace)
        fields.append(field)
    return tuple.__new__(type(record), fields)


def _replaced_while_compiling(field: object, replace: Callable[..., object]) -> object:
    if isinstance(field, Slot | Tensor):
        return replace(field)
    if not isinstance(field, tuple):
        # The compiler may have made a size or a number symbolic, and a plan holds only constants.
        return guard_scalar(field) if isinstance(field, int | float) else field
    entries = [_replaced_while_compiling(entry, replace) for entry in field]
    record: Callable[..., object] = type(field)
    return tuple(entries) if record is tuple else record(*entries)


def with_operands(call: Call[Value] | Call[Slot], replace: Callable[..., T]) -> Call[T]:
    """The same call on other operands."""
    walk = _replaced_while_compiling if torch.compiler.is_compiling() else _replaced
    return cast("Call[T]", walk(call, replace))


def operands(call: Call[Slot]) -> list[Slot]:
    found: list[Slot] = []
    with_operands(call, found.append)
    return found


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
    return (
        tuple(entries)
        if kind == "tuple"
        else ({"Plan": Plan, "Slot": Slot}.get(kind) or getattr(calls, kind))(*entries)
    )


def to_text(plain: object) -> str:
    return json.dumps(plain, separators=(",", ":"))


def from_text(text: str) -> Plan:
    return cast(Plan, _from_json(json.loads(text)))
