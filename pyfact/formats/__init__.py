"""The ways in which FacT factors the updates. A format is one module here, with a line in FORMATS."""

from .base import Format, as_pair
from .lora import Lora
from .matrix_batch import MatrixBatch
from .tt import TensorTrain
from .tucker import Tucker

FORMATS: dict[str, Format] = {"tt": TensorTrain(), "tucker": Tucker(), "matrix_batch": MatrixBatch(), "lora": Lora()}

__all__ = ["FORMATS", "Format", "as_pair"]
