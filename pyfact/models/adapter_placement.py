"""Where UniAdapter goes: in parallel with the feed-forward sublayer of every block."""

import functools
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ..ambient import Switch
from ..config import UniAdapterConfig
from ..nn.frozen import is_ours, like_weight, shape_of
from ..nn.uniadapter import MODALITIES, KeyValueAdapter, LayerOptions, UniAdapter
from .beside_mlp import BesideMlp
from .blocks import conventions
from .blocks.fused import has_its_familys_forward
from .blocks.run import Branch
from .blocks.watch import is_as_written
from .family import Block
from .fusion import fuse
from .holder import Holder
from .layouts import Decoder, PreNorm


@dataclass(eq=False)
class Site:
    """One block and its adapters, by modality. Its methods serve when the block cannot run fused."""

    block: nn.Module
    layout: PreNorm | BesideMlp | str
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


def layout_for(block: Block) -> PreNorm | BesideMlp | str | None:
    layout = block.family.layout
    if layout == "bert" and hasattr(block.module, "crossattention"):
        return None
    return layout if isinstance(layout, PreNorm | str) else BesideMlp.of(block)


def _modalities(block: Block) -> tuple[str, ...]:
    if block.family.layout == "blip" and hasattr(block.module, "crossattention"):
        return "text", "cross"
    return ("visual",) if block.tower == "vision" else ("text",)


def _check_replaceable(block: Block, layout: PreNorm | BesideMlp | str) -> None:
    """Except in BERT, UniAdapter stands in for the block's forward, so a patched one would be lost."""
    patched = "forward" in vars(block.module) and not is_ours(vars(block.module)["forward"])
    is_redone = not isinstance(layout, BesideMlp)
    if layout != "bert" and (patched or (is_redone and not has_its_familys_forward(block))):
        raise ValueError(f"{block.path} has a forward of its own, which UniAdapter would replace")


def _no_place(blocks: Sequence[Block]) -> str:
    others = f" and {len(blocks) - 1} more" if len(blocks) > 1 else ""
    return (
        f"UniAdapter has no place in {blocks[0].path} ({type(blocks[0].module).__name__}){others}: it needs a block "
        "with one feed-forward layer, and in BERT's kind no cross-attention. FacT adapts this model."
    )


class UniAdapterPlacement:
    """Making one gives the holder its adapters and checks everything. Only `attach` changes the model."""

    def __init__(self, holder: Holder, config: UniAdapterConfig, blocks: Sequence[Block]) -> None:
        layouts = [(block, layout_for(block)) for block in blocks]
        self.holder, self.config = holder, config
        self.blocks = [block for block, layout in layouts if layout is not None]
        self.left_out = [block for block, layout in layouts if layout is None]
        if not self.blocks or not all(block.is_discovered for block in self.left_out):
            raise ValueError(_no_place(self.left_out))
        self.sites: dict[nn.Module, Site] = {}
        self.key_value_sites: dict[nn.Module, KeyValueSite] = {}
        adapters = self._adapters()
        for block, layout in layouts:
            if layout is not None:
                _check_replaceable(block, layout)
                self.sites[block.module] = Site(
                    block.module, layout, adapters[block.module], config.query_residual, holder.switch
                )
                holder.adapted_blocks[block.module] = None
                self._place_key_value_adapters(block)
        if config.kv_rank and not self.key_value_sites:
            raise ValueError(
                "kv_rank asks for key/value adapters, but this model has no cross-attention of BLIP's kind"
            )

    def _adapters(self) -> dict[nn.Module, dict[str, UniAdapter]]:
        """Each block's, by modality."""
        config, one_width = self.config, len({block.width for block in self.blocks}) == 1
        users: dict[str, list[tuple[Block, str]]] = {}
        for block in self.blocks:
            for modality in _modalities(block):
                # Encoders of different widths cannot share a down-projection; text and cross still do.
                own = "visual" if modality == "visual" else "text"
                name = f"{modality if not config.share else 'shared' if one_width else own}.layer{block.layer}"
                if name in users and users[name][0][0].width != block.width:
                    name = f"{block.tower}_own.layer{block.layer}"
                users.setdefault(name, []).append((block, modality))
        options = LayerOptions(
            activation=config.activation, bias=config.bias, input_norm=config.input_norm, cross_norm=config.cross_norm
        )
        found: dict[nn.Module, dict[str, UniAdapter]] = {block.module: {} for block in self.blocks}
        for name, served in users.items():
            like = like_weight(served[0][0].first_layer)
            adapter = UniAdapter(
                served[0][0].width,
                config.bottleneck,
                config.scale,
                modalities=[modality for modality in MODALITIES if modality in {own for _, own in served}],
                device=like.device,
                dtype=like.dtype,
                _initialize=False,
                **options,
            )
            for block, modality in served:
                found[block.module][modality] = self.holder.add(name, adapter)
        return {block.module: {m: found[block.module][m] for m in _modalities(block)} for block in self.blocks}

    def _place_key_value_adapters(self, block: Block) -> None:
        if not (self.config.kv_rank and "cross" in _modalities(block)):
            return
        for role, path in (("cross_k", "key"), ("cross_v", "value")):
            linear = block.module.get_submodule(f"crossattention.self.{path}")
            outputs, inputs = shape_of(linear)
            fresh = KeyValueAdapter(like_weight(linear), inputs, outputs, self.config.kv_rank)
            adapter = self.holder.add(f"{block.tower}.{role}", fresh)
            self.key_value_sites[linear] = KeyValueSite(adapter, self.holder.switch)

    def attach(self) -> None:
        holder, fused_branches = self.holder, {}
        for block in self.blocks:
            site = self.sites[block.module]
            if site.layout == "bert":
                holder.override(block.module, "feed_forward_chunk", site.post_norm_chunk)
            if isinstance(site.layout, BesideMlp):
                holder.hooks += site.layout.listen()
            if not isinstance(site.layout, BesideMlp) or isinstance(block.family.layout, Decoder):
                fused_branches[block.module] = site
            else:
                holder.override(block.module, "forward", site.unfused)
        fuse(holder, self.blocks, fused_branches)
        holder.hooks += [linear.register_forward_hook(site.hook) for linear, site in self.key_value_sites.items()]
        if self.left_out:
            warnings.warn(_no_place(self.left_out), stacklevel=4)
