"""The compiled module, and the records that it takes. csrc/bind/ reads them field for field."""

import importlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from ...calls.operands import Band

BUILD_ERROR = Path(__file__).parents[2] / "build_error.txt"


def _why_missing(error: ImportError) -> str:
    advice = "reinstall with OpenMP and GCC 11 or clang 12, or newer"
    if not BUILD_ERROR.exists():
        return f"the extension is not built ({error}); {advice}"
    lines = BUILD_ERROR.read_text(errors="replace").splitlines()
    causes = [line for line in lines if "error" in line.lower() or "not found" in line] or lines or ["no output"]
    return f"the extension is not built, as the build failed with `{causes[0].strip()}` (see {BUILD_ERROR}); {advice}"


try:
    kernels = importlib.import_module("pyfact._C")
except ImportError as error:
    raise ImportError(_why_missing(error)) from error

TYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2, torch.bool: 3, torch.int8: 4}

# address, type, rows, columns, row stride, column stride. It does not keep the tensor alive.
Matrix = tuple[int, int, int, int, int, int]


def matrix(tensor: Tensor) -> Matrix:
    """A tensor of two dimensions with any strides, or a contiguous one of any shape as its rows."""
    kind, shape = TYPES.get(tensor.dtype), tensor.shape
    if kind is None or not tensor.is_cpu:
        raise ValueError(f"the C++ kernels take no {tensor.dtype} tensor on {tensor.device}")
    address = tensor.data_ptr()
    if not address and tensor.numel():
        raise ValueError("the C++ kernels were given a tensor that holds no memory")
    if len(shape) == 2:
        row_stride, column_stride = tensor.stride()
        return address, kind, shape[0], shape[1], row_stride, column_stride
    if not tensor.is_contiguous():
        raise ValueError("the C++ kernels take contiguous activations")
    return address, kind, tensor.numel() // shape[-1], shape[-1], shape[-1], 1


def maybe(tensor: Tensor | None) -> Matrix | None:
    return None if tensor is None else matrix(tensor)


class Machine(NamedTuple):
    level: str
    threads: int


class Prologue(NamedTuple):
    x: Matrix
    norm_weight: Matrix | None
    norm_bias: Matrix | None
    eps: float
    stats: Matrix | None
    activation: int
    gated: bool
    rms: bool


class Rounding(NamedTuple):
    """values * scales = (these columns of a wide array, rotated) * gain"""

    column: int
    width: int
    gain: Matrix | None
    values: Matrix
    scales: Matrix


class GemmInput(NamedTuple):
    """Where a prologue's output goes, once it has this type."""

    type: int
    z: Matrix | None = None
    rounding: Rounding | None = None


class Scales(NamedTuple):
    """Of a term in int8. `width` is its number of columns without their padding."""

    rows: Matrix
    columns: Matrix | None
    width: int


class Scaling(NamedTuple):
    factor: float
    gain: Matrix | None = None
    keep: Matrix | None = None
    sample_gain: Matrix | None = None


class Side(NamedTuple):
    factor: Matrix
    block: int
    bands: Sequence[Band]


class Update(NamedTuple):
    down: Side
    up: Side
    core: Matrix | None
    keep: Matrix | None
    scale: float
    t: Matrix | None
    h: Matrix


class Epilogue(NamedTuple):
    """out = residual + scaling * (start + the products + bias)"""

    start: Matrix | None = None
    bias: Matrix | None = None
    scaling: Scaling | None = None
    residual: Matrix | None = None


class Gathered(NamedTuple):
    directory: int  # its address
    runs: int
    rows_per_share: int
    site_limit: int
    sites: Sequence[tuple[int, int]]
    t: Matrix


class Mask(NamedTuple):
    first: Matrix  # of the first sample and head
    batch_stride: int
    head_stride: int


class Ranges(NamedTuple):
    address: int  # of contiguous int32
    samples: int
    queries: int


class Rotary(NamedTuple):
    qkv: Matrix | None
    heads: int
    key_heads: int
    cos: Matrix | None
    sin: Matrix | None
    norms: Sequence[tuple[Matrix, float]]  # the weight and eps of q's and of k's
    interleaved: bool


class Attention(NamedTuple):
    q: Matrix
    k: Matrix
    v: Matrix
    batch: int
    heads: int
    key_heads: int
    queries: int
    scale: float
    cap: float
    causal: bool
    ranges: Ranges | None
    mask: Mask | None
    keep: Matrix | None
    keep_scale: float


class Pfa(NamedTuple):
    tokens: int
    frames: Matrix
    keys: Matrix
    text: Matrix
    mask: Matrix | None
    inverse_temperature: float
    mean: bool
    weights: Matrix
