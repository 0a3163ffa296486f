"""A dense weight with its update, in one launch."""

from torch import Tensor

from ...calls.dense_weight import DenseWeightCall
from ...kernels.dense_weight import dense_weight


class TritonDenseWeight:
    def dense_weight(self, call: DenseWeightCall[Tensor]) -> Tensor:
        return dense_weight(*call)
