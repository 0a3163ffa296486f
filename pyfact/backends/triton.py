"""The Triton back end. `variant` pins FacT's GEMM to "fused" or "cublas"; left empty, stored measurements decide."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..kernels import dense_weight as dense_kernel
from ..kernels import pfa, tuning
from ..kernels.bottleneck import bottleneck_backward, bottleneck_forward
from ..kernels.calls import AdapterCall, FactCall, FactState, PfaCall
from ..kernels.factor_grads import factor_grads
from ..kernels.gemm import LowRank, gemm
from ..kernels.layer_norm import layer_norm_backward
from ..kernels.project import project_gradient, project_input
from ..kernels.tiles import Tiles, bottleneck_tiles, gemm_candidates
from .eager import adapter_parameter_grads


def fused_tiles(out: Tensor, inner: int, factor: Tensor, backward: bool, variant: str) -> Tiles | None:
    """The tiles of the fused GEMM, or None if cuBLAS is to run it."""
    if variant == "cublas":
        return None
    (rows, columns), (block, rank) = out.shape, factor.shape[-2:]
    table = tuning.stored_table(tuning.table_name(out.device))
    stored = table.get(tuning.shape_key(out.dtype, rows, inner, columns, rank, backward))
    if stored is None and variant == "fused":
        return gemm_candidates(out.dtype, (inner, columns, block))[0]
    return stored


def accumulate(
    out: Tensor,
    a: Tensor,
    b: Tensor,
    low_rank: LowRank | None,
    tiles: Tiles | None,
    bias: Tensor | None = None,
    addend: Tensor | None = None,
) -> None:
    """out = a b + low rank + bias + addend, in one launch or as a seed that cuBLAS accumulates onto."""
    if tiles is not None:
        gemm(out, a, b, low_rank=low_rank, bias=bias, addend=addend, tiles=tiles)
        return
    if addend is not out:
        gemm(out, low_rank=low_rank, bias=bias, addend=addend)
    out.addmm_(a, b)


def fact_forward(
    call: FactCall, biases: Sequence[Tensor | None], residual: Tensor | None, variant: str
) -> tuple[list[Tensor], FactState]:
    z, state = project_input(call)
    ys, parts = call.new_outputs(), len(call.weights)
    tiles = fused_tiles(ys[0], z.shape[1], call.up, False, variant)
    for i, (y, h) in enumerate(zip(ys, state.h.chunk(parts, 1), strict=True)):
        up = call.up[i] if parts > 1 and call.up.dim() == 3 else call.up
        accumulate(y, z, call.weights[i].T, LowRank(h, up), tiles, biases[i], residual)
    return ys, state


def fact_backward(
    call: FactCall, state: FactState, dys: Sequence[Tensor], needs: Sequence[bool], variant: str
) -> list[Tensor | None]:
    g, dt = project_gradient(call, dys)
    dx = call.new_rows(call.x.shape[1]) if needs[0] else None
    if dx is not None:
        tiles = fused_tiles(dx, dys[0].shape[1], call.down, True, variant)
        accumulate(dx, dys[0], call.weights[0], LowRank(dt, call.down), tiles)
        for dy, weight in zip(dys[1:], call.weights[1:], strict=True):
            accumulate(dx, dy, weight, None, tiles, addend=dx)
    grads = factor_grads(call, state, dys, g, dt, dx, needs[1:])
    if dx is not None and call.prologue == "layer_norm":
        dx = layer_norm_backward(call.x, dx, call.norm_weight, state.stats)
    return [dx, *grads]


def dense_weight(weight: Tensor, u: Tensor, core: Tensor, v: Tensor, scale: float, variant: str) -> Tensor:
    return dense_kernel.dense_weight(weight, u, core, v, scale)


def adapter_forward(
    call: AdapterCall, residual: Tensor | None, save: bool, variant: str
) -> tuple[Tensor, Tensor, Tensor]:
    residual = call.x if call.add_input else residual
    save_pre = save and call.activation == "gelu"
    tiles = bottleneck_tiles(call.x.dtype, call.x.shape[1], len(call.down), call.activation)
    hidden, pre = call.new_hidden(save or tiles is None), call.new_hidden(save_pre)
    if tiles is not None:
        y = bottleneck_forward(call, tiles, residual, pre if save_pre else None, hidden if save else None)
        return y, hidden, pre
    gemm(hidden, call.x, call.down.T, bias=call.down_bias, activation=call.activation, pre=pre if save_pre else None)
    y = gemm(torch.empty_like(call.x), hidden, call.up.T, bias=call.up_bias, scale=call.scale, addend=residual)
    return y, hidden if save else call.new_hidden(False), pre


def adapter_backward(
    call: AdapterCall, hidden: Tensor, pre: Tensor, dy: Tensor, needs: Sequence[bool], variant: str
) -> list[Tensor | None]:
    dpre, dx = torch.empty_like(hidden), torch.empty_like(dy) if needs[0] else None
    pre = pre if call.activation == "gelu" else hidden
    tiles = bottleneck_tiles(call.x.dtype, call.x.shape[1], len(call.down), call.activation)
    if tiles is not None:
        bottleneck_backward(call, tiles, dy, pre, dpre, dx)
    else:
        gemm(dpre, dy, call.up, scale=call.scale, activation=call.activation, backward=True, pre=pre)
        if dx is not None:
            gemm(dx, dpre, call.down, addend=dy if call.add_input else None)
    return [dx, *adapter_parameter_grads(call, hidden, dy, dpre, needs[1:])]


def pfa_forward(call: PfaCall, variant: str) -> tuple[Tensor, Tensor]:
    return pfa.pfa_forward(call)


def pfa_backward(
    call: PfaCall, weights: Tensor, dout: Tensor, dweights: Tensor, needs: Sequence[bool], variant: str
) -> list[Tensor | None]:
    return pfa.pfa_backward(call, weights, dout, dweights, needs)
