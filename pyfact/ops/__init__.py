"""The fused ops. Each has an eager twin of the same signature in `pyfact.reference`."""

from .adapter import uniadapter
from .dense_weight import tt_weight, tucker_weight
from .fact import matrix_batch_linear, tt_linear, tucker_linear
from .frames import pfa

__all__ = ["matrix_batch_linear", "pfa", "tt_linear", "tt_weight", "tucker_linear", "tucker_weight", "uniadapter"]
