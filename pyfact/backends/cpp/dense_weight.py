"""A dense weight with its update, as one low-rank product."""

import torch
from torch import Tensor

from ...calls.dense_weight import DenseWeightCall
from ...calls.operands import Band
from . import extension as c
from .extension import kernels, matrix
from .gemm import Multiplier


class CppDenseWeight(Multiplier):
    def dense_weight(self, call: DenseWeightCall[Tensor]) -> Tensor:
        weight, (rows, columns) = call.weight.contiguous(), call.weight.shape
        # The rows of v core[b, a]^T, for all b, are the narrow array of a low-rank product with u.
        narrow = (call.v @ call.core.mT).transpose(1, 2).flatten(2).flatten(0, 1)[:rows].contiguous()
        side = c.Side(matrix(call.u), len(call.u), [Band(0, columns)])
        out, epilogue = torch.empty_like(weight), c.Epilogue(scaling=c.Scaling(call.scale), residual=matrix(weight))
        kernels.gemm(self.machine, matrix(out), [], (matrix(narrow), side), epilogue, False)
        return out
