"""A block's attention as calls, from its projections to the mixed values."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor

from ....calls import flash
from ....calls.attention import AttentionCall, split_sources
from ....calls.flash import FlashCall
from ....calls.neighbours import Norm
from ....calls.rotary import RotaryCall
from ....executor import Value
from ..parts import Part
from ..sublayer import Attending, Attention, ModelAttention
from .flow import Before, Flow, dropout_mask, flow_of, is_trained, norm_of
from .linears import LinearRun


def frozen_rms_norms(parts: Sequence[Part]) -> tuple[Norm[Value], ...] | None:
    """None unless each of them is one."""
    norms = [norm_of(part) for part in parts if part.rms is not None]
    frozen = tuple([norm for norm in norms if norm is not None and not is_trained(norm.weight)])
    return frozen if len(frozen) == len(parts) else None


class AttentionRun(LinearRun):
    def _attend(
        self, mixer: Attention, x: Flow, before: Before, attending: Attending | ModelAttention, states: Tensor | None
    ) -> Flow:
        name = "cross-attention" if mixer.cross else "attention"
        if not isinstance(attending, Attending):
            self._note_outside(attending.reason, name)
            return flow_of(self.program.outside(attending, self._tensor(self._apply(before, x)), states))
        sources = self._positioned(mixer, attending, self._projected(mixer, x, before, states))
        head_width = attending.head_width or mixer.width // attending.heads
        scale = head_width**-0.5 if attending.scale is None else attending.scale
        values = tuple([source.value for source in sources])
        if attending.store is not None:
            self.stores.append((attending.store, values))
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
                key_heads=attending.key_heads,
            )
            return Flow(self.program.add(call), sources[0].dtype, x.lead)
        is_for_sdpa = not attending.explicit and attending.cap is None and attending.ranges is None
        if (self.torch_attends and is_for_sdpa) or attending.dropout == 1:
            self._note_outside("no attention that runs inside the node takes this call, so SDPA runs it", name)
            return self._attended_by_torch(attending, sources, scale)
        self._note("attention", name)
        shape = (x.lead[0], attending.heads, x.lead[1], sources[-1].lead[1])
        return Flow(self.program.add(self._attention_call(attending, values, scale, shape)), sources[0].dtype, x.lead)

    def _projected(self, mixer: Attention, x: Flow, before: Before, states: Tensor | None) -> list[Flow]:
        """q, k and v, or one that holds the three."""
        if states is None:
            return [self._linear(mixer.projections, x, before, draw_order=mixer.draw_order)]
        q, *others = mixer.projections
        return [self._linear([q], x, before), *[self._linear([w], flow_of(states), Before()) for w in others]]

    def _positioned(self, mixer: Attention, attending: Attending, sources: list[Flow]) -> list[Flow]:
        """After the norms of the heads and the rotary positions."""
        parts = () if all([part.is_idle for part in mixer.head_norms]) else mixer.head_norms
        norms = frozen_rms_norms(parts)
        if norms is None:
            assert attending.cos is None
            return self._normed_by_modules(parts, sources[0], attending.heads)
        if not norms and attending.cos is None:
            return sources
        self._note("rotary", *[part.module for part in parts], None if attending.cos is None else "rotary positions")
        call: RotaryCall[Value] = RotaryCall(
            qkv=sources[0].value,
            heads=attending.heads,
            key_heads=attending.key_heads or attending.heads,
            cos=attending.cos,
            sin=attending.sin,
            norms=norms,
            interleaved=attending.interleaved,
        )
        return [Flow(self.program.add(call), sources[0].dtype, sources[0].lead)]

    def _normed_by_modules(self, parts: Sequence[Part], qkv: Flow, heads: int) -> list[Flow]:
        self._note_outside("of the norms for each head, the kernels have frozen RMS ones", *[p.module for p in parts])
        *normed, v = [t.unflatten(-1, (heads, -1)) for t in self._tensor(qkv).chunk(3, -1)]
        normed = [self.program.outside(part.module, t).to(v.dtype) for part, t in zip(parts, normed, strict=True)]
        return [flow_of(t.flatten(-2)) for t in (*normed, v)]

    def _flash_kernel(
        self, attending: Attending, sources: Sequence[Flow], head_width: int, crosses: bool
    ) -> str | None:
        is_plain = attending.mask is None and attending.ranges is None and attending.cap is None
        if not self.torch_attends or attending.explicit or attending.dropout or not is_plain:
            return None
        # Flash attention aligns a causal mask to the last key, so it needs as many queries as keys.
        if attending.causal and (self.kept is not None or crosses):
            return None
        batch, tokens = sources[0].lead
        query_shape = batch, attending.heads, self.kept or tokens, head_width
        keys = sources[-1].lead[1]
        return flash.kernel_for(query_shape, keys, attending.causal, sources[0].dtype, self.device, attending.key_heads)

    def _attended_by_torch(self, attending: Attending, sources: Sequence[Flow], scale: float) -> Flow:
        heads, key_heads = attending.heads, attending.key_heads or attending.heads
        pieces = split_sources([self._tensor(source) for source in sources], heads, key_heads)
        q, k, v = [
            t.unflatten(-1, (count, -1)).transpose(1, 2)
            for t, count in zip(pieces, (heads, key_heads, key_heads), strict=True)
        ]
        if key_heads != heads and attending.mask is not None:  # the fast kernel that takes a mask takes no groups
            k, v = [t.repeat_interleave(heads // key_heads, 1) for t in (k, v)]
        mixed = F.scaled_dot_product_attention(
            q,
            k,
            v,
            attending.mask,
            attending.dropout,
            attending.causal,
            scale=scale,
            enable_gqa=key_heads != heads and attending.mask is None,
        )
        return Flow(self._cut(mixed.transpose(1, 2).flatten(2)), mixed.dtype, sources[0].lead)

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
            key_heads=attending.key_heads,
            ranges=attending.ranges,
            cap=attending.cap,
        )
