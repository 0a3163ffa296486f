"""The reference back end: every call in plain PyTorch, for any device and float dtype.

Its forward methods are differentiable, and serve for second derivatives. On fake tensors it gives the compiler shapes.
"""

from collections.abc import Callable, Hashable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import reference as formulas
from ..numerics import sum_dtype
from . import gathered_twin, processor
from .bank import Gathered
from .calls import (
    Adaptation,
    AdapterCall,
    AdapterGrads,
    AdapterState,
    AttentionCall,
    Band,
    DenseWeightCall,
    LinearCall,
    LinearGrads,
    LinearState,
    Norm,
    NormCall,
    PfaCall,
    PfaGrads,
    Prologue,
    Scaling,
    Work,
    as_rows,
    blocks_of,
    joined,
    side_by_side,
    split_sources,
)

aten = torch.ops.aten

# Each activation, and what takes a gradient back through it.
_ACTIVATIONS: dict[str, tuple[Callable[[Tensor], Tensor], Callable[[Tensor, Tensor], Tensor]]] = {
    "none": (lambda x: x, lambda grad, x: grad),
    "relu": (F.relu, lambda grad, x: aten.threshold_backward(grad, x, 0)),
    "gelu": (F.gelu, aten.gelu_backward),
    "gelu_tanh": (
        lambda x: F.gelu(x, approximate="tanh"),
        lambda grad, x: aten.gelu_backward(grad, x, approximate="tanh"),
    ),
    "quick_gelu": (lambda x: x * torch.sigmoid(1.702 * x), lambda grad, x: aten.silu_backward(grad, 1.702 * x)),
    "silu": (F.silu, aten.silu_backward),
}


def _activate(x: Tensor, activation: str) -> Tensor:
    return _ACTIVATIONS[activation][0](x)


def working_dtype(dtype: torch.dtype, like: Tensor) -> torch.dtype:
    return torch.float32 if like.is_cpu and not processor.is_native(dtype) else dtype


