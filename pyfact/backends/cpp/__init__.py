"""The C++ back end. A variant pins the SIMD level and our own GEMM, or, as "library", torch's GEMM."""

import torch

from ...calls import Backend
from .adapter import CppAdapter
from .attention import CppAttention
from .dense_weight import CppDenseWeight
from .gathered import CppGathered
from .gemm import DTYPES, LEVELS
from .linear import CppLinear
from .loss import CppLoss
from .norm import CppNorm
from .pfa import CppPfa
from .rotary import CppRotary


class Cpp(
    CppGathered, CppLinear, CppAdapter, CppNorm, CppAttention, CppRotary, CppPfa, CppDenseWeight, CppLoss, Backend
):
    """Each base is the kernel of the op that its file is named for."""


def why_not(variant: str, device: torch.device, dtype: torch.dtype) -> str | None:
    if device.type != "cpu":
        return f"it takes CPU tensors, and these are on {device}"
    if dtype not in DTYPES:
        return f"it computes in float32, float16 or bfloat16, and this call is in {dtype}"
    if variant not in ("", "library", *LEVELS):
        return f"this CPU has no {variant} (it has {', '.join(LEVELS)})"
    return None


def create(variant: str) -> Cpp:
    return Cpp(variant)
