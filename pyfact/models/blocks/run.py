"""A block's arithmetic: its sublayers as calls of one `Program`. A part that the kernels do not know is called as a
module, between two nodes. Random draws come in the order of the block's own forward, so a seed drops the same entries.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn

from ...calls import flash
from ...calls.adapter import AdapterCall
from ...calls.attention import AttentionCall
from ...calls.flash import FlashCall
from ...calls.linear import LinearCall
from ...calls.neighbours import Norm, Prologue, Scaling
from ...calls.norm import NormCall
from ...calls.operands import Band
from ...calls.updates import Adaptation
from ...executor import Program, Value
from ...nn.fact import attend
from ...nn.factors import Factors
from ...nn.frozen import FrozenWeight
from ...nn.uniadapter import UniAdapter
from ...ops.factored import adaptation, noise_for
from .parts import Part
from .sublayer import Attending, Attention, BlockCall, Mlp, ModelAttention, Sublayer
from .watch import is_hooked


class Branch(NamedTuple):
    """An adapter beside the MLP. It reads the MLP's input or, as the query residual, the cross-attention's."""

    adapter: UniAdapter
    modality: str
    reads_query: bool = False


class Flow(NamedTuple):
    """An activation, which may not have been computed yet."""

    value: Value
    dtype: torch.dtype
    lead: tuple[int, ...]  # all sizes but the width, with every token counted even if only the first are computed


class Before(NamedTuple):
    """What a linear applies to its input."""

    norm: Part | None = None
    activation: Part | None = None
    gated: bool = False


def _flow(tensor: Tensor) -> Flow:
    return Flow(tensor, tensor.dtype, tuple(tensor.shape[:-1]))


def _norm(part: Part) -> Norm[Value] | None:
    if part.rms is not None:
        gain, eps = cast(Tensor, part.module.weight), getattr(part.module, part.rms.eps_name)
        return Norm(gain.float() + 1 if part.rms.adds_one else gain, None, eps, True)
    weight, bias, eps = [getattr(part.module, name, None) for name in ("weight", "bias", "eps")]
    return Norm(weight, bias, eps) if part.is_norm and weight is not None and eps is not None else None


def _is_trained(*values: Value | None) -> bool:
    return torch.is_grad_enabled() and any([isinstance(value, Tensor) and value.requires_grad for value in values])


def _dropout_mask(shape: Sequence[int], rate: float, device: torch.device, dtype: torch.dtype) -> Tensor:
    """The entries that torch's dropout would keep of such a tensor."""
    if device.type == "cpu" and not torch.compiler.is_compiling():
        return torch.empty(shape, dtype=torch.bool, device=device).bernoulli_(1 - rate)
    return torch.native_dropout(torch.ones(shape, dtype=dtype, device=device), rate, True)[1]


def _fits_epilogue(after: Sequence[Part]) -> bool:
    """At most one frozen LayerScale and one dropout, and any drop-paths."""
    gains, dropouts = [part.gain for part in after if part.gain_name], [part for part in after if part.is_dropout]
    known = all([part.gain_name is not None or 0 < part.rate < 1 for part in after])
    return known and len(gains) < 2 and len(dropouts) < 2 and not _is_trained(*gains)


