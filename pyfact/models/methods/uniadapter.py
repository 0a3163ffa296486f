"""Where UniAdapter goes: in parallel with the feed-forward sublayer of every block."""

from collections.abc import Sequence

from torch import nn

from ...compat.forwards import has_foreign_forward
from ...config import UniAdapterConfig
from ...nn.frozen import like_weight, shape_of
from ...nn.uniadapter import MODALITIES, KeyValueAdapter, LayerOptions, UniAdapter
from ..blocks.fused import has_its_familys_forward
from ..blocks.fusion import fuse
from ..discovery.family import Block
from ..discovery.layouts import AroundAttention, PreNorm
from ..state.holder import Holder
from ..state.placement import Placement
from .base import Attachment, Choice
from .beside_mlp import BesideMlp
from .sites import KeyValueSite, Site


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
    patched = has_foreign_forward(block.module)
    is_redone = not isinstance(layout, BesideMlp)
    if layout != "bert" and (patched or (is_redone and not has_its_familys_forward(block))):
        raise ValueError(f"{block.path} has a forward of its own, which UniAdapter would replace")


def _no_place(blocks: Sequence[Block]) -> str:
    others = f" and {len(blocks) - 1} more" if len(blocks) > 1 else ""
    return (
        f"UniAdapter has no place in {blocks[0].path} ({type(blocks[0].module).__name__}){others}: it needs a block "
        "with one feed-forward layer, and in BERT's kind no cross-attention. FacT adapts this model."
    )


def _placements(config: UniAdapterConfig, blocks: Sequence[Block]) -> list[Placement]:
    """One for each block and modality. Those with the same key share a down-projection."""
    has_one_width = len({block.width for block in blocks}) == 1
    widths: dict[str, int] = {}
    placements = []
    for block in blocks:
        for modality in _modalities(block):
            # Encoders of different widths cannot share a down-projection; text and cross still do.
            own = "visual" if modality == "visual" else "text"
            group = modality if not config.share else "shared" if has_one_width else own
            key = f"{group}.layer{block.layer}"
            if widths.setdefault(key, block.width) != block.width:
                key = f"{block.tower}_own.layer{block.layer}"
            placement = Placement(
                key=key,
                path=block.path,
                tower=block.tower,
                layer=block.layer,
                role=modality,
                shape=(block.width, block.width),
                rows=(0, block.width),
            )
            placements.append(placement)
    return placements


class UniAdapterAttachment(Attachment):
    def __init__(self, blocks: Sequence[Block], holder: Holder, config: UniAdapterConfig) -> None:
        super().__init__()
        self.holder = holder
        self.config = config
        paths = {placement.path for placement in holder.placements}
        self.blocks = [block for block in blocks if block.path in paths]
        adapters = self._adapters()
        for block in self.blocks:
            layout = layout_for(block)
            if layout is None:
                raise ValueError(_no_place([block]))
            _check_replaceable(block, layout)
            placements = [placement for placement in holder.placements if placement.path == block.path]
            own = {placement.role: adapters[placement.key] for placement in placements}
            self.sites[block.module] = Site(block.module, layout, own, config.query_residual, holder.switch)
            holder.adapted_blocks[block.module] = None
            if config.kv_rank and "cross" in own:
                self._add_key_value_adapters(block, placements[0].tower)
        if config.kv_rank and not self.key_value_sites:
            raise ValueError(
                "kv_rank asks for key/value adapters, but this model has no cross-attention of BLIP's kind"
            )

    def _adapters(self) -> dict[str, UniAdapter]:
        """By key."""
        config = self.config
        blocks = {block.path: block for block in self.blocks}
        users: dict[str, list[Placement]] = {}
        for placement in self.holder.placements:
            users.setdefault(placement.key, []).append(placement)
        options = LayerOptions(
            activation=config.activation, bias=config.bias, input_norm=config.input_norm, cross_norm=config.cross_norm
        )
        adapters = {}
        for key, served in users.items():
            first = blocks[served[0].path]
            like = like_weight(first.first_layer)
            adapter = UniAdapter(
                first.width,
                config.bottleneck,
                config.scale,
                modalities=[modality for modality in MODALITIES if modality in {own.role for own in served}],
                device=like.device,
                dtype=like.dtype,
                _initialize=False,
                **options,
            )
            adapters[key] = self.holder.add(key, adapter)
        return adapters

    def _add_key_value_adapters(self, block: Block, tower: str) -> None:
        for role, path in (("cross_k", "key"), ("cross_v", "value")):
            linear = block.module.get_submodule(f"crossattention.self.{path}")
            outputs, inputs = shape_of(linear)
            fresh = KeyValueAdapter(like_weight(linear), inputs, outputs, self.config.kv_rank)
            adapter = self.holder.add(f"{tower}.{role}", fresh)
            self.key_value_sites[linear] = KeyValueSite(adapter, self.holder.switch)

    def attach(self) -> None:
        holder, fused_branches = self.holder, {}
        for block in self.blocks:
            site = self.sites[block.module]
            if site.layout == "bert":
                holder.override(block.module, "feed_forward_chunk", site.post_norm_chunk)
            if isinstance(site.layout, BesideMlp):
                holder.hooks += site.layout.listen()
            if not isinstance(site.layout, BesideMlp) or isinstance(block.family.layout, AroundAttention):
                fused_branches[block.module] = site
            else:
                holder.override(block.module, "forward", site.unfused)
        fuse(holder, self.blocks, fused_branches)
        holder.hooks += [linear.register_forward_hook(site.hook) for linear, site in self.key_value_sites.items()]


class UniAdapters:
    config_class = UniAdapterConfig
    why_not_foldable = "a UniAdapter: it is non-linear, so it cannot be folded into the weights"

    def choose(self, config: UniAdapterConfig, blocks: Sequence[Block]) -> Choice:
        left_out = [block for block in blocks if layout_for(block) is None]
        if len(left_out) == len(blocks) or not all(block.is_discovered for block in left_out):
            raise ValueError(_no_place(left_out))
        placements = _placements(config, [block for block in blocks if layout_for(block) is not None])
        return Choice(placements, _no_place(left_out) if left_out else None)

    def locate(self, model: nn.Module, blocks: Sequence[Block], stored: Sequence[Placement]) -> list[Placement]:
        by_path = {block.path: block for block in blocks}
        by_layer = {(block.tower, block.layer): block for block in blocks}
        located = []
        for placement in stored:
            block = by_path.get(placement.path) or by_layer.get((placement.tower, placement.layer))
            if block is None or placement.role not in MODALITIES:
                raise ValueError(f"it holds {placement.key}, for which this model has no place: no {placement.path}")
            located.append(placement._replace(path=block.path))
        return located

    def bind(self, model: nn.Module, blocks: Sequence[Block], holder: Holder) -> Attachment:
        assert isinstance(holder.config, UniAdapterConfig)
        return UniAdapterAttachment(blocks, holder, holder.config)
