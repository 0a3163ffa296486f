"""The norms of q's and k's heads and rotary positions, in one pass over the rows."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...calls.operands import joined
from ...calls.rotary import RotaryCall
from . import extension as c
from .extension import kernels, matrix, maybe
from .gemm import Multiplier


def _readable(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype in c.TYPES else tensor.float()


def _with_readable_tables(call: RotaryCall[Tensor]) -> RotaryCall[Tensor]:
    norms = tuple(norm._replace(weight=_readable(norm.weight)) for norm in call.norms)
    cos, sin = (None if table is None else _readable(table) for table in (call.cos, call.sin))
    return call._replace(cos=cos, sin=sin, norms=norms)


def _rotary(call: RotaryCall[Tensor], qkv: Tensor | None) -> c.Rotary:
    return c.Rotary(
        qkv=maybe(qkv),
        heads=call.heads,
        key_heads=call.key_heads,
        cos=maybe(call.cos),
        sin=maybe(call.sin),
        norms=[(matrix(norm.weight), norm.eps) for norm in call.norms],
        interleaved=call.interleaved,
    )


class CppRotary(Multiplier):
    def rotary(self, call: RotaryCall[Tensor]) -> Tensor:
        call = _with_readable_tables(call)
        out = torch.empty_like(call.qkv)
        kernels.rotary_forward(self.machine, _rotary(call, call.qkv), matrix(out))
        return out

    def rotary_backward(self, call: RotaryCall[Tensor], pieces: Sequence[Tensor]) -> Tensor:
        call = _with_readable_tables(call)
        dout = joined(pieces)
        dqkv = torch.empty_like(dout)
        rotary = _rotary(call, call.qkv if call.norms else None)
        kernels.rotary_backward(self.machine, rotary, matrix(dout), matrix(dqkv))
        return dqkv
