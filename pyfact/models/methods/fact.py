"""FacT and LoRA: factors bound to linears, and to the weights that overlays update."""

import dataclasses
import functools
from collections.abc import Sequence

from torch import nn

from ...compat.modules import parameter_table
from ...config import FacTConfig
from ...nn.binding import Binding, shared_factors, slot_factors
from ...nn.dora import binding_class
from ...nn.fact import FacTAttention, FacTLinear, FacTReadLinear, start_reading, stop_reading
from ...nn.factors import Factors
from ...nn.frozen import (
    PLAIN_ATTENTIONS,
    PLAIN_LINEARS,
    is_linear,
    is_plain,
    is_plain_bitsandbytes,
    like_weight,
    shape_of,
)
from ...nn.overlays import Matrices, PairOverlay
from ..blocks.fusion import fuse
from ..discovery.family import USER_FAMILIES, Block, module_at
from ..discovery.readers import Reading, readings_in
from ..state.holder import Holder
from ..state.placement import MOST_ROWS, Placement
from . import fact_choice
from .adaptable import why_no_overlay, why_not_adaptable
from .base import Attachment, Choice
from .first_call import check_first_call


class RankDropout(nn.Dropout):
    """The rate of all the adapter's layers, where a trainer that sets every `nn.Dropout`'s `p` finds it."""

    def __init__(self, rate: float, bindings: list[Binding]) -> None:
        super().__init__(rate)
        self.bindings = bindings

    def __setattr__(self, name: str, value: object) -> None:
        super().__setattr__(name, value)  # type: ignore[arg-type]
        for binding in vars(self).get("bindings", ()) if name == "p" else ():
            binding.config = dataclasses.replace(binding.config, dropout=value)


class FacTAttachment(Attachment):
    def __init__(self, model: nn.Module, blocks: Sequence[Block], holder: Holder, config: FacTConfig) -> None:
        super().__init__()
        self.holder = holder
        self.config = config
        self.blocks = blocks
        self.readings: dict[nn.Module, Reading] = {}  # for the layers whose weight a parent may read
        self.attentions: list[nn.Module] = []  # each nn.MultiheadAttention with an adapted projection
        by_weight: dict[tuple[str, str | None], list[Placement]] = {}
        for placement in holder.placements:
            by_weight.setdefault((placement.path, placement.parameter), []).append(placement)
        block_of = {f"{block.path}.{own.path}": block for block in blocks for own in (*block.linears, *block.experts)}
        refused: dict[str, str] = {}
        for (path, parameter), placements in by_weight.items():
            block = block_of.get(path)
            if parameter is None:
                reason = self._add_linear(model, path.rpartition(".")[0] if block is None else block.path, placements)
            else:
                reason = self._add_overlay(model.get_submodule(path), parameter, placements)
            if reason:
                refused[path] = reason
            elif block is not None:
                holder.adapted_blocks[block.module] = None if config.fuse_blocks else "fuse_blocks is off"
        if refused:
            raise ValueError(f"FacT cannot adapt {fact_choice.listed(refused)}")

    def _add_linear(self, model: nn.Module, owner_path: str, placements: Sequence[Placement]) -> str | None:
        """Says why it could not."""
        owner = model.get_submodule(owner_path)
        name = placements[0].path.removeprefix(owner_path).lstrip(".")
        layer = owner.get_submodule(name)
        reading = readings_in(owner, [name]).get(name)
        if reason := why_not_adaptable(layer, reading):
            return reason
        self.bindings[layer] = self._bind(layer, placements)
        self._note_readers(owner, name, reading)
        return None

    def _add_overlay(self, module: nn.Module, parameter: str, placements: Sequence[Placement]) -> str | None:
        """Says why it could not."""
        if reason := why_no_overlay(module, parameter):
            return reason
        is_transposed = fact_choice.matrices_of(module, parameter).is_transposed
        matrices = Matrices(placements[0].experts, placements[0].shape, is_transposed)
        binding = self._bind(module, placements)
        self.overlays.append(PairOverlay(module, parameter, self.holder.switch, binding, matrices))
        return None

    def _bind(self, layer: nn.Module, placements: Sequence[Placement]) -> Binding:
        like = like_weight(layer)
        rows, columns = placements[0].shape
        experts = placements[0].experts
        block = placements[0].block
        shared = self.holder.add(placements[0].shared, shared_factors(self.config, block, like))
        slots: list[Factors | None] = []
        widths: list[int] = []
        for placement in sorted(placements, key=lambda placement: placement.rows):
            gap = placement.rows[0] - sum(widths)
            if gap < 0:
                raise ValueError(f"it adapts some rows of {placement.path} twice")
            if gap:
                slots.append(None)
                widths.append(gap)
            factors = slot_factors(self.config, block, (placement.height, columns), like, placement.rank, experts)
            slots.append(self.holder.add(placement.key, factors))
            widths.append(placement.height)
        if sum(widths) < rows:
            slots.append(None)
            widths.append(rows - sum(widths))
        kind = binding_class(self.config)
        binding = kind(self.config, block, shared, slots, tuple(widths), self.holder.switch, experts is not None)
        self.holder.all_bindings.append(binding)
        return binding

    def _note_readers(self, owner: nn.Module, path: str, reading: Reading | None) -> None:
        layer, parent = owner.get_submodule(path), owner.get_submodule(path.rpartition(".")[0])
        if reading is not None and type(layer) in (*PLAIN_LINEARS, *PLAIN_ATTENTIONS):
            self.readings[layer] = reading
        self.attentions += [module for module in (layer, parent) if type(module) in PLAIN_ATTENTIONS]

    def _rebind(self, layer: nn.Module, binding: Binding) -> None:
        holder = self.holder
        holder.override(layer, "binding", binding)
        if is_plain_bitsandbytes(layer):
            holder.override(layer, "forward", functools.partial(binding.bitsandbytes_forward, layer))
        elif not is_plain(layer):
            holder.hooks.append(layer.register_forward_hook(binding.after_forward, prepend=True, with_kwargs=True))
        elif isinstance(layer, nn.Linear):
            holder.reclass(layer, FacTReadLinear if layer in self.readings else FacTLinear)
        else:
            holder.override(layer, "forward", functools.partial(binding.conv1d_forward, layer))

    def attach(self) -> None:
        holder = self.holder
        for attention in dict.fromkeys(self.attentions):
            holder.override(attention, "binding", self.bindings.get(attention))
            holder.reclass(attention, FacTAttention)
        for layer, binding in self.bindings.items():
            if layer not in self.attentions:
                self._rebind(layer, binding)
        holder.bindings = dict(self.bindings)
        if self.config.dropout:
            holder.add_module("dropout", RankDropout(self.config.dropout, holder.all_bindings))
        for reader in dict.fromkeys(module for reading in self.readings.values() for module in reading.readers):
            holder.hooks.append(reader.register_forward_pre_hook(start_reading))
            holder.hooks.append(reader.register_forward_hook(stop_reading, always_call=True))
        adapted = [block for block in self.blocks if block.module in holder.adapted_blocks]
        if self.config.fuse_blocks:
            fuse(holder, adapted)
        for block in adapted:
            if block.layer == 0 and block.family in USER_FAMILIES:
                check_first_call(holder, block, self._always_called(block))
            for ancestor in block.ancestors:
                if isinstance(ancestor, nn.TransformerEncoder):  # its nested tensors reach no layer of ours
                    holder.override(ancestor, "use_nested_tensor", False)

    def _always_called(self, block: Block) -> list[str]:
        layers = {
            linear.path: block.module.get_submodule(linear.path)
            for linear in block.linears
            if not linear.roles[0].startswith("cross_")
        }
        return [path for path, layer in layers.items() if layer in self.bindings and layer not in self.readings]


