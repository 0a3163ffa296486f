"""The reference back end: each launcher in plain PyTorch, for any device and float dtype.

It saves what the fused back ends save, so a checkpointed block may be recomputed on another back end.
The forward launchers are differentiable, and serve for second derivatives.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import reference
from ..kernels.calls import AdapterCall, FactCall, FactState, PfaCall, sum_dtype


def _blocks(wide: Tensor, block: int) -> Tensor:
    missing = -wide.shape[1] % block
    return (F.pad(wide, (0, missing)) if missing else wide).unflatten(1, (-1, block))


def _project(wide: Tensor, factor: Tensor) -> Tensor:
    blocks, factor = _blocks(wide, factor.shape[-2]), factor.to(wide.dtype)
    return (blocks @ factor if factor.dim() == 2 else torch.einsum("mnd,ndr->mnr", blocks, factor)).flatten(1)


def _expand(narrow: Tensor, factor: Tensor, width: int) -> Tensor:
    slots, factor = narrow.unflatten(1, (-1, factor.shape[-1])), factor.to(narrow.dtype)
    wide = slots @ factor.T if factor.dim() == 2 else torch.einsum("mnr,ndr->mnd", slots, factor)
    return wide.flatten(1)[:, :width].contiguous()


def _outer(wide: Tensor, narrow: Tensor, like: Tensor) -> Tensor:
    blocks, slots = _blocks(wide, like.shape[-2]), narrow.unflatten(1, (-1, like.shape[-1]))
    return torch.einsum("mnd,mnr->dr" if like.dim() == 2 else "mnd,mnr->ndr", blocks, slots).to(like.dtype)


def _core_matrix(core: Tensor, dtype: torch.dtype) -> Tensor:
    return core.permute(1, 2, 0, 3).flatten(2).flatten(0, 1).to(dtype)


def _scale_and_drop(call: FactCall, narrow: Tensor) -> Tensor:
    return narrow * call.scale if call.keep is None else narrow * call.scale * call.keep


def _split(call: FactCall, narrow: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Each output's share of a rank-space tensor and of the up factor."""
    parts = len(call.weights)
    ups = call.up.chunk(parts) if call.up.dim() == 3 else [call.up] * parts
    return list(zip(narrow.chunk(parts, 1), ups, strict=True))


def _norm_parameters(call: FactCall) -> list[Tensor | None]:
    return [p if p is None else p.to(call.x.dtype) for p in (call.norm_weight, call.norm_bias)]


def prologue(call: FactCall) -> Tensor:
    if call.prologue == "layer_norm":
        weight, bias = _norm_parameters(call)
        return F.layer_norm(call.x, call.x.shape[1:], weight, bias, call.eps).to(call.dtype)
    return F.gelu(call.x) if call.prologue == "gelu" else call.x


def _statistics(call: FactCall) -> Tensor:
    x = call.x.detach().to(sum_dtype(call.dtype))
    mean = x.mean(1, keepdim=True)
    return torch.cat([mean, ((x - mean).square().mean(1, keepdim=True) + call.eps).rsqrt()], 1)


def fact_forward(
    call: FactCall, biases: Sequence[Tensor | None], residual: Tensor | None, variant: str = ""
) -> tuple[list[Tensor], FactState]:
    z = prologue(call)
    t = _project(z, call.down)
    h = _scale_and_drop(call, t if call.core is None else t @ _core_matrix(call.core, z.dtype))
    ys = []
    for (share, up), weight, bias in zip(_split(call, h), call.weights, biases, strict=True):
        y = _expand(share, up, weight.shape[0])
        for term in (bias, residual):
            if term is not None:
                y += term
        ys.append(y.addmm_(z, weight.T))
    stats = _statistics(call) if call.prologue == "layer_norm" else call.new_state().stats
    return ys, FactState(call.new_rows(0) if call.core is None else t, h, stats)


def _prologue_backward(call: FactCall, stats: Tensor, dz: Tensor) -> Tensor:
    if call.norm_weight is not None:
        grad = dz.to(stats.dtype) * call.norm_weight
        unit = (call.x - stats[:, :1]) * stats[:, 1:]
        centred = grad - grad.mean(1, keepdim=True) - unit * (grad * unit).mean(1, keepdim=True)
        return (centred * stats[:, 1:]).to(call.x.dtype)
    return torch.ops.aten.gelu_backward(dz, call.x) if call.prologue == "gelu" else dz


