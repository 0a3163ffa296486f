"""An adapter as one Triton launch while its bottleneck fits on chip, and else as two."""

import torch
from torch import Tensor

from ...calls.adapter import AdapterCall, AdapterGrads, AdapterState, adapter_parameter_grads
from ...calls.operands import as_rows, plus, summed
from ...kernels.bottleneck import Bottleneck, bottleneck_backward, bottleneck_forward
from ...kernels.gemm import gemm
from ...kernels.tiles import bottleneck_tiles


def _bottleneck(call: AdapterCall[Tensor]) -> Bottleneck:
    down, up = call.down.to(call.dtype), summed(call.ups).to(call.dtype)
    return Bottleneck(down, up, call.down_bias, call.up_bias, call.scale, call.activation)


def _joined(addend: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    """The addend if the kernel can add it. Under autocast it is wider than the kernel's output."""
    return as_rows(addend) if addend is not None and addend.dtype == dtype else None


class TritonAdapter:
    def adapter(self, call: AdapterCall[Tensor], save: bool) -> tuple[Tensor, AdapterState]:
        x, layer, residual = as_rows(call.x).to(call.dtype), _bottleneck(call), _joined(call.residual, call.dtype)
        tiles = bottleneck_tiles(x.dtype, x.shape[1], len(layer.down), call.activation)
        saves_pre = save and call.activation == "gelu"
        state = AdapterState(
            *(x.new_empty((len(x), len(layer.down) * used)) for used in (save or not tiles, saves_pre))
        )
        y, pre = torch.empty_like(call.x, dtype=call.dtype), state.pre if saves_pre else None
        if tiles is not None:
            bottleneck_forward(layer, tiles, x, residual, pre, state.hidden if save else None, y)
        else:
            gemm(state.hidden, x, layer.down.T, bias=call.down_bias, activation=call.activation, pre=pre)
            gemm(as_rows(y), state.hidden, layer.up.T, bias=call.up_bias, scale=call.scale, addend=residual)
        return plus(y, call.residual if residual is None else None).to(call.out_dtype), state

    def adapter_backward(
        self,
        call: AdapterCall[Tensor],
        state: AdapterState,
        dy: Tensor,
        addend: Tensor | None,
        wanted: AdapterGrads[bool],
    ) -> AdapterGrads[Tensor | None]:
        dy, layer, joined = as_rows(dy).to(call.dtype), _bottleneck(call), _joined(addend, call.dtype)
        dpre, dx = torch.empty_like(state.hidden), torch.empty_like(call.x, dtype=call.dtype) if wanted.x else None
        pre = state.pre if call.activation == "gelu" else state.hidden
        tiles = bottleneck_tiles(dy.dtype, dy.shape[1], len(layer.down), call.activation)
        if tiles is not None:
            bottleneck_backward(layer, tiles, dy, joined, pre, dpre, dx)
        else:
            gemm(dpre, dy, layer.up, scale=call.scale, activation=call.activation, backward=True, pre=pre)
            if dx is not None:
                gemm(as_rows(dx), dpre, layer.down, addend=joined)
        dx = None if dx is None else plus(dx, addend if joined is None else None)
        return adapter_parameter_grads(call, state.hidden, dy, dpre, wanted, dx)
