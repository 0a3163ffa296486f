"""The ways in which FacT factors the updates. A format is one module here, with a line in FORMATS."""

from .base import Format, as_pair, block_diagonal
from .dora import Dora
from .lora import Lora
from .matrix_batch import MatrixBatch
from .tt import TensorTrain
from .tucker import Tucker

FORMATS: dict[str, Format] = {
    "tt": TensorTrain(),
    "tucker": Tucker(),
    "matrix_batch": MatrixBatch(),
    "lora": Lora(),
    "dora": Dora(),
}

__all__ = ["FORMATS", "Dora", "Format", "as_pair", "block_diagonal"]
