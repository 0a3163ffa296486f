"""UniAdapter's bottleneck."""

from collections.abc import Sequence
from typing import Generic, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..numerics import sum_dtype
from .gradients import Gradients
from .neighbours import activation_backward
from .operands import T, as_rows, in_dtype, plus, summed, working_dtype
from .slots import Slot
from .step import Step


class AdapterCall(NamedTuple, Generic[T]):
    """y = residual + scale * (act(x down^T + down_bias) (sum of ups)^T + up_bias)"""

    x: T
    down: T
    ups: tuple[T, ...]
    down_bias: T | None
    up_bias: T | None
    residual: T | None
    scale: float
    activation: str
    dtype: torch.dtype
    out_dtype: torch.dtype


class AdapterState(NamedTuple):
    hidden: Tensor
    pre: Tensor  # of width 0 for ReLU, whose slope shows in `hidden`


class AdapterGrads(NamedTuple, Generic[T]):
    x: T
    down: T
    up: T
    down_bias: T
    up_bias: T


def adapter_parameter_grads(
    call: AdapterCall[Tensor], hidden: Tensor, dy: Tensor, dpre: Tensor, wanted: AdapterGrads[bool], dx: Tensor | None
) -> AdapterGrads[Tensor | None]:
    """From [rows, width] arrays of one dtype."""
    wide = sum_dtype(dy.dtype)
    return AdapterGrads(
        dx,
        dpre.T @ as_rows(call.x).to(dy.dtype) if wanted.down else None,
        dy.new_empty(call.ups[0].shape).addmm_(dy.T, hidden, beta=0, alpha=call.scale) if wanted.up else None,
        dpre.sum(0, dtype=wide) if wanted.down_bias else None,
        dy.sum(0, dtype=wide).mul_(call.scale) if wanted.up_bias else None,
    )


class AdapterTwin:
    def adapter(self, call: AdapterCall[Tensor], save: bool) -> tuple[Tensor, AdapterState]:
        dtype = working_dtype(call.dtype, call.x)
        pre = F.linear(as_rows(call.x).to(dtype), call.down.to(dtype), in_dtype(call.down_bias, dtype))
        hidden, up = F.gelu(pre) if call.activation == "gelu" else pre.relu_(), summed(call.ups).to(dtype)
        if call.residual is not None and call.residual.dtype == dtype and call.up_bias is None:
            y = torch.addmm(as_rows(call.residual), hidden, up.T, alpha=call.scale).view(call.x.shape)
        else:
            y = plus(
                F.linear(hidden, up, in_dtype(call.up_bias, dtype)).mul_(call.scale).view(call.x.shape), call.residual
            )
        kept = pre if call.activation == "gelu" else pre.new_empty((pre.shape[0], 0))
        return y.to(call.out_dtype), AdapterState(hidden.to(call.dtype), kept.to(call.dtype))

    def adapter_backward(
        self,
        call: AdapterCall[Tensor],
        state: AdapterState,
        dy: Tensor,
        addend: Tensor | None,
        wanted: AdapterGrads[bool],
    ) -> AdapterGrads[Tensor | None]:
        dtype = working_dtype(call.dtype, dy)
        dy, hidden, dx = as_rows(dy).to(dtype), state.hidden.to(dtype), None
        dhidden = torch.empty_like(hidden).addmm_(dy, summed(call.ups).to(dtype), beta=0, alpha=call.scale)
        dpre = activation_backward(
            dhidden, state.pre.to(dtype) if call.activation == "gelu" else hidden, call.activation
        )
        if wanted.x and addend is not None and addend.dtype == dtype:
            dx = torch.addmm(as_rows(addend), dpre, call.down.to(dtype)).view(call.x.shape)
        elif wanted.x:
            dx = plus((dpre @ call.down.to(dtype)).view(call.x.shape), addend)
        return adapter_parameter_grads(call, hidden, dy, dpre, wanted, dx)


class AdapterStep(Step[AdapterCall[Slot], AdapterCall[Tensor], AdapterTwin]):
    state = len(AdapterState._fields)

    def forward(self, backend: AdapterTwin, call: AdapterCall[Tensor], save: bool) -> Sequence[Tensor]:
        y, state = backend.adapter(call, save)
        return y, *state

    def backward(
        self, backend: AdapterTwin, call: AdapterCall[Tensor], results: Sequence[Tensor], grads: Gradients
    ) -> None:
        named, dy = self.call, self.upstream(grads)
        slots = AdapterGrads[Sequence[Slot | None]](
            [named.x], [named.down], named.ups, [named.down_bias], [named.up_bias]
        )
        wanted = AdapterGrads(*(any(map(grads.wants, group)) for group in slots))
        if any(wanted):
            found = backend.adapter_backward(call, AdapterState(*results[1:]), dy, grads.take(named.x), wanted)
            for group, grad in zip(slots, found, strict=True):
                for slot in group:
                    grads.add(slot, grad)
