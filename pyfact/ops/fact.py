"""The three FacT formats as linear layers."""

from collections.abc import Mapping

import torch
from torch import Tensor

from .. import backends, checks
from ..calls.operands import Band
from ..executor import run
from ..formats import FORMATS
from ..formats.base import Grid
from ..weights import Weight
from .factored import Strength, lone_call


def check_shared_factors(weight: Tensor, u: Tensor, core: Tensor, v: Tensor, p: Tensor | None = None) -> None:
    """TT's shapes, or with `p` Tucker's."""
    checks.check_shape("weight", weight, ("out", "in"))
    checks.check_shape("u", u, ("d", "rank"))
    checks.check_shape("v", v, (u.shape[0], "rank"), " to match u")
    slices, ranks = Grid.of(weight.shape[0], weight.shape[1], u.shape[0]), (u.shape[1], v.shape[1])
    if p is None:
        checks.check_shape("core", core, (*slices, *ranks), " (the weight's blocks, then the ranks of u and v)")
    else:
        checks.check_shape("core", core, ("rank", *ranks), " to match the ranks of u and v")
        checks.check_shape("p", p, (*slices, core.shape[0]), " (the weight's blocks, then the core's first rank)")
        checks.check_count("rank", core.shape[0], checks.MAX_RANK)
    for rank in ranks:
        checks.check_count("rank", rank, checks.MAX_RANK)


def check_layer(
    x: Tensor, weight: Tensor, bias: Tensor | None, factors: Mapping[str, Tensor], scale: float, dropout: float
) -> torch.dtype:
    checks.check_tensors(x=x, weight=weight, bias=bias, **factors)
    checks.check_shape("weight", weight, ("out", "in"))
    checks.check_width(x, weight.shape[1], "weight")
    checks.check_shape("bias", bias, weight.shape[:1], " to match weight")
    checks.check_number("scale", scale)
    checks.check_dropout(dropout)
    return checks.compute_dtype("x", x, {"weight": weight, "bias": bias}, factors)


def _linear(
    name: str,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    factors: Mapping[str, Tensor],
    *,
    strength: Strength,
    dtype: torch.dtype,
    backend: str | None,
) -> Tensor:
    backend = backends.choose(f"{name}_linear", backend, x.device, dtype)
    updates = FORMATS[name].updates([factors])
    bands = [Band(0, weight.shape[0])]
    call = lone_call(x, Weight(weight), bias, updates, bands=bands, strength=strength, dtype=dtype)
    return run(call, backend)[0]


def tt_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    u: Tensor,
    core: Tensor,
    v: Tensor,
    *,
    scale: float = 1.0,
    dropout: float = 0.0,
    training: bool = False,
    backend: str | None = None,
) -> Tensor:
    """y_b = (x weight^T + bias)_b + scale * dropout(sum_a x_a u core[b, a]) v^T

    The weight is cut into B x A blocks of d x d; u is [d, r1], core [B, A, r1, r2] and v [d, r2].
    """
    factors = {"u": u, "core": core, "v": v}
    dtype = check_layer(x, weight, bias, factors, scale, dropout)
    check_shared_factors(weight, u, core, v)
    strength = Strength(scale, dropout if training else 0.0)
    return _linear("tt", x, weight, bias, factors, strength=strength, dtype=dtype, backend=backend)


def tucker_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    u: Tensor,
    core: Tensor,
    v: Tensor,
    p: Tensor,
    *,
    scale: float = 1.0,
    dropout: float = 0.0,
    training: bool = False,
    backend: str | None = None,
) -> Tensor:
    """`tt_linear` with core[b, a] = sum_t p[b, a, t] core[t]; core is [r0, r1, r2] and p [B, A, r0]."""
    factors = {"u": u, "core": core, "v": v, "p": p}
    dtype = check_layer(x, weight, bias, factors, scale, dropout)
    check_shared_factors(weight, u, core, v, p)
    strength = Strength(scale, dropout if training else 0.0)
    return _linear("tucker", x, weight, bias, factors, strength=strength, dtype=dtype, backend=backend)


def matrix_batch_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    u: Tensor,
    v: Tensor,
    *,
    scale: float = 1.0,
    dropout: float = 0.0,
    training: bool = False,
    backend: str | None = None,
) -> Tensor:
    """y_b = (x weight^T + bias)_b + scale * sum_a dropout(x_a u[b, a]) v[b, a]^T, with u and v [B, A, d, r]."""
    factors = {"u": u, "v": v}
    dtype = check_layer(x, weight, bias, factors, scale, dropout)
    checks.check_shape("u", u, ("B", "A", "d", "rank"))
    block, rank = u.shape[2:]
    out_blocks, in_blocks = Grid.of(weight.shape[0], weight.shape[1], block)
    checks.check_shape("u", u, (out_blocks, in_blocks, block, rank), " to match the weight's blocks")
    checks.check_shape("v", v, u.shape, " to match u")
    checks.check_count("rank", rank, checks.MAX_RANK)
    strength = Strength(scale, dropout if training else 0.0)
    return _linear("matrix_batch", x, weight, bias, factors, strength=strength, dtype=dtype, backend=backend)
