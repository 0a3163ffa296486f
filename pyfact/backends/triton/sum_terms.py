"""The terms of all factors' gradients in a node, summed in one launch."""

from collections.abc import Sequence

from torch import Tensor

from ...kernels.sum_terms import sum_terms


class TritonSumTerms:
    def sum_terms(self, groups: Sequence[Sequence[Tensor]]) -> Sequence[Tensor]:
        return sum_terms(groups)
