"""Collects calls, and runs them as one node when a tensor is asked for."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..backends.reference import Reference
from ..calls import STEPS, Call
from ..calls.slots import INPUT, Slot, Value, with_operands
from .node import Node, needs_plain_ops
from .recipe import active_recorder

_REFERENCE = Reference()


class Program:
    """An operand is a tensor, or the slot that `add` gave for an earlier call."""

    def __init__(self, backend: str) -> None:
        self.backend = backend
        self.steps: list[Call[Slot]] = []
        self.inputs: list[Tensor] = []
        self.positions: dict[int, int] = {}  # by id, which the compiler's tensors lack
        self.is_compiling = torch.compiler.is_compiling()
        self.recorder = active_recorder()
        self.finished: list[Tensor] = []  # the output of each call that has run

    def _slot(self, value: Value) -> Slot:
        if isinstance(value, Slot):
            if value.step >= len(self.finished):
                return Slot(value.step - len(self.finished), value.position)
            value = self.finished[value.step]
        if self.is_compiling:
            position = ([known is value for known in self.inputs] + [True]).index(True)
        else:
            position = self.positions.setdefault(id(value), len(self.inputs))
        if position == len(self.inputs):
            if not self.inputs:
                self.device = value.device
            if value.device != self.device:
                raise ValueError(f"one tensor is on device {value.device}, but the input is on {self.device}")
            self.inputs.append(value)
        return Slot(INPUT, position)

    def add(self, call: Call[Value]) -> Slot:
        self.steps.append(with_operands(call, self._slot))
        return Slot(len(self.finished) + len(self.steps) - 1, 0)

    def _run(self, outputs: list[Slot]) -> list[Tensor]:
        node = Node(tuple(self.steps), tuple(outputs), self.backend)
        results = node.run(*self.inputs) if self.recorder is None else self.recorder.whole(node.run, *self.inputs)
        self.steps, self.inputs, self.positions = [], [], {}
        return list(results)

    def tensor(self, value: Value) -> Tensor:
        """For code outside the program. It ends the node; later calls may still use any earlier result."""
        if not isinstance(value, Slot):
            return value
        if value.step >= len(self.finished):
            self.finished = self.finished + self._run([Slot(step, 0) for step in range(len(self.steps))])
        return self.finished[value.step]

    def outside(self, function: Callable[..., Tensor], *arguments: object) -> Tensor:
        """Calls code that is not ours, such as a module, which must run again whenever this program does."""
        return function(*arguments) if self.recorder is None else self.recorder.whole(function, *arguments)

    def finish(self, values: Sequence[Value]) -> list[Tensor]:
        """The program's results. The last must be that of its last call, if any is waiting."""
        waiting = [value for value in values if self._is_waiting(value)]
        results = self._run([self._slot(value) for value in waiting]) if waiting else []
        return [results.pop(0) if self._is_waiting(value) else self.tensor(value) for value in values]

    def _is_waiting(self, value: Value) -> bool:
        return isinstance(value, Slot) and value.step >= len(self.finished)


def run(call: Call[Value], backend: str, outputs: int = 1) -> list[Tensor]:
    """One call on its own."""
    if needs_plain_ops():
        return list(STEPS[type(call)](call, 0).forward(_REFERENCE, call, False)[:outputs])
    program = Program(backend)
    program.add(call)
    return program._run([Slot(0, position) for position in range(outputs)])