class BlockRun:
    """One call of one block. With `kept`, only so many leading tokens are computed after k and v."""

    def __init__(
        self,
        backend: str,
        dtype: torch.dtype,
        device: torch.device,
        kept: int | None = None,
        torch_attends: bool = False,
    ) -> None:
        self.program, self.dtype, self.device = Program(backend), dtype, device
        self.kept, self.is_cut, self.torch_attends = kept, False, torch_attends

    def __call__(self, sublayers: Sequence[Sublayer], call: BlockCall, branches: Sequence[Branch] = ()) -> Tensor:
        stream, mlp_input, query = self.streams(sublayers, call)
        for branch in branches:
            stream = self._branch(branch, query if branch.reads_query else mlp_input, stream)
        return self.program.finish(stream.value)

    def streams(self, sublayers: Sequence[Sublayer], call: BlockCall) -> tuple[Flow, Flow, Flow]:
        """The output without branches, and what they may read: the MLP's input and the cross-attention's."""
        stream = query = mlp_input = _flow(call.hidden)
        for sublayer in sublayers:
            is_cross = isinstance(sublayer.mixer, Attention) and sublayer.mixer.cross
            if not is_cross or call.states is not None:
                query, mlp_input = stream if is_cross else query, stream
                stream = self._sublayer(sublayer, stream, call)
        return stream, mlp_input, query

    def _sublayer(self, sublayer: Sublayer, stream: Flow, call: BlockCall) -> Flow:
        mixer, before = sublayer.mixer, Before(sublayer.norm_before)
        residual = stream if sublayer.has_residual else None
        if isinstance(mixer, Attention):
            if self.kept is not None and not self.is_cut:
                residual = Flow(self._tensor(stream)[:, : self.kept], stream.dtype, stream.lead)
            attending = call.cross_attending if mixer.cross else call.attending
            assert attending is not None
            inner, before = (
                self._attend(mixer, stream, before, attending, call.states if mixer.cross else None),
                Before(),
            )
        elif isinstance(mixer, Mlp):
            inner, before = self._linear(mixer.projections, stream, before), Before(None, mixer.activation, mixer.gated)
        else:
            inner = self._outside([mixer], self._apply(before, stream))
        between = [part.module for part in sublayer.between if not part.is_idle]
        if between:
            inner, before = self._outside(between, self._apply(before, inner)), Before()
        after = [part for part in sublayer.after if not part.is_idle]
        if sublayer.output is None:
            stream = self._join(inner, after, residual)
        else:
            stream = self._linear([sublayer.output], inner, before, after, residual)
        return self._apply(Before(sublayer.norm_after), stream)

    def _tensor(self, flow: Flow) -> Tensor:
        return self.program.tensor(flow.value)

    def _outside(self, modules: Sequence[nn.Module], flow: Flow) -> Flow:
        x = self._tensor(flow)
        for module in modules:
            x = self.program.outside(module, x)
        return Flow(x, x.dtype, flow.lead)

    def _join(self, branch: Flow, after: Sequence[Part], residual: Flow | None) -> Flow:
        branch = self._outside([part.module for part in after], branch)
        if residual is None:
            return branch
        total = self._tensor(residual) + self._tensor(branch)
        return Flow(total, total.dtype, branch.lead)

    def _apply(self, before: Before, flow: Flow) -> Flow:
        """A norm or an activation that no linear takes in."""
        if before.norm is not None:
            norm = _norm(before.norm)
            if norm is None:
                return self._outside([before.norm.module], flow)
            dtype = before.norm.result_dtype(flow.dtype, cast(Tensor, before.norm.module.weight).dtype, self.device)
            return Flow(self.program.add(NormCall(flow.value, norm, dtype)), dtype, flow.lead)
        if before.activation is None:
            return flow
        # The input is saved for the backward pass, so an activation that works in place gets a copy.
        x, activate = self._tensor(flow), before.activation.module
        gate, other = x.chunk(2, -1) if before.gated else (x, None)
        y = self.program.outside(activate, gate.clone() if getattr(activate, "inplace", False) else gate)
        if other is not None:
            y = y * other
        return Flow(y, y.dtype, flow.lead)

    def _prologue(self, before: Before) -> Prologue[Value] | None:
        if before.norm is not None:
            norm = _norm(before.norm)
            return None if norm is None or _is_trained(norm.weight, norm.bias) else Prologue(norm, "none", False)
        activation = "none" if before.activation is None else before.activation.activation
        return None if activation is None else Prologue(None, activation, before.gated)

    def _linear(
        self,
        weights: Sequence[FrozenWeight],
        x: Flow,
        before: Before,
        after: Sequence[Part] = (),
        residual: Flow | None = None,
        draw_order: Sequence[int] = (),
    ) -> Flow:
        """residual + after(the weights' outputs on before(x), side by side)"""
        order = draw_order or range(len(weights))
        dense = [tensors for tensors in [weight.dense() for weight in weights] if tensors is not None]
        bindings = [weight.binding for weight in weights if weight.binding is not None]
        slots: list[Factors] = [slot for binding in bindings for slot in binding.adapted]
        is_tapped = any([binding.is_tapped for binding in bindings])
        updates = bindings[0].updates(slots, self.device) if bindings and not is_tapped else []
        modes = {weight.layer.training for weight in weights if weight.binding is not None}
        if len(dense) < len(weights) or len(updates) > 1 or len(modes) > 1 or is_tapped:
            z = self._tensor(self._apply(before, x))
            outputs = {index: self.program.outside(weights[index].layer, z) for index in order}
            y = outputs[0] if len(weights) == 1 else torch.cat([outputs[index] for index in range(len(weights))], -1)
            return self._join(Flow(y, y.dtype, x.lead), after, residual)

        prologue = self._prologue(before)
        if prologue is None:
            x, prologue = self._apply(before, x), Prologue(None, "none", False)
        adapted: Adaptation[Value] | None = None
        if updates:
            bands: list[Band] = []
            strength, owned, width = bindings[0].strength(True in modes), [], 0
            for weight, (matrix, _) in zip(weights, dense, strict=True):
                own = [] if weight.binding is None else weight.binding.bands(width)
                owned.append(own)
                bands, width = bands + own, width + matrix.shape[0]
            noise: dict[int, Tensor] = {}
            for index in order if strength.dropout else ():
                if owned[index]:
                    draw = noise_for(updates[0], owned[index], math.prod(x.lead))
                    noise[index] = self._cut(draw.view(*x.lead, draw.shape[1])).flatten(0, -2) if self.is_cut else draw
            in_place = [noise[index] for index in sorted(noise)] if draw_order else list(noise.values())
            adapted = adaptation(updates[0], bands, strength, in_place)
        joins = _fits_epilogue(after)
        scaling, dtype = self._scaling(after if joins else (), (*x.lead, dense[0][0].shape[0]))
        joined = residual if joins else None
        dtype = dtype if joined is None else torch.promote_types(dtype, joined.dtype)
        call: LinearCall[Value] = LinearCall(
            x.value,
            tuple([matrix for matrix, _ in dense]),
            tuple([bias for _, bias in dense]),
            self.dtype,
            dtype,
            adapted,
            prologue,
            scaling,
            None if joined is None else joined.value,
        )
        result = Flow(self._add_linear(call, weights), dtype, x.lead)
        return result if joins else self._join(result, after, residual)

    def _add_linear(self, call: LinearCall[Value], weights: Sequence[FrozenWeight]) -> Value:
        return self.program.add(call)

    def _cut(self, mask: Tensor) -> Tensor:
        return mask[:, : self.kept] if self.is_cut else mask

    def _scaling(self, after: Sequence[Part], shape: Sequence[int]) -> tuple[Scaling[Value] | None, torch.dtype]:
        """These parts only multiply, so their factors can be drawn before the product exists."""
        factor, gain, keep, dtype = 1.0, None, None, self.dtype
        sample_gain: Tensor | None = None
        for part in after:
            if part.gain is not None:
                gain = part.gain
                dtype = part.result_dtype(dtype, gain.dtype, self.device)
            elif part.is_dropout:
                factor, keep = 1 / (1 - part.rate), self._cut(_dropout_mask(shape, part.rate, self.device, dtype))
            else:
                ones = torch.ones((shape[0], 1, 1), dtype=dtype, device=self.device)
                drawn = self.program.outside(part.module, ones).flatten()
                drawn = drawn.to(torch.promote_types(dtype, torch.float32))
                sample_gain = drawn if sample_gain is None else sample_gain * drawn
        return Scaling(factor, gain, keep, sample_gain) if after else None, dtype

    def _attend(
        self, mixer: Attention, x: Flow, before: Before, attending: Attending | ModelAttention, states: Tensor | None
    ) -> Flow:
        if not isinstance(attending, Attending):
            return _flow(self.program.outside(attending, self._tensor(self._apply(before, x)), states))
        if states is None:
            sources = [self._linear(mixer.projections, x, before, draw_order=mixer.draw_order)]
        else:
            inputs = x, _flow(states), _flow(states)
            sources = [self._linear([w], flow, before) for w, flow in zip(mixer.projections, inputs, strict=True)]
        if not all([part.is_idle for part in mixer.head_norms]):
            *normed, v = [t.unflatten(-1, (attending.heads, -1)) for t in self._tensor(sources[0]).chunk(3, -1)]
            pairs = zip(mixer.head_norms, normed, strict=True)
            normed = [self.program.outside(part.module, t).to(v.dtype) for part, t in pairs]
            sources = [_flow(t.flatten(-2)) for t in (*normed, v)]

        heads, scale, rate, mask, causal, explicit = attending
        values, head_width = tuple([source.value for source in sources]), mixer.width // heads
        if scale is None:
            scale = head_width**-0.5
        # Flash attention aligns a causal mask to the last key, so it needs as many queries as keys.
        plain = mask is None and not rate and not (causal and (self.kept is not None or states is not None))
        if self.torch_attends and not explicit and plain:
            query_shape = x.lead[0], heads, self.kept or x.lead[1], head_width
            kernel = flash.kernel_for(query_shape, sources[-1].lead[1], causal, sources[0].dtype, self.device)
            if kernel is not None:
                self.is_cut = self.kept is not None
                call = FlashCall(values, heads, scale, causal, queries=self.kept, kernel=kernel)
                return Flow(self.program.add(call), sources[0].dtype, x.lead)
        if (self.torch_attends and not explicit) or rate == 1:
            tensors = [self._tensor(source) for source in sources]
            q, k, v = tensors if len(tensors) == 3 else tensors[0].chunk(3, -1)
            mixed = attend(q, k, v, heads=heads, dropout=rate, scale=scale, mask=mask, causal=causal)
            self.is_cut = self.kept is not None
            return Flow(self._cut(mixed), mixed.dtype, x.lead)

        keep, shape = None, (x.lead[0], heads, x.lead[1], sources[-1].lead[1])
        if rate:
            keep = _dropout_mask(shape, rate, self.device, self.dtype)[:, :, : self.kept]
        if mask is not None and self.kept is not None:
            mask = mask[..., : self.kept, :]
        self.is_cut = self.kept is not None
        mixed_slot = self.program.add(
            AttentionCall(values, heads, scale, mask, causal, keep, 1 / (1 - rate), self.kept)
        )
        return Flow(mixed_slot, sources[0].dtype, x.lead)

    def _branch(self, branch: Branch, x: Flow, stream: Flow) -> Flow:
        adapter = branch.adapter
        if not is_plain(adapter):
            total = self.program.outside(adapter, self._tensor(x), branch.modality, self._tensor(stream))
            return Flow(total, total.dtype, stream.lead)
        (down, ups, down_bias, up_bias), dtype = (
            adapter.weights(branch.modality, self.device),
            torch.promote_types(stream.dtype, self.dtype),
        )
        call: AdapterCall[Value] = AdapterCall(
            x.value,
            down,
            ups,
            down_bias,
            up_bias,
            stream.value,
            float(adapter.scale),
            adapter.activation,
            self.dtype,
            dtype,
        )
        return Flow(self.program.add(call), dtype, stream.lead)


def is_plain(adapter: UniAdapter) -> bool:
    has_norms = adapter.input_norm is not None or adapter.cross_norm is not None
    is_watched = is_hooked(adapter) or "forward" in adapter.__dict__ or adapter.down.is_tapped
    return type(adapter) is UniAdapter and not (has_norms or is_watched)