def cast(tensor: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    return None if tensor is None else tensor.to(dtype)


def plus(tensor: Tensor, addend: Tensor | None) -> Tensor:
    return tensor if addend is None else addend + tensor


def summed(tensors: Sequence[Tensor]) -> Tensor:
    return sum(tensors[1:], tensors[0])


def _norm_operands(x: Tensor, norm: Norm[Tensor]) -> tuple[Tensor, Tensor, Tensor | None]:
    """In a dtype for which torch keeps the statistics in at least fp32."""
    dtype = x.dtype if x.is_cuda and x.dtype == norm.weight.dtype else sum_dtype(x.dtype)
    return x.to(dtype), norm.weight.to(dtype), cast(norm.bias, dtype)


def normalize(x: Tensor, norm: Norm[Tensor]) -> tuple[Tensor, Tensor]:
    if norm.rms:
        wide = x.to(sum_dtype(x.dtype))
        rstd = (wide.square().mean(-1, keepdim=True) + norm.eps).rsqrt()
        return plus(wide * rstd * norm.weight, norm.bias).to(wide.dtype), as_rows(F.pad(rstd, (1, 0)))
    x, weight, bias = _norm_operands(x, norm)
    z, mean, rstd = torch.native_layer_norm(x, x.shape[-1:], weight, bias, norm.eps)
    return z, as_rows(torch.cat([mean, rstd], -1))


def normalize_backward(x: Tensor, norm: Norm[Tensor], stats: Tensor, dz: Tensor) -> Tensor:
    wide, weight, bias = _norm_operands(x, norm)
    mean, rstd = (column.reshape(*x.shape[:-1], 1).contiguous() for column in stats.unbind(1))
    if norm.rms:
        unit, grad = x * rstd, dz.to(rstd.dtype) * weight
        return ((grad - unit * (grad * unit).mean(-1, keepdim=True)) * rstd).to(x.dtype)
    grads = aten.native_layer_norm_backward(
        dz.to(wide.dtype), wide, x.shape[-1:], mean, rstd, weight, bias, [True, False, False]
    )
    return grads[0].to(x.dtype)


def apply_prologue(x: Tensor, prologue: Prologue[Tensor]) -> tuple[Tensor, Tensor | None]:
    """z, and a norm's statistics."""
    if prologue.norm is not None:
        return normalize(x, prologue.norm)
    activate = _ACTIVATIONS[prologue.activation][0]
    if not prologue.gated:
        return activate(x), None
    gate, other = x.chunk(2, -1)
    return activate(gate) * other, None


def prologue_backward(x: Tensor, prologue: Prologue[Tensor], stats: Tensor, dz: Tensor) -> Tensor:
    if prologue.is_identity:
        return dz
    if prologue.norm is not None:
        return normalize_backward(x, prologue.norm, stats, dz)
    (activate, through), dz = _ACTIVATIONS[prologue.activation], dz.to(x.dtype)
    if not prologue.gated:
        return through(dz, x)
    gate, other = x.chunk(2, -1)
    return torch.cat([through(dz * other, gate), dz * activate(gate)], -1)


def apply_scaling(y: Tensor, scaling: Scaling[Tensor] | None) -> Tensor:
    if scaling is None:
        return y
    per_sample = None if scaling.sample_gain is None else scaling.sample_gain.view(-1, *[1] * (y.dim() - 1))
    for factor in (scaling.gain, scaling.keep, per_sample):
        y = y if factor is None else y * factor
    return y if scaling.factor == 1 else y * scaling.factor


def _factors(factor: Tensor, blocks: Sequence[Band], dtype: torch.dtype) -> list[Tensor]:
    factor = factor.to(dtype)
    return [(factor if factor.dim() == 2 else factor[index])[: block.width] for index, block in enumerate(blocks)]


def _project(wide: Tensor, blocks: Sequence[Band], factor: Tensor) -> Tensor:
    return torch.cat([b.of(wide) @ f for b, f in zip(blocks, _factors(factor, blocks, wide.dtype), strict=True)], -1)


def _add_expanded(wide: Tensor, blocks: Sequence[Band], narrow: Tensor, factor: Tensor) -> None:
    for block, slot, f in zip(blocks, narrow.chunk(len(blocks), 1), _factors(factor, blocks, wide.dtype), strict=True):
        block.of(wide).addmm_(slot, f.T)


def _outer(wide: Tensor, blocks: Sequence[Band], narrow: Tensor, like: Tensor) -> Tensor:
    total = like.new_zeros(like.shape, dtype=sum_dtype(wide.dtype))
    for index, (block, slot) in enumerate(zip(blocks, narrow.chunk(len(blocks), 1), strict=True)):
        (total if like.dim() == 2 else total[index])[: block.width] += block.of(wide).T @ slot
    return total[None]


def _core_matrix(cores: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    return joined(cores, 0).permute(1, 2, 0, 3).flatten(2).flatten(0, 1).to(dtype)


def _in_and_out_blocks(adaptation: Adaptation[Tensor], in_width: int) -> tuple[list[Band], list[Band]]:
    down, _, up = adaptation.update
    return blocks_of([Band(0, in_width)], down.shape[-2]), blocks_of(adaptation.bands, up.shape[-2])


def _scale_and_drop(narrow: Tensor, adaptation: Adaptation[Tensor], keep: Tensor) -> Tensor:
    return narrow * adaptation.scale * keep if adaptation.noise else narrow * adaptation.scale


def with_update(y: Tensor, z: Tensor, adaptation: Adaptation[Tensor]) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """y plus the update on z, and t, h and dropout's mask. It writes nothing in place, so any transform traces it."""
    (down, cores, up), _, _, noise, dropout = adaptation
    ins, outs = _in_and_out_blocks(adaptation, z.shape[-1])
    h, t = _project(z, ins, down), z.new_empty((*z.shape[:-1], 0))
    keep = joined(noise).view(*z.shape[:-1], sum([n.shape[1] for n in noise])) >= dropout if noise else t.bool()
    if cores:
        t, h = h, h @ _core_matrix(cores, z.dtype)
    h, pieces, done = _scale_and_drop(h, adaptation, keep), [], 0
    for block, slot, factor in zip(outs, h.chunk(len(outs), -1), _factors(up, outs, z.dtype), strict=True):
        if done < block.start:
            pieces.append(y[..., done : block.start])
        pieces.append(block.of(y) + slot @ factor.T)
        done = block.start + block.width
    return joined([*pieces, y[..., done:]] if done < y.shape[-1] else pieces), t, h, keep


def _frozen_product(call: LinearCall[Tensor], dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor | None]:
    """z and z weights^T + biases as rows, and a norm's statistics."""
    z, stats = apply_prologue(call.x, call.prologue)
    z, layers = as_rows(z).to(dtype), zip(call.weights, call.biases, strict=True)
    return z, joined([F.linear(z, weight.to(dtype), cast(bias, dtype)) for weight, bias in layers]), stats


def _finished(call: LinearCall[Tensor], y: Tensor) -> Tensor:
    y = plus(apply_scaling(y.view(*call.x.shape[:-1], y.shape[1]), call.scaling), call.residual)
    return y.to(call.out_dtype)


def sum_terms(groups: Sequence[Sequence[Tensor]]) -> list[Tensor]:
    return [summed([stack[0] if len(stack) == 1 else stack.sum(0) for stack in group]) for group in groups]


def adapter_parameter_grads(
    call: AdapterCall[Tensor], hidden: Tensor, dy: Tensor, dpre: Tensor, wanted: AdapterGrads[bool], dx: Tensor | None
) -> AdapterGrads[Tensor | None]:
    """From [rows, width] arrays of one dtype."""
    wide = sum_dtype(dy.dtype)
    return AdapterGrads(
        dx,
        dpre.T @ as_rows(call.x).to(dy.dtype) if wanted.down else None,
        dy.new_empty(call.ups[0].shape).addmm_(dy.T, hidden, beta=0, alpha=call.scale) if wanted.up else None,
        dpre.sum(0, dtype=wide) if wanted.down_bias else None,
        dy.sum(0, dtype=wide).mul_(call.scale) if wanted.up_bias else None,
    )


def _by_head(x: Tensor, heads: int) -> Tensor:
    return x.to(working_dtype(x.dtype, x)).unflatten(-1, (heads, -1)).transpose(1, 2)


def _by_token(x: Tensor, like: Tensor) -> Tensor:
    return x.transpose(1, 2).flatten(2).to(like.dtype)


def _shares(call: AttentionCall[Tensor], q: Tensor, k: Tensor) -> Tensor:
    """The softmax, in at least fp32. A query that may see no key gets zeros."""
    scores = (q @ k.mT).to(sum_dtype(q.dtype)) * call.scale
    if call.causal:
        scores = scores.where(scores.new_ones(scores.shape[-2:], dtype=torch.bool).tril(), -torch.inf)
    if call.mask is None:
        return scores.softmax(-1)
    scores = scores.where(call.mask, -torch.inf) if call.mask.dtype == torch.bool else scores + call.mask
    blind = scores.isneginf().all(-1, keepdim=True)
    return scores.masked_fill(blind, 0).softmax(-1).masked_fill(blind, 0)


def _dropped(call: AttentionCall[Tensor], shares: Tensor) -> Tensor:
    return shares if call.keep is None else shares * call.keep * call.keep_scale


def _frame_keys(call: PfaCall[Tensor]) -> Tensor:
    return call.frames[:, :, 0] if call.keys is None else call.keys


class Reference:
    sum_terms = staticmethod(sum_terms)

    def run(self, key: Hashable, work: Work, arguments: Sequence[Tensor | None]) -> list[Tensor]:
        return work(arguments)

    def linear(self, call: LinearCall[Tensor], save: bool) -> tuple[Tensor, LinearState]:
        dtype, (t, h, keep, no_stats) = working_dtype(call.dtype, call.x), LinearState.allocate(call)
        z, y, stats = _frozen_product(call, dtype)
        if call.adaptation is not None:
            y, t, h, keep = with_update(y, z, call.adaptation)
        state = LinearState(t.to(call.dtype), h.to(call.dtype), keep, no_stats if stats is None else stats)
        return _finished(call, y), state

    def gathered_linear(self, call: LinearCall[Tensor], gathered: Gathered) -> Tensor:
        z, y, _ = _frozen_product(call, working_dtype(call.dtype, call.x))
        self.add_gathered(y, z, gathered, z.dtype)
        return _finished(call, y)

    def add_gathered(self, y: Tensor, x: Tensor, gathered: Gathered, dtype: torch.dtype) -> None:
        x = x.to(working_dtype(dtype, x))
        t = x.new_empty((len(x), len(gathered.sites) * gathered.depth))
        gathered_twin.shrink(t, x, gathered, _activate)
        gathered_twin.expand(y, t, gathered)

    def gathered_head(self, out: Tensor, x: Tensor, gathered: Gathered) -> None:
        gathered_twin.shrink(out, x.to(working_dtype(out.dtype, x)), gathered, _activate)

    def linear_backward(
        self,
        call: LinearCall[Tensor],
        state: LinearState,
        dy: Sequence[Tensor],
        addend: Tensor | None,
        wanted: LinearGrads[bool],
    ) -> LinearGrads[Tensor | None]:
        dtype, lead = working_dtype(call.dtype, dy[0]), dy[0].shape[:-1]
        rows = as_rows(apply_scaling(joined(dy), call.scaling)).to(dtype)
        dz = dx = ddown = dcore = dup = None
        for band, weight in zip(side_by_side(call.weights), call.weights if wanted.x else (), strict=False):
            dz = band.of(rows) @ weight.to(dtype) if dz is None else dz.addmm_(band.of(rows), weight.to(dtype))
        if call.adaptation is not None:
            down, cores, up = call.adaptation.update
            ins, outs = _in_and_out_blocks(call.adaptation, call.weights[0].shape[1])
            g = _scale_and_drop(_project(rows, outs, up), call.adaptation, state.keep)
            dt = g @ _core_matrix(cores, dtype).T if cores else g
            if dz is not None:
                _add_expanded(dz, ins, dt, down)
            if wanted.down:
                ddown = _outer(as_rows(apply_prologue(call.x, call.prologue)[0]).to(dtype), ins, dt, down)
            if wanted.core:
                in_blocks, r1, r2 = cores[0].shape[1:]
                dcore = (state.t.to(dtype).T @ g).view(in_blocks, r1, len(outs), r2).permute(2, 0, 1, 3)[None]
            dup = _outer(rows, outs, state.h.to(dtype), up) if wanted.up else None
        if dz is not None:
            dx = plus(prologue_backward(call.x, call.prologue, state.stats, dz.view(*lead, dz.shape[1])), addend)
        return LinearGrads(dx, ddown, dcore, dup)

    def norm(self, call: NormCall[Tensor]) -> tuple[Tensor, Tensor]:
        y, stats = normalize(call.x, call.norm)
        return y.to(call.out_dtype), stats

    def norm_backward(self, call: NormCall[Tensor], stats: Tensor, dy: Tensor, addend: Tensor | None) -> Tensor:
        return plus(normalize_backward(call.x, call.norm, stats, dy), addend)

    def adapter(self, call: AdapterCall[Tensor], save: bool) -> tuple[Tensor, AdapterState]:
        dtype = working_dtype(call.dtype, call.x)
        pre = F.linear(as_rows(call.x).to(dtype), call.down.to(dtype), cast(call.down_bias, dtype))
        hidden, up = F.gelu(pre) if call.activation == "gelu" else pre.relu_(), summed(call.ups).to(dtype)
        if call.residual is not None and call.residual.dtype == dtype and call.up_bias is None:
            y = torch.addmm(as_rows(call.residual), hidden, up.T, alpha=call.scale).view(call.x.shape)
        else:
            y = plus(F.linear(hidden, up, cast(call.up_bias, dtype)).mul_(call.scale).view(call.x.shape), call.residual)
        kept = pre if call.activation == "gelu" else pre.new_empty((pre.shape[0], 0))
        return y.to(call.out_dtype), AdapterState(hidden.to(call.dtype), kept.to(call.dtype))

    def adapter_backward(
        self,
        call: AdapterCall[Tensor],
        state: AdapterState,
        dy: Tensor,
        addend: Tensor | None,
        wanted: AdapterGrads[bool],
    ) -> AdapterGrads[Tensor | None]:
        dtype = working_dtype(call.dtype, dy)
        dy, hidden, dx = as_rows(dy).to(dtype), state.hidden.to(dtype), None
        dhidden = torch.empty_like(hidden).addmm_(dy, summed(call.ups).to(dtype), beta=0, alpha=call.scale)
        dpre = _ACTIVATIONS[call.activation][1](dhidden, state.pre.to(dtype) if call.activation == "gelu" else hidden)
        if wanted.x and addend is not None and addend.dtype == dtype:
            dx = torch.addmm(as_rows(addend), dpre, call.down.to(dtype)).view(call.x.shape)
        elif wanted.x:
            dx = plus((dpre @ call.down.to(dtype)).view(call.x.shape), addend)
        return adapter_parameter_grads(call, hidden, dy, dpre, wanted, dx)

    def attention(self, call: AttentionCall[Tensor]) -> Tensor:
        q, k, v = (_by_head(source, call.heads) for source in split_sources(call.sources))
        shares = _dropped(call, _shares(call, q[:, :, : call.queries], k))
        return _by_token(shares.to(v.dtype) @ v, call.sources[0])

    def attention_backward(self, call: AttentionCall[Tensor], dout: Tensor) -> Sequence[Tensor]:
        q, k, v = (_by_head(source, call.heads) for source in split_sources(call.sources))
        tokens, q, dout = q.shape[2], q[:, :, : call.queries], _by_head(dout, call.heads).to(q.dtype)
        shares = _shares(call, q, k)
        dshares = _dropped(call, (dout @ v.mT).to(shares.dtype))
        dscores = (shares * (dshares - (shares * dshares).sum(-1, keepdim=True)) * call.scale).to(q.dtype)
        dq = dscores @ k if call.queries is None else F.pad(dscores @ k, (0, 0, 0, tokens - call.queries))
        dv = _dropped(call, shares).to(v.dtype).mT @ dout
        grads = [_by_token(grad, call.sources[0]) for grad in (dq, dscores.mT @ q, dv)]
        return [torch.cat(grads, -1)] if len(call.sources) == 1 else grads

    def pfa(self, call: PfaCall[Tensor]) -> tuple[Tensor, Tensor]:
        weights = formulas.frame_weights(_frame_keys(call), call.text, call.mask, call.temperature, call.mean)
        return formulas.weigh_frames(call.frames, weights, call.mask), weights

    def pfa_backward(
        self, call: PfaCall[Tensor], weights: Tensor, dout: Tensor, dweights: Tensor, wanted: PfaGrads[bool]
    ) -> PfaGrads[Tensor | None]:
        keys = _frame_keys(call).to(weights.dtype)
        dweights = dweights + (dout[:, :, 1:].to(weights.dtype) * call.frames[:, :, 1:]).sum((2, 3))
        if call.mask is not None:
            keys, dweights = keys.where(call.mask[..., None], 0), dweights.where(call.mask, 0)
        expected = (weights * dweights).sum(1, keepdim=True) / weights.sum(1, keepdim=True).clamp(min=0.5)
        dscores = (weights * (dweights - expected) / call.temperature)[..., None]
        dkeys = dscores * call.text[:, None]
        dframes = formulas.weigh_frames(dout, weights, call.mask) if wanted.frames else None
        if dframes is not None and call.keys is None:
            dframes[:, :, 0] += dkeys
        return PfaGrads(dframes, (dscores * keys).sum(1) if wanted.text else None, dkeys if wanted.keys else None)

    def dense_weight(self, call: DenseWeightCall[Tensor]) -> Tensor:
        return formulas.tt_weight(call.weight, call.u, call.core, call.v, scale=call.scale)


def why_not(variant: str, device: torch.device, dtype: torch.dtype) -> str | None:
    return None


def create(variant: str) -> Reference:
    return Reference()
