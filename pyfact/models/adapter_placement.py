"""Where UniAdapter goes: in parallel with the feed-forward sublayer of every block."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from ..config import UniAdapterConfig
from ..nn.factors import Switch
from ..nn.uniadapter import MODALITIES, KeyValueAdapter, UniAdapter
from .family import Block, PreNorm, class_name, find, weight_of
from .holder import Holder


@dataclass(eq=False)
class Site:
    """One block and its adapters, by modality. The methods stand in for the block's own."""

    block: Any
    layout: Any
    adapters: dict[str, UniAdapter]
    query_residual: bool
    switch: Switch

    def _add(self, modality: str, x: Tensor, stream: Tensor) -> Tensor:
        return self.adapters[modality](x, modality, stream) if self.switch.on else stream

    def _through(self, paths: Sequence[str], x: Tensor) -> Tensor:
        for path in paths:
            x = self.block.get_submodule(path)(x)
        return x

    def pre_norm(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """h + MLP(LN(h)) + A(h)"""
        layout = self.layout
        normed, attention = self._through([layout.norm1], hidden_states), self.block.get_submodule(layout.attention)
        if isinstance(attention, nn.MultiheadAttention):
            mixed = attention(normed, normed, normed, need_weights=False)
        else:
            mixed = attention(normed, *args, **kwargs)
        h = hidden_states + self._through(layout.after_attention, mixed[0] if isinstance(mixed, tuple) else mixed)
        return self._add(
            next(iter(self.adapters)), h, h + self._through([layout.norm2, layout.mlp, *layout.after_mlp], h)
        )

    def post_norm_chunk(self, attention_output: Tensor) -> Tensor:
        """FF(a) + At(a)"""
        stream = type(self.block).feed_forward_chunk(self.block, attention_output)
        return self._add(next(iter(self.adapters)), attention_output, stream)

    def blip_text(
        self,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None = None,
        attention_mask: Tensor | None = None,
        encoder_attention_mask: Any = None,
        **kwargs: Any,
    ) -> Tensor:
        """FF(a) + At(a) for text alone; FF(c) + At(a) + Ac(c) with cross-attention."""
        layer = self.block
        cache = {name: kwargs[name] for name in ("cache", "past_key_values") if name in kwargs}
        a = layer.attention(hidden_states, attention_mask=attention_mask, **cache)[0]
        if encoder_hidden_states is None:
            return self._add("text", a, layer.feed_forward_chunk(a))
        c = layer.crossattention(
            a, attention_mask=encoder_attention_mask, encoder_hidden_states=encoder_hidden_states, **cache
        )[0]
        stream = self._add("cross", c, layer.feed_forward_chunk(c))
        return self._add("text", a, stream) if self.query_residual else stream


@dataclass(eq=False)
class KeyValueSite:
    adapter: KeyValueAdapter
    switch: Switch

    def hook(self, _: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        return output + self.adapter(inputs[0]) if self.switch.on else output


def _modalities(block: Block) -> tuple[str, ...]:
    layout, crosses = block.family.layout, hasattr(block.module, "crossattention")
    if layout is None or (layout == "bert" and crosses):
        raise ValueError(
            f"UniAdapter has no place in {block.path} ({type(block.module).__name__}): it needs a pre-norm block, "
            "a BERT encoder layer or a BLIP layer. FacT adapts this model."
        )
    return ("text", "cross") if crosses else ("visual",) if block.tower == "vision" else ("text",)


def _method(block: Block) -> tuple[str, str]:
    """The block's method that is replaced, and the `Site` method that replaces it."""
    if isinstance(block.family.layout, PreNorm):
        return "forward", "pre_norm"
    return ("forward", "blip_text") if block.family.layout == "blip" else ("feed_forward_chunk", "post_norm_chunk")


def _check_replaceable(block: Block, replacing: Holder | None) -> None:
    """UniAdapter redoes the block's forward, so a subclass's or a patched one would be lost."""
    classes = type(block.module).__mro__
    subclasses = classes[: [class_name(cls) for cls in classes].index(block.family.block_name)]
    ours = replacing is not None and (block.module, "forward") in replacing.overrides
    patched = "forward" in vars(block.module) and not ours
    if _method(block)[0] == "forward" and (patched or any("forward" in vars(cls) for cls in subclasses)):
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

    sites: list[tuple[Block, Site]] = []
    hooks: list[tuple[nn.Module, KeyValueSite]] = []
    adapters: dict[str, UniAdapter] = {}
    options = {name: getattr(config, name) for name in ("activation", "bias", "input_norm", "cross_norm")}
    for block in blocks:
        like = weight_of(find(block.module, next(iter(block.family.linears))))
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
        sites.append((block, Site(block.module, block.family.layout, mine, config.query_residual, holder.switch)))
        for role, path in (("cross_k", "key"), ("cross_v", "value")) if config.kv_rank and "cross" in mine else ():
            linear = find(block.module, f"crossattention.self.{path}")
            fresh = KeyValueAdapter(like, linear.in_features, linear.out_features, config.kv_rank)
            hooks.append((linear, KeyValueSite(holder.add(f"{block.tower}.{role}", fresh), holder.switch)))
    if config.kv_rank and not hooks:
        raise ValueError("kv_rank asks for key/value adapters, but this model has no cross-attention")

    def attach() -> None:
        for block, site in sites:
            replaced, replacement = _method(block)
            holder.override(block.module, replaced, getattr(site, replacement))
        holder.hooks += [linear.register_forward_hook(site.hook) for linear, site in hooks]

    return attach
