"""Putting an adapter into a model, switching it off, and taking it out."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

from torch import nn

from ..config import Config, FacTConfig, UniAdapterConfig
from ..nn.binding import Binding
from ..nn.factors import initialize
from . import heads as head_tools
from .adapter_placement import Site, UniAdapterPlacement
from .blocks.fused import FusedBlock
from .fact_placement import FacTPlacement
from .family import RULES, Block, find_blocks
from .fingerprint import Fingerprint, fingerprint_of
from .fusion import anchor_gradients
from .guards import add_guards
from .head_search import find_heads
from .heads import Head
from .holder import ATTRIBUTE, Coverage, Holder, find_holder, require_holder, unwrap

Model = TypeVar("Model", bound=nn.Module)


@dataclass
class Plan:
    """An adapter made to fit a model. Making one may raise; attaching it cannot, so no model is left half changed."""

    model: nn.Module
    holder: Holder
    blocks: list[Block]
    placement: FacTPlacement | UniAdapterPlacement

    def attach(self, fingerprint: Fingerprint) -> None:
        model, holder = self.model, self.holder
        holder.original_labels = head_tools.read_labels(model, holder.head_paths)
        holder.was_trainable = [name for name, parameter in model.named_parameters() if parameter.requires_grad]
        holder.backbone.note(model, fingerprint)
        for parameter in model.parameters():
            parameter.requires_grad_(False).grad = None
        heads = current_heads(model, holder)
        copied = {name for name, head in heads.items() if holder.coverage.unties or head_tools.quantised_layers(head)}
        holder.original_heads = {name: head if name in copied else copy.deepcopy(head) for name, head in heads.items()}
        live = {name: head_tools.trainable_copy(head) if name in copied else head for name, head in heads.items()}
        head_tools.put_heads(model, holder.head_paths, live, with_ties=not holder.coverage.unties)
        for head in live.values():
            head_tools.set_trainable(head, True)
        anchor_gradients(holder, self.blocks)
        add_guards(model, holder, self.blocks)
        model.add_module(ATTRIBUTE, holder.train(model.training))
        self.placement.attach()


def current_heads(model: nn.Module, holder: Holder) -> dict[str, Head]:
    return head_tools.heads_at(model, holder.head_paths)


def is_sharded(model: nn.Module) -> bool:
    return any(hasattr(module, "unshard") for module in model.modules())


def blocks_to_adapt(model: nn.Module, rules: int = RULES) -> list[Block]:
    if is_sharded(model):
        raise ValueError("this model is sharded: apply or load the adapter first, then call fully_shard")
    return find_blocks(model, rules)


def check_unadapted(model: nn.Module, blocks: Sequence[Block]) -> None:
    stand_ins = [value for block in blocks for module in block.module.modules() for value in vars(module).values()]
    if find_holder(model) or any(
        isinstance(getattr(value, "__self__", value), Binding | Site | FusedBlock) for value in stand_ins
    ):
        raise ValueError("this model already has an adapter; load_adapter swaps it, and merge folds it in")


def _is_within(path: str, outer: str) -> bool:
    return f"{path}.".startswith(f"{outer}.")


def _check_heads_hold_no_update(model: nn.Module, holder: Holder, adapted: Sequence[nn.Module]) -> None:
    for name, head in current_heads(model, holder).items():
        if isinstance(head, nn.Module) and not set(head.modules()).isdisjoint(adapted):
            raise ValueError(f"head names {holder.head_paths[name]!r}, which overlaps the adapted layers")


def make_plan(model: nn.Module, blocks: list[Block], config: Config, coverage: Coverage) -> Plan:
    # Blocks that only the search found give way to a head that is named.
    named = config.head or ()
    kept = [block for block in blocks if not (block.is_discovered and any(_is_within(block.path, p) for p in named))]
    blocks = kept or blocks
    holder = Holder(config, sorted({block.family.name for block in blocks}), coverage)
    holder.head_paths = find_heads(model, blocks, config.head, coverage.rules) | {
        path: path for path in coverage.extras
    }
    if isinstance(config, FacTConfig):
        placed = FacTPlacement(model, holder, config, blocks)
        _check_heads_hold_no_update(model, holder, list(placed.bindings))
        return Plan(model, holder, blocks, placed)
    beside = UniAdapterPlacement(holder, config, blocks)
    _check_heads_hold_no_update(model, holder, list(beside.sites))
    return Plan(model, holder, blocks, beside)


def apply(model: Model, config: Config) -> Model:
    """Adapts the model in place: freezes the backbone, and leaves the adapter and the task head trainable."""
    if not isinstance(config, FacTConfig | UniAdapterConfig):
        raise TypeError(f"config must be a FacTConfig or a UniAdapterConfig, not {type(config).__name__}")
    root = unwrap(model)
    blocks = blocks_to_adapt(root)
    check_unadapted(root, blocks)
    plan, fingerprint = make_plan(root, blocks, config, Coverage()), fingerprint_of(root, blocks)
    initialize(plan.holder)
    plan.attach(fingerprint)
    return model


def _restore_heads(model: nn.Module, holder: Holder) -> None:
    for name, head in current_heads(model, holder).items():
        original, like = holder.original_heads[name], next(iter(head_tools.tensors_of(head).values()), None)
        if like is None or like.is_meta:
            continue
        if not isinstance(original, nn.Module):
            original.data = original.data.to(like.device, like.dtype)
        elif like.is_floating_point():
            original.to(like.device, None if head_tools.quantised_layers(original) else like.dtype)
    head_tools.put_heads(model, holder.head_paths, holder.original_heads, with_ties=not holder.coverage.unties)
    head_tools.write_labels(model, holder.head_paths, holder.original_labels)


def detach(model: nn.Module, holder: Holder, *, keep_head: bool) -> None:
    holder.undo()
    delattr(model, ATTRIBUTE)
    if not keep_head:
        _restore_heads(model, holder)
        holder.backbone.restore_buffers(model)
    was_trainable = set(holder.was_trainable)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(name in was_trainable)


def remove_adapter(model: Model) -> Model:
    """Discards the adapter and its head, and leaves the model as it was before `apply`."""
    detach(*require_holder(model), keep_head=False)
    return model


@contextmanager
def disable_adapter(model: Model) -> Iterator[Model]:
    """Runs the model as it was before `apply`: without the adapter, and with its original head and labels."""
    root, holder = require_holder(model)
    if not holder.switch.on:
        yield model
        return
    heads, labels = current_heads(root, holder), head_tools.read_labels(root, holder.head_paths)
    holder.switch.on, holder.resting_heads = False, heads
    try:
        _restore_heads(root, holder)
        yield model
    finally:
        holder.switch.on, holder.resting_heads = True, {}
        head_tools.put_heads(root, holder.head_paths, heads, with_ties=not holder.coverage.unties)
        head_tools.write_labels(root, holder.head_paths, labels)
