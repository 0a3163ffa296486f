"""Putting an adapter into a model, switching it off, and taking it out."""

import copy
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ..config import Config, FacTConfig, UniAdapterConfig
from ..kernels.calls import sum_dtype
from ..nn.factors import Binding, initialize
from . import heads as head_tools
from .adapter_placement import Site, plan_uniadapter
from .fact_placement import plan_fact
from .family import Block, find, find_blocks, weight_of
from .holder import ATTRIBUTE, Holder, find_holder, require_holder, unwrap

Model = TypeVar("Model", bound=nn.Module)

MERGE_LOSS_TO_WARN_AT = 0.01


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
        for block in self.blocks:
            path = block.family.embeddings if block.layer == 0 else None
            found = [module for a in block.ancestors if path and isinstance(module := find(a, path), nn.Module)]
            if found:
                holder.hooks.append(found[-1].register_forward_hook(_require_gradient))
        model.add_module(ATTRIBUTE, holder.train(model.training))


def _require_gradient(module: nn.Module, _: Any, output: Any) -> Any:
    """Reentrant checkpointing skips the backward pass of a block none of whose inputs requires a gradient."""
    if torch.compiler.is_compiling() or not torch.is_grad_enabled():
        return None
    # transformers may add a hook like this one, which makes a leaf that BLIP then changes in place. A copy is no leaf.
    if not module.training and len(module._forward_hooks) == 1:
        return None
    if isinstance(output, tuple):
        return output[0].requires_grad_().clone(), *output[1:]
    return output.requires_grad_().clone()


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
            isinstance(getattr(value, "__self__", value), Binding | Site) for value in stand_ins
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


def fact_layers(model: nn.Module, action: str) -> tuple[nn.Module, Holder, list[tuple[nn.Module, Binding]]]:
    """The adapted layers of a model whose adapter can be folded into its weights."""
    root, holder = require_holder(model)
    if not isinstance(holder.config, FacTConfig):
        raise ValueError(f"cannot {action} a UniAdapter: it is non-linear, so it cannot be folded into the weights")
    if is_sharded(root):
        raise ValueError(f"cannot {action} a sharded model: save the adapter, and load it into an unsharded one")
    bindings = [(layer, vars(layer)["binding"]) for layer, _ in holder.classes]
    return root, holder, [(layer, binding) for layer, binding in bindings if binding is not None]


def _rounding_loss(weight: Tensor, merged: Tensor, binding: Binding) -> Tensor:
    """The squared norms of what rounding loses, and of the update."""
    exact = binding.merged(weight.float())
    return torch.stack([(merged - exact).square().sum(), (exact - weight).square().sum()]).cpu()


@torch.no_grad()
def merge(model: Model) -> Model:
    """Folds FacT into the weights and restores the plain layers. The trained head stays."""
    root, holder, layers = fact_layers(model, "merge")
    if not all(parameter.isfinite().all() for parameter in holder.parameters()):
        raise ValueError("cannot merge: the factors hold NaN or infinity, which would destroy the weights")
    squares = torch.zeros(2)
    results = [(weight_of(layer), binding.merged(weight_of(layer)), binding) for layer, binding in layers]
    for weight, merged, binding in results:
        if weight.dtype != sum_dtype(weight.dtype):
            squares += _rounding_loss(weight, merged, binding)
    if squares[0] > MERGE_LOSS_TO_WARN_AT**2 * squares[1]:
        warnings.warn(
            f"merging into {results[0][0].dtype} weights loses {(squares[0] / squares[1]).sqrt():.0%} of the update "
            "to rounding; merge a float32 model, or keep the adapter",
            stacklevel=3,
        )
    for weight, merged, _ in results:
        weight.copy_(merged)
    detach(root, holder, keep_head=True)
    return model
