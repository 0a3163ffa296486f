"""Frame-aware attention, which reads the frames once in each direction."""

import torch
from torch import Tensor

from ...calls.operands import buffer_if
from ...calls.pfa import PfaCall, PfaGrads
from ...numerics import sum_dtype
from . import extension as c
from .extension import kernels, matrix, maybe
from .gemm import Multiplier


def _cls_rows(frames: Tensor) -> Tensor:
    return frames.flatten(0, 1)[:, 0]


def _pfa(call: PfaCall[Tensor], weights: Tensor) -> c.Pfa:
    keys = _cls_rows(call.frames) if call.keys is None else call.keys
    mask = None if call.mask is None else call.mask.view(1, call.mask.numel())
    operands = matrix(call.frames), matrix(keys), matrix(call.text), maybe(mask)
    return c.Pfa(call.frames.shape[2], *operands, 1 / call.temperature, call.mean, matrix(weights))


class CppPfa(Multiplier):
    def pfa(self, call: PfaCall[Tensor]) -> tuple[Tensor, Tensor]:
        out = torch.empty_like(call.frames)
        weights = out.new_empty(out.shape[:2], dtype=sum_dtype(out.dtype))
        kernels.pfa_forward(self.machine, _pfa(call, weights), matrix(out))
        return out, weights

    def pfa_backward(
        self, call: PfaCall[Tensor], weights: Tensor, dout: Tensor, dweights: Tensor, wanted: PfaGrads[bool]
    ) -> PfaGrads[Tensor | None]:
        dframes = buffer_if(wanted.frames, call.frames)
        dtext = torch.empty_like(call.text, dtype=torch.float32) if wanted.text else None
        dkeys = torch.zeros_like(call.keys) if wanted.keys and call.keys is not None else None
        scored = _cls_rows(dframes) if call.keys is None and dframes is not None else dkeys
        kernels.pfa_backward(self.machine, _pfa(call, weights), *map(maybe, (dout, dweights, dframes, scored, dtext)))
        return PfaGrads(dframes, dtext, dkeys)
