"""The dense weight with its FacT update rebuilt and added."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import backends
from ..kernels.calls import sum_dtype
from ..reference import tucker_core
from . import checks
from .fact import check_shared_factors
from .registry import dense, register


def _kernel(weight: Tensor, u: Tensor, core: Tensor, v: Tensor, scale: float, backend: str) -> Tensor:
    return backends.launch(
        backend, "dense_weight", weight.device, *map(dense, (weight, u, core, v)), scale
    ).contiguous()


dense_weight = register(
    "dense_weight(Tensor weight, Tensor u, Tensor core, Tensor v, float scale, str backend) -> Tensor",
    _kernel,
    lambda weight, *_: weight.new_empty(weight.shape),
)


class _DenseWeight(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, u: Tensor, core: Tensor, v: Tensor, scale: float, backend: str) -> Tensor:
        ctx.scale = scale
        ctx.save_for_backward(u, core, v)
        return dense_weight(weight, u, core, v, scale, backend)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        wide, needs = sum_dtype(grad.dtype), ctx.needs_input_grad
        u, core, v = (factor.to(wide) for factor in ctx.saved_tensors)
        block = u.shape[0]
        padded = F.pad(grad.to(wide) * ctx.scale, (0, -grad.shape[1] % block, 0, -grad.shape[0] % block))
        blocks = padded.reshape(core.shape[0], block, core.shape[1], block).transpose(1, 2)
        du = (blocks.mT @ v @ core.mT).sum((0, 1)) if needs[1] else None
        dcore = (blocks @ u).mT @ v if needs[2] else None
        dv = (blocks @ u @ core).sum((0, 1)) if needs[3] else None
        return grad if needs[0] else None, du, dcore, dv, None, None


def _rebuild(op: str, weight: Tensor, factors: dict[str, Any], scale: float, backend: str | None) -> Tensor:
    checks.check_tensors(weight=weight, **factors)
    check_shared_factors(weight, **factors)
    checks.check_number("scale", scale)
    checks.compute_dtype("weight", weight, {}, factors)
    backend = backends.choose(op, backend, weight.device, weight.dtype)
    core = tucker_core(factors["core"], factors["p"]) if "p" in factors else factors["core"]
    wide = sum_dtype(weight.dtype)
    return _DenseWeight.apply(
        weight, factors["u"].to(wide), core.to(wide), factors["v"].to(wide), float(scale), backend
    )


def tt_weight(
    weight: Tensor, u: Tensor, core: Tensor, v: Tensor, *, scale: float = 1.0, backend: str | None = None
) -> Tensor:
    """The weight with which `F.linear` equals `tt_linear`, summed in fp32 in one pass."""
    return _rebuild("tt_weight", weight, {"u": u, "core": core, "v": v}, scale, backend)


def tucker_weight(
    weight: Tensor, u: Tensor, core: Tensor, v: Tensor, p: Tensor, *, scale: float = 1.0, backend: str | None = None
) -> Tensor:
    """The weight with which `F.linear` equals `tucker_linear`, summed in fp32 in one pass."""
    return _rebuild("tucker_weight", weight, {"u": u, "core": core, "v": v, "p": p}, scale, backend)
