"""A plan names each operand by its slot. The same records hold slots in a plan, and tensors for a back end."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar

from ..weights import Codec
from .operands import Band

INPUT = -1


class Slot(NamedTuple):
    """One of a step's results or, if `step` is INPUT, one of the plan's inputs."""

    step: int
    position: int


Value = Tensor | Slot


_OPERANDS = Tensor, Slot


_CONSTANTS = frozenset({type(None), bool, int, float, str, torch.dtype, Band, Codec})


def _replaced(record: tuple[object, ...], replace: Callable[..., object]) -> object:
    """This runs for each call of each step, so it looks at no more than each field's type."""
    fields = []
    for field in record:
        if type(field) not in _CONSTANTS:
            if isinstance(field, _OPERANDS):
                field = replace(field)
            elif isinstance(field, tuple) and field:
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


def with_operands(call: tuple[object, ...], replace: Callable[..., object]) -> Any:
    """The same call on other operands."""
    walk = _replaced_while_compiling if torch.compiler.is_compiling() else _replaced
    return walk(call, replace)


def operands(call: tuple[object, ...]) -> list[Slot]:
    found: list[Slot] = []
    with_operands(call, found.append)
    return found
