"""Where UniAdapter goes: in parallel with the feed-forward sublayer of every block."""

import functools
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ..config import UniAdapterConfig
from ..nn.factors import Switch
from ..nn.uniadapter import MODALITIES, KeyValueAdapter, LayerOptions, UniAdapter
from .blocks import conventions
from .blocks.fused import has_its_familys_forward
from .blocks.run import Branch
from .blocks.watch import is_as_written
from .family import Block, PreNorm
from .fusion import fuse
from .holder import Holder


@dataclass(eq=False)
class Site:
    """One block and its adapters, by modality. Its methods serve when the block cannot run fused."""

    block: nn.Module
    layout: PreNorm | str
    adapters: dict[str, UniAdapter]
    query_residual: bool
    switch: Switch

    def branches(self, crosses: bool) -> list[Branch]:
        """A(the MLP's input); with cross-attention, Ac(c) + At(a)."""
        if not crosses:
            modality = next(iter(self.adapters))
            return [Branch(self.adapters[modality], modality)]
        query = [Branch(self.adapters["text"], "text", True)] if self.query_residual else []
        return [Branch(self.adapters["cross"], "cross"), *query]

    def _add_branches(self, stream: Tensor, mlp_input: Tensor, query: Tensor | None = None) -> Tensor:
        for adapter, modality, reads_query in self.branches(query is not None):
            stream = adapter(query if reads_query else mlp_input, modality, stream)
        return stream

    def unfused(self, *args: object, **kwargs: object) -> object:
        block = self.block
        if self.layout == "bert":  # it reaches `post_norm_chunk`
            return type(block).forward(block, *args, **kwargs)
        if not torch.compiler.is_compiling() and not is_as_written(type(block)):
            warnings.warn(
                f"UniAdapter replaces {type(block).__name__}.forward, so its patch has no effect", stacklevel=2
            )
        forward: Callable[..., Tensor] = self._blip_text if self.layout == "blip" else self._pre_norm
        if conventions.checkpoints_in_forward(block):
            return vars(block)["_gradient_checkpointing_func"](functools.partial(forward, **kwargs), *args)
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
        return self._add_branches(h + self._through([layout.norm2, layout.mlp, *layout.after_mlp], h), h)

    def _feed_forward(self, x: Tensor) -> Tensor:
        return getattr(type(self.block), "feed_forward_chunk")(self.block, x)  # noqa: B009

    def post_norm_chunk(self, attention_output: Tensor) -> Tensor:
        stream = self._feed_forward(attention_output)
        return self._add_branches(stream, attention_output) if self.switch.on else stream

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
            return self._add_branches(self._feed_forward(a), a)
        c = self.block.get_submodule("crossattention")(
            a, attention_mask=encoder_attention_mask, encoder_hidden_states=encoder_hidden_states, **cache
        )[0]
        return self._add_branches(self._feed_forward(c), c, a)


@dataclass(eq=False)
class KeyValueSite:
    adapter: KeyValueAdapter
    switch: Switch

    def hook(self, _: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        return output + self.adapter(inputs[0]) if self.switch.on else output


def _modalities(block: Block) -> tuple[str, ...]:
    layout, crosses = block.family.layout, hasattr(block.module, "crossattention")
    if not isinstance(layout, PreNorm | str) or (layout == "bert" and crosses):
        raise ValueError(
            f"UniAdapter has no place in {block.path} ({type(block.module).__name__}): it needs a pre-norm block, "
            "a BERT encoder layer or a BLIP layer. FacT adapts this model."
        )
    return ("text", "cross") if crosses else ("visual",) if block.tower == "vision" else ("text",)


def _check_replaceable(block: Block, replacing: Holder | None) -> None:
    """Except in BERT, UniAdapter redoes the block's forward, so a subclass's or a patched one would be lost."""
    ours = replacing is not None and (block.module, "forward") in replacing.overrides
    patched = "forward" in vars(block.module) and not ours
    if block.family.layout != "bert" and (patched or not has_its_familys_forward(block)):
        raise ValueError(f"{block.path} has a forward of its own, which UniAdapter would replace")


def plan_uniadapter(
    holder: Holder, config: UniAdapterConfig, blocks: Sequence[Block], replacing: Holder | None
) -> Callable[[], None]:
    """Gives the holder its adapters, and returns the step that changes the model."""
    one_width = len({block.width for block in blocks}) == 1

    def name_of(block: Block, modality: str) -> str:
        # Encoders of different widths cannot share a down-projection; text and cross still do.
        group = (
            modality if not config.share else "shared" if one_width else "visual" if modality == "visual" else "text"
        )
        return f"{group}.layer{block.layer}"

    served: dict[str, set[str]] = {}
    for block in blocks:
        for modality in _modalities(block):
            served.setdefault(name_of(block, modality), set()).add(modality)
        _check_replaceable(block, replacing)

    sites: dict[nn.Module, Site] = {}
    hooks: list[tuple[nn.Module, KeyValueSite]] = []
    adapters: dict[str, UniAdapter] = {}
    options = LayerOptions(
        activation=config.activation, bias=config.bias, input_norm=config.input_norm, cross_norm=config.cross_norm
    )
    for block in blocks:
        like, layout = block.first_weight, block.family.layout
        assert isinstance(layout, PreNorm | str)
        names = {modality: name_of(block, modality) for modality in _modalities(block)}
        for name in names.values():
            if name not in adapters:
                adapters[name] = UniAdapter(
                    block.width,
                    config.bottleneck,
                    config.scale,
                    modalities=[modality for modality in MODALITIES if modality in served[name]],
                    device=like.device,
                    dtype=like.dtype,
                    _initialize=False,
                    **options,
                )
                holder.add(name, adapters[name])
        mine = {modality: adapters[name] for modality, name in names.items()}
        sites[block.module] = Site(block.module, layout, mine, config.query_residual, holder.switch)
        holder.adapted_blocks[block.module] = None
        for role, path in (("cross_k", "key"), ("cross_v", "value")) if config.kv_rank and "cross" in mine else ():
            linear = block.module.get_submodule(f"crossattention.self.{path}")
            fresh = KeyValueAdapter(like, vars(linear)["in_features"], vars(linear)["out_features"], config.kv_rank)
            hooks.append((linear, KeyValueSite(holder.add(f"{block.tower}.{role}", fresh), holder.switch)))
    if config.kv_rank and not hooks:
        raise ValueError("kv_rank asks for key/value adapters, but this model has no cross-attention")

    def attach() -> None:
        for module, site in sites.items():
            if site.layout == "bert":
                holder.override(module, "feed_forward_chunk", site.post_norm_chunk)
        fuse(holder, blocks, sites)
        holder.hooks += [linear.register_forward_hook(site.hook) for linear, site in hooks]

    return attach
