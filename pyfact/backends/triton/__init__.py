"""The Triton back end. A variant pins FacT's GEMM to "fused" or "cublas"; left empty, stored measurements decide.

Attention that multiplies its scores out has no kernel here, and runs as in the reference.
"""

from collections.abc import Hashable, Sequence
from typing import cast

import torch
from torch import Tensor
from triton.runtime import driver

from ...kernels import tuning
from ...kernels.dense_weight import dense_weight
from ...kernels.primitives import INTERPRETED, dot_precision
from ...kernels.product import Product
from ...kernels.sum_terms import sum_terms
from ...kernels.tiles import Tiles, gemm_candidates
from .. import Fault
from ..bank import Gathered
from ..calls import (
    AdapterCall,
    AdapterGrads,
    AdapterState,
    Backend,
    DenseWeightCall,
    LinearCall,
    LinearGrads,
    LinearState,
    NormCall,
    PfaCall,
    PfaGrads,
    Work,
)
from ..reference import Reference
from . import adapter, linear, mixed, pfa
from .replay import Audit, replayed
from .self_check import Checked, failure_on


class Triton(Reference):
    sum_terms = staticmethod(sum_terms)

    def __init__(self, variant: str) -> None:
        self.variant = variant

    def run(
        self, key: Hashable, work: Work, arguments: Sequence[Tensor | None], audit: Audit | None = None
    ) -> list[Tensor]:
        assert arguments[0] is not None
        device = arguments[0].device
        settings = dot_precision(torch.float32), tuning.stored_table(tuning.table_name(device)), audit
        return replayed((key, device), settings, work, arguments, audit)

    def fused_tiles(self, product: Product) -> Tiles | None:
        if self.variant == "cublas":
            return None
        table = tuning.stored_table(tuning.table_name(product.wide.sources[0].device))
        stored, (inner, outer) = tuning.look_up(table, tuning.Shape.of_product(product)), product.layout[:2]
        if stored is None and self.variant == "fused":
            return gemm_candidates(product.dtype, (inner.width, outer.width, outer.block))[0]
        return stored

    def linear(self, call: LinearCall[Tensor], save: bool) -> tuple[Tensor, LinearState]:
        return linear.forward(call, save, self.fused_tiles)

    def linear_backward(
        self,
        call: LinearCall[Tensor],
        state: LinearState,
        dy: Sequence[Tensor],
        addend: Tensor | None,
        wanted: LinearGrads[bool],
    ) -> LinearGrads[Tensor | None]:
        return linear.backward(call, state, dy, addend, wanted, self.fused_tiles)

    def gathered_linear(self, call: LinearCall[Tensor], gathered: Gathered) -> Tensor:
        return linear.gathered_forward(call, gathered, self.fused_tiles)

    def add_gathered(self, y: Tensor, x: Tensor, gathered: Gathered, dtype: torch.dtype) -> None:
        mixed.add(y, x, gathered, dtype)

    def gathered_head(self, out: Tensor, x: Tensor, gathered: Gathered) -> None:
        mixed.head(out, x, gathered)

    def norm(self, call: NormCall[Tensor]) -> tuple[Tensor, Tensor]:
        return linear.norm(call)

    def norm_backward(self, call: NormCall[Tensor], stats: Tensor, dy: Tensor, addend: Tensor | None) -> Tensor:
        return linear.norm_backward(call, stats, dy, addend)

    def adapter(self, call: AdapterCall[Tensor], save: bool) -> tuple[Tensor, AdapterState]:
        return adapter.forward(call, save)

    def adapter_backward(
        self,
        call: AdapterCall[Tensor],
        state: AdapterState,
        dy: Tensor,
        addend: Tensor | None,
        wanted: AdapterGrads[bool],
    ) -> AdapterGrads[Tensor | None]:
        return adapter.backward(call, state, dy, addend, wanted)

    def pfa(self, call: PfaCall[Tensor]) -> tuple[Tensor, Tensor]:
        return pfa.forward(call)

    def pfa_backward(
        self, call: PfaCall[Tensor], weights: Tensor, dout: Tensor, dweights: Tensor, wanted: PfaGrads[bool]
    ) -> PfaGrads[Tensor | None]:
        return pfa.backward(call, weights, dout, dweights, wanted)

    def dense_weight(self, call: DenseWeightCall[Tensor]) -> Tensor:
        return dense_weight(*call)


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
