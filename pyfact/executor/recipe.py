"""One run of a program as a list of steps, which can be repeated without the code that chose them.

A step is a torch function, a node, or a call of foreign code. Its arguments are constants, what the run was given, or
the results of earlier steps. Whoever keeps a recipe must know that the choice would come out the same.
"""

import threading
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..compat.attention import kernel_choice

Getter = Callable[[list[Any]], object]

# They tell only what the keeper of a recipe compares. Any other function that gives no tensor may have read a value.
_DESCRIBING = frozenset(
    {"__get__", "__len__", "size", "dim", "numel", "is_floating_point", "promote_types", kernel_choice.__name__}
)


class _Unknown(Exception):
    """A tensor that a repeat would not know where to find."""


@dataclass(frozen=True, slots=True)
class _Filled:
    """A sequence of which some entries are looked up."""

    kind: Callable[[list[object]], object]
    entries: Sequence[object]
    getters: Sequence[tuple[int, Getter]]

    def __call__(self, values: list[Any]) -> Any:
        entries = list(self.entries)
        for position, getter in self.getters:
            entries[position] = getter(values)
        return self.kind(entries)


class _Step(NamedTuple):
    call: _Filled  # the function, and then its arguments
    keywords: Mapping[str, object]
    gives_several: bool


class Recipe(NamedTuple):
    steps: Sequence[_Step]
    result: int

    def __call__(self, given: Sequence[object]) -> Tensor:
        values: list[Any] = list(given)
        for call, keywords, gives_several in self.steps:
            function, *arguments = call(values)
            result = function(*arguments, **keywords)
            values += result if gives_several else [result]
        return values[self.result]


def _without_autocast(device: str, function: Callable[..., object], /, *args: object, **kwargs: object) -> object:
    with torch.autocast(device, enabled=False):
        return function(*args, **kwargs)


def _is_tensors(result: object) -> bool:
    return isinstance(result, tuple | list) and bool(result) and all(isinstance(entry, Tensor) for entry in result)


class _Active(threading.local):
    def __init__(self) -> None:
        self.recorder: Recorder | None = None


_active = _Active()


class Recorder(TorchFunctionMode):
    def __init__(self, given: Sequence[object], constants: Container[int], device: torch.device) -> None:
        """`constants` are the ids of the tensors that will be the same objects in every repeat."""
        super().__init__()
        self.constants = constants
        self.device = "cpu" if device.type == "meta" else device.type
        self.casts = torch.is_autocast_enabled(self.device)
        self.records_gradients = torch.is_grad_enabled()
        self.steps: list[_Step] = []
        self.is_repeatable = True
        self.values: list[object] = []  # alive, so that their ids stay their own
        self.positions: dict[int, int] = {}
        self._define(given)

    def _define(self, values: Sequence[object]) -> None:
        for value in values:
            if value is not None:
                self.positions[id(value)] = len(self.values)
            self.values.append(value)

    def _getter(self, value: object) -> Getter | None:
        """None for a constant."""
        if id(value) in self.positions:
            return itemgetter(self.positions[id(value)])
        if isinstance(value, Tensor) and id(value) not in self.constants:
            raise _Unknown
        if isinstance(value, tuple | list) and (filled := self._filled(value, type(value))).getters:
            if type(value) not in (tuple, list):
                raise _Unknown
            return filled
        return None

    def _filled(self, entries: Sequence[object], kind: Callable[[list[object]], object]) -> _Filled:
        getters = {position: getter for position, entry in enumerate(entries) if (getter := self._getter(entry))}
        constants = [None if position in getters else entry for position, entry in enumerate(entries)]
        return _Filled(kind, constants, list(getters.items()))

    def _add(self, call: Sequence[object], keywords: Mapping[str, object], result: object) -> None:
        results: Sequence[object] = result if _is_tensors(result) else [result]  # type: ignore[assignment]
        if self.casts and not torch.is_autocast_enabled(self.device):
            call = _without_autocast, self.device, *call
        try:
            if keywords and any(map(self._getter, keywords.values())):
                call = _with_keywords, list(keywords), list(keywords.values()), *call
                keywords = {}
            self.steps.append(_Step(self._filled(call, tuple), keywords, _is_tensors(result)))
        except _Unknown:
            self.is_repeatable = False
        # Without gradients, this may be the inside of an autograd function, whose backward pass a repeat would lack.
        self.is_repeatable &= isinstance(results[0], Tensor) and torch.is_grad_enabled() == self.records_gradients
        self._define(results)

    def __torch_function__(
        self, function: Any, types: object, args: Sequence[object] = (), kwargs: Mapping[str, object] | None = None
    ) -> object:
        result = function(*args, **kwargs or {})
        if isinstance(result, Tensor) or getattr(function, "__name__", "") not in _DESCRIBING:
            self._add([function, *args], kwargs or {}, result)
        return result

    def whole(self, function: Callable[..., Any], *arguments: object) -> Any:
        """Calls it as one step, without looking inside."""
        self.__exit__(None, None, None)
        _active.recorder = None
        try:
            result = function(*arguments)
        finally:
            _active.recorder = self
            self.__enter__()
        self._add([function, *arguments], {}, result)
        return result

    def run(self, work: Callable[[], Tensor]) -> tuple[Tensor, Recipe | None]:
        _active.recorder = self
        try:
            with self:
                result = work()
        finally:
            _active.recorder = None
        is_whole = self.is_repeatable and id(result) in self.positions
        return result, Recipe(self.steps, self.positions[id(result)]) if is_whole else None


def _with_keywords(names: list[str], values: list[object], function: Callable[..., object], *args: object) -> object:
    return function(*args, **dict(zip(names, values, strict=True)))


def active_recorder() -> Recorder | None:
    return None if torch.compiler.is_compiling() else _active.recorder
