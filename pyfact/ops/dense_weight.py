"""The dense weight with its FacT update rebuilt and added."""

from collections.abc import Mapping

import torch
from torch import Tensor

from .. import backends, checks
from ..calls.dense_weight import DenseWeightCall
from ..calls.operands import joined
from ..calls.updates import Update
from ..executor import run
from ..formats import FORMATS, as_pair
from ..numerics import sum_dtype
from .fact import check_shared_factors


def add_updates(weight: Tensor, updates: list[Update[Tensor]], scale: float, backend: str) -> Tensor:
    """The weight with a format's updates added, summed in at least fp32."""
    (down, cores, up), wide = updates[0], sum_dtype(weight.dtype)
    if cores:
        core = joined(cores, 0)
        return run(DenseWeightCall(weight, down.to(wide), core.to(wide), up.to(wide), float(scale)), backend)[0]
    with torch.autocast(weight.device.type, enabled=False):
        left, right = as_pair(updates, weight.shape[0], weight.shape[1])
        return torch.addmm(weight.to(wide), left.to(wide), right.to(wide), alpha=scale).to(weight.dtype)


def _rebuild(name: str, weight: Tensor, factors: Mapping[str, Tensor], scale: float, backend: str | None) -> Tensor:
    checks.check_tensors(weight=weight, **factors)
    check_shared_factors(weight, **factors)
    checks.check_number("scale", scale)
    checks.compute_dtype("weight", weight, {}, factors)
    backend = backends.choose(f"{name}_weight", backend, weight.device, weight.dtype)
    return add_updates(weight, FORMATS[name].updates([factors]), scale, backend)


def tt_weight(
    weight: Tensor, u: Tensor, core: Tensor, v: Tensor, *, scale: float = 1.0, backend: str | None = None
) -> Tensor:
    """The weight with which `F.linear` equals `tt_linear`, summed in fp32 in one pass."""
    return _rebuild("tt", weight, {"u": u, "core": core, "v": v}, scale, backend)


def tucker_weight(
    weight: Tensor, u: Tensor, core: Tensor, v: Tensor, p: Tensor, *, scale: float = 1.0, backend: str | None = None
) -> Tensor:
    """The weight with which `F.linear` equals `tucker_linear`, summed in fp32 in one pass."""
    return _rebuild("tucker", weight, {"u": u, "core": core, "v": v, "p": p}, scale, backend)
