"""The Triton back end. A variant pins FacT's GEMM to "fused" or "cublas"; left empty, stored measurements decide.

What has no kernel here, such as a norm on its own or a linear without an update, runs as in the reference.
"""

import torch
from torch import Tensor

from ...kernels.dense_weight import dense_weight
from ...kernels.primitives import INTERPRETED
from ..calls import (
    AdapterCall,
    AdapterGrads,
    AdapterState,
    DenseWeightCall,
    LinearCall,
    LinearGrads,
    LinearState,
    PfaCall,
    PfaGrads,
)
from ..reference import Reference
from . import adapter, linear, pfa


class Triton(Reference):
    def __init__(self, variant: str) -> None:
        self.variant = variant

    def linear(self, call: LinearCall[Tensor]) -> tuple[Tensor, LinearState]:
        return super().linear(call) if call.adaptation is None else linear.forward(call, self.variant)

    def linear_backward(
        self, call: LinearCall[Tensor], state: LinearState, dy: Tensor, addend: Tensor | None, wanted: LinearGrads[bool]
    ) -> LinearGrads[Tensor | None]:
        if call.adaptation is None:
            return super().linear_backward(call, state, dy, addend, wanted)
        return linear.backward(call, state, dy, addend, wanted, self.variant)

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
        return None
    if device.type != "cuda":
        return f"it takes CUDA tensors, or CPU tensors under TRITON_INTERPRET=1, and these are on {device}"
    if torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0):
        return "it needs an NVIDIA GPU of compute capability 8.0 or newer"
    return None


def create(variant: str) -> Triton:
    return Triton(variant)
