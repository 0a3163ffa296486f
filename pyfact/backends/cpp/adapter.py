"""An adapter as two GEMMs with fused epilogues."""

import torch
from torch import Tensor

from ...calls.adapter import AdapterCall, AdapterGrads, AdapterState
from ...calls.neighbours import Prologue
from ...calls.operands import as_rows, buffer_if, summed
from . import extension as c
from .extension import kernels
from .gemm import Term
from .neighbours import prologue_of, written_to
from .norm import CppNorm


class CppAdapter(CppNorm):
    def adapter(self, call: AdapterCall[Tensor], save: bool) -> tuple[Tensor, AdapterState]:
        x, keeps_pre = as_rows(call.x), save and call.activation == "gelu"
        pre = x.new_empty((len(x), len(call.down)), dtype=call.dtype)
        self.gemm(pre, [Term(x, call.down.T)], call.dtype, bias=call.down_bias)
        hidden = torch.empty_like(pre) if keeps_pre else pre
        kernels.input_forward(self.machine, prologue_of(pre, Prologue(None, call.activation)), None, written_to(hidden))
        y = self.gemm(
            torch.empty_like(call.x, dtype=call.out_dtype),
            [Term(hidden, summed(call.ups).T)],
            call.dtype,
            bias=call.up_bias,
            scaling=c.Scaling(call.scale),
            residual=call.residual,
        )
        return y, AdapterState(hidden, pre if keeps_pre else pre.new_empty((len(x), 0)))

    def adapter_backward(
        self,
        call: AdapterCall[Tensor],
        state: AdapterState,
        dy: Tensor,
        addend: Tensor | None,
        wanted: AdapterGrads[bool],
    ) -> AdapterGrads[Tensor | None]:
        dy, dtype, scaling = as_rows(dy), call.dtype, c.Scaling(call.scale)
        dpre = self.gemm(torch.empty_like(state.hidden), [Term(dy, summed(call.ups))], dtype, scaling=scaling)
        pre = state.pre if call.activation == "gelu" else state.hidden
        self._through(prologue_of(pre, Prologue(None, call.activation)), dpre, None, dpre)
        dx, ddown, dup = map(buffer_if, wanted[:3], (call.x, call.down, call.ups[0]))
        if dx is not None:
            self.gemm(dx, [Term(dpre, call.down)], dtype, residual=addend)
        if ddown is not None:
            self.gemm(ddown, [Term(dpre.T, as_rows(call.x))], dtype)
        if dup is not None:
            self.gemm(dup, [Term(dy.T, state.hidden)], dtype, scaling=scaling)
        ddown_bias = dpre.sum(0, dtype=torch.float32) if wanted.down_bias else None
        dup_bias = dy.sum(0, dtype=torch.float32).mul_(call.scale) if wanted.up_bias else None
        return AdapterGrads(dx, ddown, dup, ddown_bias, dup_bias)
