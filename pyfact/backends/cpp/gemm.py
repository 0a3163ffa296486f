"""The SIMD level, the choice of GEMM, and the one sum that every op's products go through."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ... import processor
from ...calls.operands import as_rows
from . import extension as c
from .extension import kernels, matrix, maybe

LEVELS: list[str] = kernels.supported_levels()  # the widest comes last


DTYPES = (torch.float32, torch.bfloat16, torch.float16)


class GemmRule(NamedTuple):
    """Where our GEMM is the faster. None stands for any."""

    level: str
    cpu_kind: str | None
    dtype: torch.dtype | None


# docs/kernels.md gives the basis of each row. A CPU on which ours was never timed gets the library's.
OWN_GEMM = (
    GemmRule(level="amx", cpu_kind=None, dtype=torch.bfloat16),
    GemmRule(level="avx512", cpu_kind=None, dtype=torch.float32),
    GemmRule(level="avx2", cpu_kind="amd", dtype=None),
)


def own_gemm_is_faster(dtype: torch.dtype) -> bool:
    """It always is for a dtype that torch would emulate."""
    return not processor.is_native(dtype) or any(
        rule.level in LEVELS and rule.cpu_kind in (None, kernels.cpu_kind()) and rule.dtype in (None, dtype)
        for rule in OWN_GEMM
    )


class Term(NamedTuple):
    """a b, added to the output's columns from `column` on."""

    a: Tensor
    b: Tensor
    column: int = 0
    scales: c.Scales | None = None  # of operands in int8


def with_a_unit_stride(tensor: Tensor) -> Tensor:
    return tensor if 1 in tensor.stride() else tensor.contiguous()


def _library_product(out: Tensor, products: Sequence[Term], dtype: torch.dtype) -> Tensor:
    total = as_rows(out if out.dtype == dtype else torch.empty_like(out, dtype=dtype))
    for index, (a, b, column, _) in enumerate(products):
        adds = index > 0 and column == products[index - 1].column
        total.narrow(1, column, b.shape[1]).addmm_(a.to(dtype), b.to(dtype), beta=int(adds))
    return total


class Multiplier:
    """What the kernels of every op build on."""

    def __init__(self, variant: str) -> None:
        self.level = variant if variant in LEVELS else LEVELS[-1]
        self.own_gemm = {dtype: variant in LEVELS or (not variant and own_gemm_is_faster(dtype)) for dtype in DTYPES}
        # On Intel, MKL is as quick at those.
        self.own_gemm_on_few_rows = variant in LEVELS or kernels.cpu_kind() == "amd"

    @property
    def machine(self) -> c.Machine:
        # A new Python thread would ignore torch.set_num_threads if OpenMP were left to choose.
        return c.Machine(self.level, torch.get_num_threads())

    def gemm(
        self,
        out: Tensor,
        products: Sequence[Term],
        dtype: torch.dtype,
        *,
        low_rank: tuple[c.Matrix, c.Side] | None = None,
        gathered: c.Gathered | None = None,
        bias: Tensor | None = None,
        scaling: c.Scaling | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        """out = residual + scaling * (products + low rank + gathered updates + bias)

        A product in int8 is always ours.
        """
        start = None
        if products and not self.own_gemm[dtype] and products[0].scales is None:
            start, products = _library_product(out, products, dtype), []
            if out.dtype == dtype and all(extra is None for extra in (low_rank, gathered, bias, scaling, residual)):
                return out
        operands = [(with_a_unit_stride(a), with_a_unit_stride(b), at, scales) for a, b, at, scales in products]
        terms = [(matrix(a), matrix(b), column, scales) for a, b, column, scales in operands]
        epilogue = c.Epilogue(maybe(start), maybe(bias), scaling, maybe(residual))
        kernels.gemm(self.machine, matrix(out), terms, low_rank, epilogue, dtype == torch.bfloat16, gathered)
        return out
