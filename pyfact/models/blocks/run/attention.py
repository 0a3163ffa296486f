"""A block's attention as calls, from its projections to the mixed values."""

from collections.abc import Sequence

from torch import Tensor

from ....calls import flash
from ....calls.attention import AttentionCall, split_sources
from ....calls.flash import FlashCall
from ....executor import Value
from ....nn.fact import attend
from ..sublayer import Attending, Attention, ModelAttention
from .flow import Before, Flow, dropout_mask, flow_of
from .linears import LinearRun


class AttentionRun(LinearRun):
    def _attend(
        self, mixer: Attention, x: Flow, before: Before, attending: Attending | ModelAttention, states: Tensor | None
    ) -> Flow:
        name = "cross-attention" if mixer.cross else "attention"
        if not isinstance(attending, Attending):
            self._note_outside("the model's own runs, for its cache or its rotary positions", name)
            return flow_of(self.program.outside(attending, self._tensor(self._apply(before, x)), states))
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
            inputs = x, flow_of(states), flow_of(states)
            sources = [self._linear([w], flow, before) for w, flow in zip(mixer.projections, inputs, strict=True)]
        if all([part.is_idle for part in mixer.head_norms]):
            return sources
        self._note_outside("no kernel has a norm for each head", *[part.module for part in mixer.head_norms])
        *normed, v = [t.unflatten(-1, (heads, -1)) for t in self._tensor(sources[0]).chunk(3, -1)]
        pairs = zip(mixer.head_norms, normed, strict=True)
        normed = [self.program.outside(part.module, t).to(v.dtype) for part, t in pairs]
        return [flow_of(t.flatten(-2)) for t in (*normed, v)]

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
            keep=dropout_mask(shape, rate, self.device, self.dtype)[:, :, : self.kept] if rate else None,
            keep_scale=1 / (1 - rate),
            queries=self.kept,
        )