def fact_backward(
    call: FactCall, state: FactState, dys: Sequence[Tensor], needs: Sequence[bool], variant: str = ""
) -> list[Tensor | None]:
    dy = dys[0] if len(dys) == 1 else torch.cat(list(dys), 1)
    g = _scale_and_drop(call, _project(dy, call.up))
    dt = g if call.core is None else g @ _core_matrix(call.core, g.dtype).T
    dx = dcore = None
    if needs[0]:
        dz = _expand(dt, call.down, call.x.shape[1])
        for part, weight in zip(dys, call.weights, strict=True):
            dz.addmm_(part, weight)
        dx = _prologue_backward(call, state.stats, dz)
    if needs[2] and call.core is not None:
        out_blocks, in_blocks, r1, r2 = call.core.shape
        dcore = (state.t.T @ g).view(in_blocks, r1, out_blocks, r2).permute(2, 0, 1, 3).to(call.core.dtype)
    ddown = _outer(prologue(call), dt, call.down) if needs[1] else None
    return [dx, ddown, dcore, _outer(dy, state.h, call.up) if needs[3] else None]


def dense_weight(weight: Tensor, u: Tensor, core: Tensor, v: Tensor, scale: float, variant: str = "") -> Tensor:
    return reference.tt_weight(weight, u, core, v, scale=scale)


def adapter_forward(
    call: AdapterCall, residual: Tensor | None, save: bool, variant: str = ""
) -> tuple[Tensor, Tensor, Tensor]:
    pre = F.linear(call.x, call.down, call.down_bias)
    hidden = F.gelu(pre) if call.activation == "gelu" else pre.relu_()
    residual = call.x if call.add_input else residual
    if residual is None:
        y = F.linear(hidden, call.up, call.up_bias).mul_(call.scale)
    elif call.up_bias is None:
        y = torch.addmm(residual, hidden, call.up.T, alpha=call.scale)
    else:
        y = torch.add(residual, call.up_bias, alpha=call.scale).addmm_(hidden, call.up.T, alpha=call.scale)
    save_pre = save and call.activation == "gelu"
    return y, hidden if save else call.new_hidden(False), pre if save_pre else call.new_hidden(False)


def adapter_parameter_grads(
    call: AdapterCall, hidden: Tensor, dy: Tensor, dpre: Tensor, needs: Sequence[bool]
) -> list[Tensor | None]:
    """The gradients of down, up and their biases. These GEMMs have no epilogue to fuse, so all back ends use them."""
    wide = sum_dtype(dy.dtype)
    return [
        dpre.T @ call.x if needs[0] else None,
        torch.empty_like(call.up).addmm_(dy.T, hidden, beta=0, alpha=call.scale) if needs[1] else None,
        dpre.sum(0) if needs[2] else None,
        dy.sum(0, dtype=wide).mul_(call.scale).to(dy.dtype) if needs[3] else None,
    ]


def adapter_backward(
    call: AdapterCall, hidden: Tensor, pre: Tensor, dy: Tensor, needs: Sequence[bool], variant: str = ""
) -> list[Tensor | None]:
    dhidden = torch.empty_like(hidden).addmm_(dy, call.up, beta=0, alpha=call.scale)
    if call.activation == "gelu":
        dpre = torch.ops.aten.gelu_backward(dhidden, pre)
    else:
        dpre = torch.ops.aten.threshold_backward(dhidden, hidden, 0)
    dx = None
    if needs[0]:
        dx = torch.addmm(dy, dpre, call.down) if call.add_input else dpre @ call.down
    return [dx, *adapter_parameter_grads(call, hidden, dy, dpre, needs[1:])]


def _keys(call: PfaCall) -> Tensor:
    return call.frames[:, :, 0] if call.keys is None else call.keys


def pfa_forward(call: PfaCall, variant: str = "") -> tuple[Tensor, Tensor]:
    weights = reference.frame_weights(_keys(call), call.text, call.mask, call.temperature, call.mean)
    return reference.weigh_frames(call.frames, weights, call.mask), weights


def pfa_backward(
    call: PfaCall, weights: Tensor, dout: Tensor, dweights: Tensor, needs: Sequence[bool], variant: str = ""
) -> list[Tensor | None]:
    keys = _keys(call).to(weights.dtype)
    dweights = dweights + (dout[:, :, 1:].to(weights.dtype) * call.frames[:, :, 1:]).sum((2, 3))
    if call.mask is not None:
        keys, dweights = keys.where(call.mask[..., None], 0), dweights.where(call.mask, 0)
    expected = (weights * dweights).sum(1, keepdim=True) / weights.sum(1, keepdim=True).clamp(min=0.5)
    dscores = (weights * (dweights - expected) / call.temperature)[..., None]
    dkeys = dscores * call.text[:, None]
    dframes = reference.weigh_frames(dout, weights, call.mask) if needs[0] else None
    if dframes is not None and call.keys is None:
        dframes[:, :, 0] += dkeys
    dtext = (dscores * keys).sum(1).to(call.text.dtype) if needs[1] else None
    return [dframes, dtext, dkeys.to(_keys(call).dtype) if needs[2] else None]
