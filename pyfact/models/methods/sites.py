"""UniAdapter's branches at one place in a model, for when that place does not run fused."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ...ambient import Switch
from ...compat.transformers import CHECKPOINT_FUNCTION
from ...nn.uniadapter import KeyValueAdapter, UniAdapter
from ..blocks import conventions
from ..blocks.run import Branch
from ..blocks.sublayer import BlockCall
from ..blocks.watch import is_as_written
from ..discovery.layouts import PreNorm
from .beside_mlp import BesideMlp


@dataclass(eq=False)
class Site:
    """One block and its adapters, by modality. Its methods serve when the block cannot run fused."""

    block: nn.Module
    layout: PreNorm | BesideMlp | str
    adapters: dict[str, UniAdapter]
    query_residual: bool
    switch: Switch

    def crosses(self, call: BlockCall) -> bool:
        """Only BLIP's blocks have branches for their cross-attention."""
        return self.layout == "blip" and call.states is not None

    def branches(self, crosses: bool) -> list[Branch]:
        """A(the MLP's input); with cross-attention, Ac(c) + At(a)."""
        if not crosses:
            modality = next(iter(self.adapters))
            return [Branch(self.adapters[modality], modality)]
        query = [Branch(self.adapters["text"], "text", True)] if self.query_residual else []
        return [Branch(self.adapters["cross"], "cross"), *query]

    def add_branches(self, stream: Tensor, mlp_input: Tensor, query: Tensor | None = None) -> Tensor:
        for adapter, modality, reads_query in self.branches(query is not None):
            stream = adapter(query if reads_query else mlp_input, modality, stream)
        return stream

    def unfused(self, *args: object, **kwargs: object) -> object:
        block = self.block
        if self.layout == "bert":  # it reaches `post_norm_chunk`
            return type(block).forward(block, *args, **kwargs)
        if isinstance(self.layout, BesideMlp):
            return self.layout.run(self.add_branches if self.switch.on else None, args, kwargs)
        if not torch.compiler.is_compiling() and not is_as_written(type(block)):
            raise RuntimeError(
                f"UniAdapter replaces {type(block).__name__}.forward, so its patch would have no effect; undo the "
                "patch, or use FacT"
            )
        forward: Callable[..., Tensor] = self._blip_text if self.layout == "blip" else self._pre_norm
        if conventions.checkpoints_in_forward(block):
            return vars(block)[CHECKPOINT_FUNCTION](functools.partial(forward, **kwargs), *args)
        return forward(*args, **kwargs)

    def _through(self, paths: Sequence[str], x: Tensor) -> Tensor:
        for path in paths:
            x = self.block.get_submodule(path)(x)
        return x

    def _pre_norm(self, hidden_states: Tensor, *args: object, **kwargs: object) -> Tensor:
        layout = self.layout
        assert isinstance(layout, PreNorm)
        normed, attention = self._through([layout.norm1], hidden_states), self.block.get_submodule(layout.attention)
        if isinstance(attention, nn.MultiheadAttention):
            mixed = attention(normed, normed, normed, need_weights=False)
        else:
            mixed = attention(normed, *args, **kwargs)
        h = hidden_states + self._through(layout.after_attention, mixed[0] if isinstance(mixed, tuple) else mixed)
        return self.add_branches(h + self._through([layout.norm2, layout.mlp, *layout.after_mlp], h), h)

    def _feed_forward(self, x: Tensor) -> Tensor:
        return getattr(type(self.block), "feed_forward_chunk")(self.block, x)  # noqa: B009

    def post_norm_chunk(self, attention_output: Tensor) -> Tensor:
        stream = self._feed_forward(attention_output)
        return self.add_branches(stream, attention_output) if self.switch.on else stream

    def _blip_text(
        self,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None = None,
        attention_mask: Tensor | None = None,
        encoder_attention_mask: object = None,
        **kwargs: object,
    ) -> Tensor:
        cache = {name: kwargs[name] for name in conventions.CACHES if name in kwargs}
        a = self.block.get_submodule("attention")(hidden_states, attention_mask=attention_mask, **cache)[0]
        if encoder_hidden_states is None:
            return self.add_branches(self._feed_forward(a), a)
        c = self.block.get_submodule("crossattention")(
            a, attention_mask=encoder_attention_mask, encoder_hidden_states=encoder_hidden_states, **cache
        )[0]
        return self.add_branches(self._feed_forward(c), c, a)


@dataclass(eq=False)
class KeyValueSite:
    adapter: KeyValueAdapter
    switch: Switch

    def hook(self, _: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        return output + self.adapter(inputs[0]) if self.switch.on else output
