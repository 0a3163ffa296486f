"""A call as a step of a plan: its results, what its backward pass reads, and where its gradients go."""

from collections.abc import Collection, Sequence
from typing import Generic, TypeVar

from torch import Tensor

from .gradients import Gradients
from .operands import joined
from .slots import Slot, operands

Named = TypeVar("Named", bound=tuple[object, ...])
Bound = TypeVar("Bound", bound=tuple[object, ...])
Twin = TypeVar("Twin")


class Step(Generic[Named, Bound, Twin]):
    """Its results are its `outputs`, and then the `state` that only its backward pass reads."""

    outputs = 1
    state = 0

    def __init__(self, call: Named, index: int) -> None:
        self.call = call
        self.results = [Slot(index, position) for position in range(self.outputs + self.state)]

    @property
    def residual(self) -> Slot | None:
        return getattr(self.call, "residual", None)

    def strided(self) -> Sequence[Slot | None]:
        """The operands that keep their strides, since a copy of them would be large. All others are made contiguous."""
        return ()

    def drawn(self) -> tuple[Sequence[Slot], Slot | None]:
        """Dropout's noise, which is not saved, and the smaller mask that is saved in its place."""
        return (), None

    def reads(self, wanted: Collection[Slot]) -> list[Slot]:
        """What the backward pass needs. An addend's value never matters to it."""
        slots = operands(self.call)
        if self.residual is not None:
            slots.remove(self.residual)
        return slots + self.results[self.outputs :]

    def forward(self, backend: Twin, call: Bound, save: bool) -> Sequence[Tensor]:
        raise NotImplementedError

    def backward(self, backend: Twin, call: Bound, results: Sequence[Tensor], grads: Gradients) -> None:
        """Called once one of its outputs has a gradient. What it does not read is a tensor of no size."""
        raise NotImplementedError

    def upstream(self, grads: Gradients) -> Tensor:
        """The gradient of the only output, which is also the residual's."""
        dy = joined(grads.found.pop(self.results[0]))
        grads.add(self.residual, dy)
        return dy
