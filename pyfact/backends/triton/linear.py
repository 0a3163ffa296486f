"""A FacT linear as Triton launches around its GEMM."""

from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ...kernels import tuning
from ...kernels.factor_grads import factor_grads
from ...kernels.gemm import LowRank, gemm
from ...kernels.layer_norm import layer_norm_backward
from ...kernels.project import Factored, project_gradient, project_input
from ...kernels.tiles import Tiles, gemm_candidates
from ...numerics import ceil_div
from .. import reference
from ..calls import Band, LinearCall, LinearGrads, LinearState, Prologue, as_rows, side_by_side


def fused_tiles(out: Tensor, inner: int, factor: Tensor, backward: bool, variant: str) -> Tiles | None:
    """The tiles of the fused GEMM, or None if cuBLAS is to run it."""
    if variant == "cublas":
        return None
    (rows, columns), (block, rank) = out.shape, factor.shape[-2:]
    table = tuning.stored_table(tuning.table_name(out.device))
    stored = tuning.look_up(table, tuning.Shape.of(out.dtype, rows, inner, columns, rank, backward))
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


def _kernel_prologue(prologue: Prologue[Tensor]) -> str:
    """Its name in the kernels; "none" if it is left to torch."""
    if prologue.norm is not None:
        return "none" if prologue.norm.bias is None else "layer_norm"
    return "gelu" if prologue.activation == "gelu" and not prologue.gated else "none"


def _factored(call: LinearCall[Tensor], state: LinearState) -> tuple[Factored, LinearState]:
    assert call.adaptation is not None
    (update, _, scale, keep), prologue, x = call.adaptation, _kernel_prologue(call.prologue), call.x
    if prologue == "none":
        x, stats = reference.apply_prologue(x, call.prologue)
        x, state = x.to(call.dtype), state if stats is None else state._replace(stats=stats)
    weight, bias, eps = call.prologue.norm if call.prologue.norm and prologue == "layer_norm" else (None, None, 0.0)
    return Factored(as_rows(x), *update, keep, scale, prologue, weight, bias, eps, *state), state


def _pieces(call: LinearCall[Tensor], h: Tensor) -> Iterator[tuple[Band, Tensor, Tensor | None, LowRank | None]]:
    """The output cut wherever a weight or a band starts or ends; with each piece's weight, bias and update."""
    assert call.adaptation is not None
    up, bands, done = call.adaptation.update.up, dict(call.adaptation.bands), 0
    block, rank = up.shape[-2:]
    for (first, height), weight, bias in zip(side_by_side(call.weights), call.weights, call.biases, strict=True):
        edges = {edge for band in bands.items() for edge in (band[0], sum(band)) if first < edge < first + height}
        cuts = sorted({first, first + height} | edges)
        for start, end in zip(cuts, cuts[1:], strict=False):
            rows, low_rank = slice(start - first, end - first), None
            if start in bands:
                count = ceil_div(end - start, block)
                low_rank = LowRank(
                    h.narrow(1, done * rank, count * rank), up if up.dim() == 2 else up[done : done + count]
                )
                done += count
            yield Band(start, end - start), weight[rows].to(call.dtype), None if bias is None else bias[rows], low_rank


def forward(call: LinearCall[Tensor], variant: str) -> tuple[Tensor, LinearState]:
    factored, state = _factored(call, LinearState.allocate(call))
    z = project_input(factored)
    y = z.new_empty((*call.x.shape[:-1], sum(len(weight) for weight in call.weights)))
    # Under autocast the residual stream is wider than the kernel's output.
    joined = call.residual if call.scaling is None and call.out_dtype == call.dtype else None
    for band, weight, bias, low_rank in _pieces(call, state.h):
        out, residual = band.of(as_rows(y)), None if joined is None else band.of(as_rows(joined))
        accumulate(
            out, z, weight.T, low_rank, fused_tiles(out, z.shape[1], factored.up, False, variant), bias, residual
        )
    if joined is None:
        y = reference.plus(reference.apply_scaling(y, call.scaling), call.residual)
    return y.to(call.out_dtype), state


def _in_whole_blocks(dy: Tensor, bands: Sequence[Band], block: int) -> Tensor:
    """The bands' columns, laid out so that each starts a block."""
    ends = [0, *(start + width for start, width in bands)]
    if ends[-1] == dy.shape[1] and all(
        b.start == end and end % block == 0 for b, end in zip(bands, ends, strict=False)
    ):
        return dy
    return torch.cat([F.pad(band.of(dy), (0, -band.width % block)) for band in bands], 1)


def backward(
    call: LinearCall[Tensor],
    state: LinearState,
    dy: Tensor,
    addend: Tensor | None,
    wanted: LinearGrads[bool],
    variant: str,
) -> LinearGrads[Tensor | None]:
    assert call.adaptation is not None
    factored, dy = _factored(call, state)[0], as_rows(reference.apply_scaling(dy, call.scaling).to(call.dtype))
    adapted = _in_whole_blocks(dy, call.adaptation.bands, factored.block)
    g, dt = project_gradient(factored, adapted)
    dz = torch.empty_like(factored.x, dtype=call.dtype) if wanted.x else None
    for band, weight in zip(side_by_side(call.weights), call.weights, strict=True):
        if dz is not None:
            low_rank, so_far = (None, dz) if band.start else (LowRank(dt, factored.down), None)
            tiles = fused_tiles(dz, band.width, factored.down, True, variant)
            accumulate(dz, band.of(dy), weight.to(call.dtype), low_rank, tiles, addend=so_far)
    grads = factor_grads(factored, adapted, g, dt, dz, wanted[1:])
    if dz is None:
        return LinearGrads(None, *grads)
    if factored.norm_weight is not None:
        dz = layer_norm_backward(factored.x, dz, factored.norm_weight, state.stats)
    dx = dz.view(*call.x.shape[:-1], dz.shape[1])
    if factored.prologue == "none":
        dx = reference.prologue_backward(call.x, call.prologue, state.stats, dx)
    return LinearGrads(reference.plus(dx, addend), *grads)
