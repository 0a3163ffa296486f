"""The three FacT formats as linear layers."""

import torch
from torch import Tensor

from .. import backends
from ..kernels.calls import ceil_div
from ..reference import tucker_core
from . import checks
from .factored import Update, draw_mask, factored_linear, mask_width


def _slices(weight: Tensor, block: int) -> tuple[int, int]:
    return ceil_div(weight.shape[0], block), ceil_div(weight.shape[1], block)


def check_shared_factors(weight: Tensor, u: Tensor, core: Tensor, v: Tensor, p: Tensor | None = None) -> None:
    """TT's shapes, or with `p` Tucker's."""
    checks.check_shape("weight", weight, ("out", "in"))
    checks.check_shape("u", u, ("d", "rank"))
    checks.check_shape("v", v, (u.shape[0], "rank"), " to match u")
    slices, ranks = _slices(weight, u.shape[0]), (u.shape[1], v.shape[1])
    if p is None:
        checks.check_shape("core", core, (*slices, *ranks), " (the weight's blocks, then the ranks of u and v)")
    else:
        checks.check_shape("core", core, ("rank", *ranks), " to match the ranks of u and v")
        checks.check_shape("p", p, (*slices, core.shape[0]), " (the weight's blocks, then the core's first rank)")
        checks.check_count("rank", core.shape[0], checks.MAX_RANK)
    for rank in ranks:
        checks.check_count("rank", rank, checks.MAX_RANK)


def _check_layer(
    x: Tensor, weight: Tensor, bias: Tensor | None, factors: dict[str, Tensor | None], scale: float, dropout: float
) -> torch.dtype:
    checks.check_tensors(x=x, weight=weight, bias=bias, **factors)
    checks.check_shape("weight", weight, ("out", "in"))
    checks.check_width(x, weight.shape[1], "weight")
    checks.check_shape("bias", bias, weight.shape[:1], " to match weight")
    checks.check_number("scale", scale)
    checks.check_dropout(dropout)
    return checks.compute_dtype("x", x, {"weight": weight, "bias": bias}, factors)


def matrix_batch_update(u: Tensor, v: Tensor) -> Update:
    """For one row or one column of blocks, where the slices' rank spaces simply lie side by side."""
    if u.shape[1] == 1:
        return Update(u[:, 0].transpose(0, 1).flatten(1), None, v[:, 0])
    return Update(u[0], None, v[0].transpose(0, 1).flatten(1))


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
    dtype = _check_layer(x, weight, bias, {"u": u, "core": core, "v": v}, scale, dropout)
    check_shared_factors(weight, u, core, v)
    backend = backends.choose("tt_linear", backend, x.device, dtype)
    return _linear(x, weight, bias, Update(u, core, v), scale, dropout, training, dtype, backend)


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
    dtype = _check_layer(x, weight, bias, {"u": u, "core": core, "v": v, "p": p}, scale, dropout)
    check_shared_factors(weight, u, core, v, p)
    backend = backends.choose("tucker_linear", backend, x.device, dtype)
    return _linear(x, weight, bias, Update(u, tucker_core(core, p), v), scale, dropout, training, dtype, backend)


def _linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    update: Update,
    scale: float,
    dropout: float,
    training: bool,
    dtype: torch.dtype,
    backend: str,
) -> Tensor:
    keep = draw_mask(x, mask_width(update, weight.shape[0]), dropout, training)
    return factored_linear(
        x, [weight], [bias], update, keep=keep, dropout=dropout, scale=scale, dtype=dtype, backend=backend
    )[0]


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
    dtype = _check_layer(x, weight, bias, {"u": u, "v": v}, scale, dropout)
    checks.check_shape("u", u, ("B", "A", "d", "rank"))
    block, rank = u.shape[2:]
    out_blocks, in_blocks = _slices(weight, block)
    checks.check_shape("u", u, (out_blocks, in_blocks, block, rank), " to match the weight's blocks")
    checks.check_shape("v", v, u.shape, " to match u")
    checks.check_count("rank", rank, checks.MAX_RANK)
    backend = backends.choose("matrix_batch_linear", backend, x.device, dtype)
    if out_blocks == 1 or in_blocks == 1:
        return _linear(x, weight, bias, matrix_batch_update(u, v), scale, dropout, training, dtype, backend)

    # No transformer layer is a grid of blocks, so that case is served one row of blocks at a time.
    keep, bands = draw_mask(x, out_blocks * in_blocks * rank, dropout, training), []
    for b in range(out_blocks):
        rows = slice(b * block, (b + 1) * block)
        bands += factored_linear(
            x,
            [weight[rows]],
            [bias if bias is None else bias[rows]],
            matrix_batch_update(u[b : b + 1], v[b : b + 1]),
            keep=keep if keep is None else keep.chunk(out_blocks, 1)[b],
            dropout=dropout,
            scale=scale,
            dtype=dtype,
            backend=backend,
        )
    return torch.cat(bands, -1)
