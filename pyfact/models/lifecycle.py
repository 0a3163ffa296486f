"""Putting an adapter into a model, switching it off, and taking it out."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

from torch import nn

from ..config import Config, FacTConfig, UniAdapterConfig
from ..nn.factors import Binding, initialize
from . import heads as head_tools
from .adapter_placement import Site, plan_uniadapter
from .blocks.fused import FusedBlock
from .fact_placement import plan_fact
from .family import Block, find_blocks
from .fusion import anchor_gradients
from .holder import ATTRIBUTE, Holder, find_holder, require_holder, unwrap

Model = TypeVar("Model", bound=nn.Module)


@dataclass
class Plan:
    """An adapter made to fit a model. Making one may raise; attaching it cannot, so no model is left half changed."""

    model: nn.Module
    holder: Holder
    blocks: list[Block]
    place: Callable[[], None]

    def attach(self) -> None:
        model, holder = self.model, self.holder
        heads = current_heads(model, holder)
        holder.original_heads = {name: copy.deepcopy(head).requires_grad_(False) for name, head in heads.items()}
        holder.original_labels = head_tools.read_labels(model, holder.head_paths)
        holder.was_trainable = [name for name, parameter in model.named_parameters() if parameter.requires_grad]
        for parameter in model.parameters():
            parameter.requires_grad_(False).grad = None
        for head in heads.values():
            head.requires_grad_(True)
        self.place()
        anchor_gradients(holder, self.blocks)
        model.add_module(ATTRIBUTE, holder.train(model.training))


def current_heads(model: nn.Module, holder: Holder) -> dict[str, nn.Module]:
    return {name: model.get_submodule(path) for name, path in holder.head_paths.items()}


def is_sharded(model: nn.Module) -> bool:
    return any(hasattr(module, "unshard") for module in model.modules())


def blocks_to_adapt(model: nn.Module) -> list[Block]:
    if is_sharded(model):
        raise ValueError("this model is sharded: apply or load the adapter first, then call fully_shard")
    return find_blocks(model)


def make_plan(model: nn.Module, blocks: list[Block], config: Config, replacing: Holder | None = None) -> Plan:
    if replacing is None:
        stand_ins = [value for block in blocks for module in block.module.modules() for value in vars(module).values()]
        if find_holder(model) or any(
            isinstance(getattr(value, "__self__", value), Binding | Site | FusedBlock) for value in stand_ins
        ):
            raise ValueError("this model already has an adapter; load_adapter swaps it, and merge folds it in")
    holder = Holder(config, sorted({block.family.name for block in blocks}))
    holder.head_paths = head_tools.find_heads(model, blocks, config.head)
    if isinstance(config, FacTConfig):
        return Plan(model, holder, blocks, plan_fact(holder, config, blocks))
    return Plan(model, holder, blocks, plan_uniadapter(holder, config, blocks, replacing))


def apply(model: Model, config: Config) -> Model:
    """Adapts the model in place: freezes the backbone, and leaves the adapter and the task head trainable."""
    if not isinstance(config, FacTConfig | UniAdapterConfig):
        raise TypeError(f"config must be a FacTConfig or a UniAdapterConfig, not {type(config).__name__}")
    root = unwrap(model)
    plan = make_plan(root, blocks_to_adapt(root), config)
    initialize(plan.holder)
    plan.attach()
    return model


def _restore_heads(model: nn.Module, holder: Holder) -> None:
    for name, head in current_heads(model, holder).items():
        like = next(head.parameters(), None)
        if like is not None:
            holder.original_heads[name].to(like.device, like.dtype)
    head_tools.install_heads(model, holder.head_paths, holder.original_heads, holder.original_labels)


def detach(model: nn.Module, holder: Holder, *, keep_head: bool) -> None:
    holder.undo()
    delattr(model, ATTRIBUTE)
    if not keep_head:
        _restore_heads(model, holder)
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
    heads, labels = current_heads(root, holder), head_tools.read_labels(root, holder.head_paths)
    was_on, holder.switch.on = holder.switch.on, False
    try:
        _restore_heads(root, holder)
        yield model
    finally:
        holder.switch.on = was_on
        head_tools.install_heads(root, holder.head_paths, heads, labels)