def _by_role(blocks: Sequence[Block]) -> dict[tuple[str, int, str], Placement]:
    return {
        (placement.tower, placement.layer, placement.role): placement
        for block in blocks
        for linear in (*block.linears, *block.experts)
        for segments in ([linear.whole], linear.segments)
        for placement in fact_choice.placements_of(block, linear, segments)
    }


def _has_place(module: nn.Module, placement: Placement) -> bool:
    """A table's length is checked later, since the load may change it."""
    if placement.parameter is None:
        return is_linear(module) and shape_of(module) == placement.shape and placement.experts is None
    stored = parameter_table(module).get(placement.parameter)
    if stored is None or stored.dim() < 2:
        return False
    experts, shape, _ = fact_choice.matrices_of(module, placement.parameter)
    if isinstance(module, nn.Embedding | nn.Linear) and 0 < placement.shape[1] <= MOST_ROWS:
        shape = shape[0], placement.shape[1]
    return (experts, shape) == (placement.experts, placement.shape)


class FacT:
    config_class = FacTConfig
    why_not_foldable = None

    def choose(self, config: FacTConfig, blocks: Sequence[Block]) -> Choice:
        return fact_choice.choose(config, blocks)

    def locate(self, model: nn.Module, blocks: Sequence[Block], stored: Sequence[Placement]) -> list[Placement]:
        by_role = functools.cache(functools.partial(_by_role, blocks))

        def located(placement: Placement) -> Placement:
            layer = module_at(model, placement.path)
            if layer is not None and _has_place(layer, placement):
                return placement
            found = by_role().get((placement.tower, placement.layer, placement.role))
            if found is None:
                raise ValueError(f"it holds {placement.key}, for which this model has no place: no {placement.path}")
            wanted, offered = ([*filter(None, [own.experts]), own.height, own.shape[1]] for own in (placement, found))
            if wanted != offered:
                raise ValueError(f"the weight of {placement.key} has shape {wanted}, but this model has {offered}")
            return placement._replace(path=found.path, shape=found.shape, rows=found.rows, parameter=found.parameter)

        return [located(placement) for placement in stored]

    def bind(self, model: nn.Module, blocks: Sequence[Block], holder: Holder) -> Attachment:
        assert isinstance(holder.config, FacTConfig)
        return FacTAttachment(model, blocks, holder, holder.config)
