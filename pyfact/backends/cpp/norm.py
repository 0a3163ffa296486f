"""A norm is a linear's prologue on its own."""

import torch
from torch import Tensor

from ...calls.neighbours import Prologue
from ...calls.norm import NormCall
from ...calls.operands import rows_in
from . import extension as c
from .extension import kernels, matrix, maybe
from .gemm import Multiplier
from .neighbours import prologue_of, written_to


class CppNorm(Multiplier):
    def _through(self, prologue: c.Prologue, dz: Tensor, addend: Tensor | None, dx: Tensor) -> Tensor:
        kernels.input_backward(
            self.machine, prologue, None, dz=matrix(dz), dt=None, addend=maybe(addend), dx=matrix(dx), ddown=None
        )
        return dx

    def norm(self, call: NormCall[Tensor]) -> tuple[Tensor, Tensor]:
        y = torch.empty_like(call.x, dtype=call.out_dtype)
        stats = y.new_empty((rows_in(y), 2), dtype=torch.float32)
        kernels.input_forward(self.machine, prologue_of(call.x, Prologue(call.norm), stats), None, written_to(y))
        return y, stats

    def norm_backward(self, call: NormCall[Tensor], stats: Tensor, dy: Tensor, addend: Tensor | None) -> Tensor:
        return self._through(prologue_of(call.x, Prologue(call.norm), stats), dy, addend, torch.empty_like(call.x))
