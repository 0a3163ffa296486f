"""The Triton back end. A variant pins FacT's GEMM to "fused" or "cublas"; left empty, stored measurements decide.

Attention that multiplies its scores out has no kernel here, and runs as in the reference.
"""

from collections.abc import Hashable, Sequence
from typing import cast

import torch
from torch import Tensor
from triton.runtime import driver

from ...calls import Backend, Work
from ...kernels import tuning
from ...kernels.primitives import INTERPRETED, dot_precision
from .. import Fault
from .adapter import TritonAdapter
from .dense_weight import TritonDenseWeight
from .gathered import TritonGathered
from .linear import TritonLinear
from .loss import TritonLoss
from .norm import TritonNorm
from .pfa import TritonPfa
from .replay import Audit, replayed
from .rotary import TritonRotary
from .self_check import Checked, failure_on
from .sum_terms import TritonSumTerms


class Triton(
    TritonGathered,
    TritonLinear,
    TritonNorm,
    TritonAdapter,
    TritonRotary,
    TritonPfa,
    TritonDenseWeight,
    TritonLoss,
    TritonSumTerms,
    Backend,
):
    """Each base is the kernel of the op that its file is named for."""

    def run(
        self, key: Hashable, work: Work, arguments: Sequence[Tensor | None], audit: Audit | None = None
    ) -> list[Tensor]:
        assert arguments[0] is not None
        device = arguments[0].device
        settings = dot_precision(torch.float32), tuning.stored_table(tuning.table_name(device)), audit
        return replayed((key, device), settings, work, arguments, audit)


def why_not(variant: str, device: torch.device, dtype: torch.dtype) -> str | None:
    if dtype not in (torch.float32, torch.float16, torch.bfloat16):
        return f"it computes in float32, float16 or bfloat16, and this call is in {dtype}"
    if device.type == "cpu" and INTERPRETED.value:
        return failure_on(device)
    if device.type != "cuda":
        return f"it takes CUDA tensors, or CPU tensors under TRITON_INTERPRET=1, and these are on {device}"
    if torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0):
        return "it needs an NVIDIA GPU of compute capability 8.0 or newer"
    try:
        driver.active.get_current_target()
    except Exception as error:  # what a missing compiler, header or library raises differs by version
        return Fault(f"Triton cannot build its launcher, which needs a C compiler and Python's headers ({error})")
    return failure_on(device)


def create(variant: str) -> Backend:
    return cast(Backend, Checked(Triton(variant)))
