"""The sum of the terms that the linears of a node leave for each factor's gradient."""

from collections.abc import Sequence

from torch import Tensor

from .operands import summed


class SumTermsTwin:
    def sum_terms(self, groups: Sequence[Sequence[Tensor]]) -> Sequence[Tensor]:
        """Each group's stacks, summed over their first axis and with each other."""
        return [summed([stack[0] if len(stack) == 1 else stack.sum(0) for stack in group]) for group in groups]
