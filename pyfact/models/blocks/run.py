"""A block's sublayers as calls of one `Program`. A part that the kernels do not know is called as a
module, between two nodes. Random draws come in the order of the block's own forward, so a seed drops the same entries.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from ... import routes
from ...calls import flash
from ...calls.adapter import AdapterCall
from ...calls.attention import AttentionCall, split_sources
from ...calls.flash import FlashCall
from ...calls.linear import LinearCall
from ...calls.neighbours import Norm, Prologue, Scaling
from ...calls.norm import NormCall
from ...calls.operands import joined, side_by_side
from ...calls.updates import Adaptation
from ...executor import Program, Value
from ...nn.fact import attend
from ...nn.frozen import FrozenWeight, operands_of
from ...nn.uniadapter import UniAdapter
from ...ops.factored import adaptation, noise_for
from ...weights import Weight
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


def _why_not_in_epilogue(after: Sequence[Part]) -> str | None:
    """It takes at most one frozen LayerScale and one dropout, and any drop-paths."""
    gains = [part.gain for part in after if part.gain_name]
    dropouts = [part for part in after if part.is_dropout]
    if not all([part.gain_name is not None or 0 < part.rate < 1 for part in after]):
        return "the kernels do not know every module that follows its linear"
    if len(gains) > 1 or len(dropouts) > 1:
        return "its linear is followed by more than one LayerScale or dropout"
    return "the LayerScale after its linear trains" if _is_trained(*gains) else None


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
        self.program = Program(backend)
        self.dtype = dtype
        self.device = device
        self.kept = kept
        self.is_cut = False
        self.torch_attends = torch_attends
        self.is_explained = routes.is_listened_to()

    def _note(self, op: str, *subjects: object, codec: str | None = None) -> None:
        for subject in subjects if self.is_explained else ():
            if subject is not None:
                routes.on_backend(subject, self.program.backend, op, codec)

    def _note_outside(self, reason: str, *subjects: object) -> None:
        for subject in subjects if self.is_explained else ():
            routes.on_torch(subject, reason)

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
                query = stream if is_cross else query
                mlp_input = stream
                stream = self._sublayer(sublayer, stream, call)
        return stream, mlp_input, query

    def _sublayer(self, sublayer: Sublayer, stream: Flow, call: BlockCall) -> Flow:
        mixer = sublayer.mixer
        before = Before(sublayer.norm_before)
        residual = stream if sublayer.has_residual else None
        if isinstance(mixer, Attention):
            if self.kept is not None and not self.is_cut:
                residual = Flow(self._tensor(stream)[:, : self.kept], stream.dtype, stream.lead)
            attending = call.cross_attending if mixer.cross else call.attending
            assert attending is not None
            inner = self._attend(mixer, stream, before, attending, call.states if mixer.cross else None)
            before = Before()
        elif isinstance(mixer, Mlp):
            inner = self._linear(mixer.projections, stream, before)
            before = Before(None, mixer.activation, mixer.gated)
        else:
            inner = self._outside([mixer], self._apply(before, stream), "the model's own module runs it")
        between = [part.module for part in sublayer.between if not part.is_idle]
        if between:
            inner = self._outside(between, self._apply(before, inner), "no kernel takes in a module at this place")
            before = Before()
        after = [part for part in sublayer.after if not part.is_idle]
        if sublayer.output is None:
            stream = self._join(inner, after, residual, "it follows no linear of ours")
        else:
            stream = self._linear([sublayer.output], inner, before, after, residual)
        return self._apply(Before(sublayer.norm_after), stream)

    def _tensor(self, flow: Flow) -> Tensor:
        return self.program.tensor(flow.value)

    def _outside(self, modules: Sequence[nn.Module], flow: Flow, reason: str) -> Flow:
        self._note_outside(reason, *modules)
        x = self._tensor(flow)
        for module in modules:
            x = self.program.outside(module, x)
        return Flow(x, x.dtype, flow.lead)

    def _join(self, branch: Flow, after: Sequence[Part], residual: Flow | None, reason: str) -> Flow:
        branch = self._outside([part.module for part in after], branch, reason)
        if residual is None:
            return branch
        total = self._tensor(residual) + self._tensor(branch)
        return Flow(total, total.dtype, branch.lead)

    def _apply(self, before: Before, flow: Flow) -> Flow:
        """A norm or an activation that no linear takes in."""
        if before.norm is not None:
            norm = _norm(before.norm)
            if norm is None:
                return self._outside([before.norm.module], flow, "the kernels do not know this norm")
            self._note("norm", before.norm.module)
            dtype = before.norm.result_dtype(flow.dtype, cast(Tensor, before.norm.module.weight).dtype, self.device)
            return Flow(self.program.add(NormCall(flow.value, norm, dtype)), dtype, flow.lead)
        if before.activation is None:
            return flow
        why = (
            "the linear after it is called as a module"
            if before.activation.activation
            else "the kernels do not know it"
        )
        self._note_outside(why, before.activation.module)
        # The input is saved for the backward pass, so an activation that works in place gets a copy.
        x = self._tensor(flow)
        activate = before.activation.module
        gate, other = x.chunk(2, -1) if before.gated else (x, None)
        y = self.program.outside(activate, gate.clone() if getattr(activate, "inplace", False) else gate)
        if other is not None:
            y = y * other
        return Flow(y, y.dtype, flow.lead)

    def _prologue(self, before: Before) -> Prologue[Value] | None:
        """None if the linear cannot take it in."""
        if before.norm is not None:
            norm = _norm(before.norm)
            if norm is None or _is_trained(norm.weight, norm.bias):
                return None
            self._note("linear", before.norm.module)
            return Prologue(norm, "none", False)
        if before.activation is None:
            return Prologue(None, "none", before.gated)
        activation = before.activation.activation
        if activation is None:
            return None
        self._note("linear", before.activation.module)
        return Prologue(None, activation, before.gated)

    def _linear(
        self,
        layers: Sequence[FrozenWeight],
        x: Flow,
        before: Before,
        after: Sequence[Part] = (),
        residual: Flow | None = None,
        draw_order: Sequence[int] = (),
    ) -> Flow:
        """residual + after(the layers' outputs on before(x), side by side)"""
        order = draw_order or range(len(layers))
        weights = operands_of(layers, self.dtype, x.lead)
        if isinstance(weights, str):
            y = self._called(layers, self._apply(before, x), order, weights)
            return self._join(y, after, residual, "its linear is called as a module")
        prologue = self._prologue(before)
        if prologue is None:
            x = self._apply(before, x)
            prologue = Prologue(None, "none", False)
        adapted = self._adaptation(layers, weights, x, order)
        why_apart = _why_not_in_epilogue(after)
        scaling, dtype = self._scaling(() if why_apart else after, (*x.lead, weights[0].shape[0]))
        addend = None if why_apart else residual
        if addend is not None:
            dtype = torch.promote_types(dtype, addend.dtype)
        call: LinearCall[Value] = LinearCall(
            x=x.value,
            weights=tuple(weights),
            biases=tuple([layer.bias() for layer in layers]),
            dtype=self.dtype,
            out_dtype=dtype,
            adaptation=adapted,
            prologue=prologue,
            scaling=scaling,
            residual=None if addend is None else addend.value,
        )
        for layer, weight in zip(layers, weights, strict=True) if self.is_explained else ():
            self._note("linear", layer.layer, codec=weight.codec and weight.codec.name)
        y = Flow(self._add_linear(call, layers), dtype, x.lead)
        return self._join(y, after, residual, why_apart) if why_apart else y

    def _called(self, layers: Sequence[FrozenWeight], z: Flow, order: Sequence[int], reason: str) -> Flow:
        """The layers as modules. An adapted one notes its own route."""
        self._note_outside(reason, *[layer.layer for layer in layers if layer.binding is None])
        given = self._tensor(z)
        outputs = {index: self.program.outside(layers[index].layer, given) for index in order}
        y = joined([outputs[index] for index in range(len(layers))])
        return Flow(y, y.dtype, z.lead)

    def _adaptation(
        self, layers: Sequence[FrozenWeight], weights: Sequence[Weight[Any]], x: Flow, order: Sequence[int]
    ) -> Adaptation[Value] | None:
        bindings = {index: layer.binding for index, layer in enumerate(layers) if layer.binding is not None}
        if not bindings:
            return None
        first = min(bindings)
        slots = [slot for binding in bindings.values() for slot in binding.adapted]
        updates = bindings[first].updates(slots, self.device)
        strength = bindings[first].strength(layers[first].layer.training)
        columns = side_by_side(weights)
        bands = [band for index, binding in bindings.items() for band in binding.bands(columns[index].start)]
        if not strength.dropout:
            return adaptation(updates, bands, strength, ())
        rows = math.prod(x.lead)
        drawn = {index: noise_for(updates, bands, columns[index], rows) for index in order if index in bindings}
        return adaptation(updates, bands, strength, [self._cut_rows(drawn[index], x.lead) for index in bindings])

    def _cut_rows(self, noise: Tensor, lead: Sequence[int]) -> Tensor:
        return self._cut(noise.view(*lead, noise.shape[1])).flatten(0, -2) if self.is_cut else noise

    def _add_linear(self, call: LinearCall[Value], layers: Sequence[FrozenWeight]) -> Value:
        return self.program.add(call)

    def _cut(self, mask: Tensor) -> Tensor:
        return mask[:, : self.kept] if self.is_cut else mask

    def _scaling(self, after: Sequence[Part], shape: Sequence[int]) -> tuple[Scaling[Value] | None, torch.dtype]:
        """These parts only multiply, so their factors can be drawn before the product exists."""
        factor = 1.0
        dtype = self.dtype
        gain = keep = None
        sample_gain: Tensor | None = None
        for part in after:
            self._note("linear", part.module)
            if part.gain is not None:
                gain = part.gain
                dtype = part.result_dtype(dtype, gain.dtype, self.device)
            elif part.is_dropout:
                factor = 1 / (1 - part.rate)
                keep = self._cut(_dropout_mask(shape, part.rate, self.device, dtype))
            else:
                ones = torch.ones((shape[0], 1, 1), dtype=dtype, device=self.device)
                drawn = self.program.outside(part.module, ones).flatten()
                drawn = drawn.to(torch.promote_types(dtype, torch.float32))
                sample_gain = drawn if sample_gain is None else sample_gain * drawn
        return Scaling(factor, gain, keep, sample_gain) if after else None, dtype

    def _attend(
        self, mixer: Attention, x: Flow, before: Before, attending: Attending | ModelAttention, states: Tensor | None
    ) -> Flow:
        name = "cross-attention" if mixer.cross else "attention"
        if not isinstance(attending, Attending):
            self._note_outside("the model's own runs, for its cache or its rotary positions", name)
            return _flow(self.program.outside(attending, self._tensor(self._apply(before, x)), states))
        sources = self._projected(mixer, x, before, attending.heads, states)
        head_width = mixer.width // attending.heads
        scale = head_width**-0.5 if attending.scale is None else attending.scale
        values = tuple([source.value for source in sources])
        self.is_cut = self.kept is not None
        if kernel := self._flash_kernel(attending, sources, head_width, crosses=states is not None):
            self._note_outside(f"torch's {kernel} attention runs it, inside the node", name)
            call = FlashCall(
                sources=values,
                heads=attending.heads,
                scale=scale,
                causal=attending.causal,
                queries=self.kept,
                kernel=kernel,
            )
            return Flow(self.program.add(call), sources[0].dtype, x.lead)
        if (self.torch_attends and not attending.explicit) or attending.dropout == 1:
            self._note_outside("no attention that runs inside the node takes this call, so SDPA runs it", name)
            return self._attended_by_torch(attending, sources, scale)
        self._note("attention", name)
        shape = (x.lead[0], attending.heads, x.lead[1], sources[-1].lead[1])
        return Flow(self.program.add(self._attention_call(attending, values, scale, shape)), sources[0].dtype, x.lead)

    def _projected(self, mixer: Attention, x: Flow, before: Before, heads: int, states: Tensor | None) -> list[Flow]:
        """q, k and v, or one that holds the three."""
        if states is None:
            sources = [self._linear(mixer.projections, x, before, draw_order=mixer.draw_order)]
        else:
            inputs = x, _flow(states), _flow(states)
            sources = [self._linear([w], flow, before) for w, flow in zip(mixer.projections, inputs, strict=True)]
        if all([part.is_idle for part in mixer.head_norms]):
            return sources
        self._note_outside("no kernel has a norm for each head", *[part.module for part in mixer.head_norms])
        *normed, v = [t.unflatten(-1, (heads, -1)) for t in self._tensor(sources[0]).chunk(3, -1)]
        pairs = zip(mixer.head_norms, normed, strict=True)
        normed = [self.program.outside(part.module, t).to(v.dtype) for part, t in pairs]
        return [_flow(t.flatten(-2)) for t in (*normed, v)]

    def _flash_kernel(
        self, attending: Attending, sources: Sequence[Flow], head_width: int, crosses: bool
    ) -> str | None:
        if not self.torch_attends or attending.explicit or attending.mask is not None or attending.dropout:
            return None
        # Flash attention aligns a causal mask to the last key, so it needs as many queries as keys.
        if attending.causal and (self.kept is not None or crosses):
            return None
        batch, tokens = sources[0].lead
        query_shape = batch, attending.heads, self.kept or tokens, head_width
        return flash.kernel_for(query_shape, sources[-1].lead[1], attending.causal, sources[0].dtype, self.device)

    def _attended_by_torch(self, attending: Attending, sources: Sequence[Flow], scale: float) -> Flow:
        q, k, v = split_sources([self._tensor(source) for source in sources])
        heads, _, dropout, mask, causal, _ = attending
        mixed = attend(q, k, v, heads=heads, dropout=dropout, scale=scale, mask=mask, causal=causal)
        return Flow(self._cut(mixed), mixed.dtype, sources[0].lead)

    def _attention_call(
        self, attending: Attending, sources: tuple[Value, ...], scale: float, shape: Sequence[int]
    ) -> AttentionCall[Value]:
        """`shape` is that of all the scores."""
        rate = attending.dropout
        mask = attending.mask
        if mask is not None and self.kept is not None:
            mask = mask[..., : self.kept, :]
        return AttentionCall(
            sources=sources,
            heads=attending.heads,
            scale=scale,
            mask=mask,
            causal=attending.causal,
            keep=_dropout_mask(shape, rate, self.device, self.dtype)[:, :, : self.kept] if rate else None,
            keep_scale=1 / (1 - rate),
            queries=self.kept,
        )

    def _branch(self, branch: Branch, x: Flow, stream: Flow) -> Flow:
        adapter = branch.adapter
        if not is_plain(adapter):  # it notes its own route
            total = self.program.outside(adapter, self._tensor(x), branch.modality, self._tensor(stream))
            return Flow(total, total.dtype, stream.lead)
        self._note("adapter", adapter)
        own = adapter.weights(branch.modality, self.device)
        dtype = torch.promote_types(stream.dtype, self.dtype)
        call: AdapterCall[Value] = AdapterCall(
            x=x.value,
            down=own.down,
            ups=own.ups,
            down_bias=own.down_bias,
            up_bias=own.up_bias,
            residual=stream.value,
            scale=float(adapter.scale),
            activation=adapter.activation,
            dtype=self.dtype,
            out_dtype=dtype,
        )
        return Flow(self.program.add(call), dtype, stream.lead)


def is_plain(adapter: UniAdapter) -> bool:
    has_norms = adapter.input_norm is not None or adapter.cross_norm is not None
    is_watched = is_hooked(adapter) or "forward" in adapter.__dict__ or adapter.down.is_tapped
    return type(adapter) is UniAdapter and not (has_norms or is_watched)
