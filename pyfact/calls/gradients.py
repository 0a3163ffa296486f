"""The gradients found so far in one backward pass."""

from collections.abc import Collection, Sequence

from torch import Tensor

from .operands import joined
from .slots import Slot
from .sum_terms import SumTermsTwin


class Gradients:
    """A tensor in here is never changed in place: it may be the caller's."""

    def __init__(self, wanted: Collection[Slot]) -> None:
        self.wanted = wanted
        self.found: dict[Slot, Sequence[Tensor]] = {}  # pieces that lie side by side, joined only on demand
        self.terms: dict[Slot, list[Tensor]] = {}

    def wants(self, slot: Slot | None) -> bool:
        return slot in self.wanted

    def add(self, slot: Slot | None, grad: Tensor | None) -> None:
        if grad is not None:
            self.add_pieces(slot, [grad])

    def add_pieces(self, slot: Slot | None, pieces: Sequence[Tensor]) -> None:
        if slot is not None and slot in self.wanted:
            self.found[slot] = [joined(self.found[slot]) + joined(pieces)] if slot in self.found else pieces

    def add_terms(self, slot: Slot | None, stack: Tensor | None) -> None:
        """For a plan's input. `sum_terms` sums the stack over its first axis."""
        if stack is not None and slot is not None and slot in self.wanted:
            self.terms.setdefault(slot, []).append(stack)

    def sum_terms(self, backend: SumTermsTwin) -> None:
        if self.terms:
            for slot, total in zip(self.terms, backend.sum_terms(list(self.terms.values())), strict=True):
                self.add(slot, total)

    def take(self, slot: Slot) -> Tensor | None:
        return joined(self.found.pop(slot)) if slot in self.found else None
