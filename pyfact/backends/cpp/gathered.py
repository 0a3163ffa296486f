"""Each row's own update: down in one pass with the prologue, and up in the GEMM's epilogue."""

import torch
from torch import Tensor

from ...calls.bank import Gathered
from ...calls.linear import LinearCall, LinearState
from ...calls.neighbours import Prologue
from ...calls.operands import rows_in
from . import extension as c
from .extension import kernels, matrix
from .frozen import forward_product
from .linear import CppLinear
from .neighbours import prologue_of

_IN_FP32 = c.GemmInput(c.TYPES[torch.float32])


def _gathered(gathered: Gathered, t: Tensor) -> c.Gathered:
    mix, sites = gathered
    if not mix.directory.is_cpu or mix.banks[0].values.dtype != torch.float32:
        raise ValueError("the C++ kernels take adapters in fp32 on the CPU")
    per_share = mix.rows_per_share(rows_in(t))
    return c.Gathered(mix.directory.data_ptr(), len(mix.banks), per_share, len(mix.needs), sites, matrix(t))


def _narrow_for(gathered: Gathered, x: Tensor) -> Tensor:
    return x.new_empty((rows_in(x), len(gathered.sites) * gathered.depth), dtype=torch.float32)


class CppGathered(CppLinear):
    def gathered_linear(self, call: LinearCall[Tensor], gathered: Gathered) -> Tensor:
        if not gathered.depth:
            return self.linear(call, False)[0]
        t = _narrow_for(gathered, call.x)
        stats = LinearState.allocate(call).stats
        product, out = forward_product(call)
        described = _gathered(gathered, t)
        kernels.shrink(self.machine, prologue_of(call.x, call.prologue, stats), described, out)
        return self._output(call, product, gathered=described)

    def add_gathered(self, y: Tensor, x: Tensor, gathered: Gathered, dtype: torch.dtype) -> None:
        if gathered.depth:
            t, out, machine = _narrow_for(gathered, x), matrix(y), self.machine
            described = _gathered(gathered, t)
            kernels.shrink(machine, prologue_of(x, Prologue()), described, _IN_FP32)
            kernels.gemm(machine, out, [], None, c.Epilogue(start=out), False, described)

    def gathered_head(self, out: Tensor, x: Tensor, gathered: Gathered) -> None:
        kernels.shrink(self.machine, prologue_of(x, Prologue()), _gathered(gathered, out), _IN_FP32)
