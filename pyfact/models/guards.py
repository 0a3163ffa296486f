"""Hooks and settings on an adapted model, for what would otherwise go wrong in silence or trip DDP."""

import functools
import warnings
from collections.abc import Iterable, Sequence
from typing import Protocol

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from ..nn import quantised
from .family import Block
from .holder import Holder


def _refuse_adapter_names(model: nn.Module, args: object, kwargs: dict[str, object]) -> None:
    if kwargs.get("adapter_names") is not None:
        raise ValueError("adapter_names is for a pyfact.AdapterPool; this model has one adapter, which serves all rows")


def _save_pretrained(model: nn.Module, *args: object, **kwargs: object) -> object:
    warnings.warn(
        "from_pretrained will drop the adapter from what save_pretrained writes: use pyfact.save_adapter or "
        "pyfact.AdapterTrainer, or call pyfact.merge first",
        stacklevel=2,
    )
    return type(model).save_pretrained(model, *args, **kwargs)  # type: ignore[attr-defined]


class _Context(Protocol):
    count: int

    def set_materialize_grads(self, value: bool) -> None: ...


class _AlsoReaching(torch.autograd.Function):
    """The same tensor, whose backward pass visits these parameters and gives them nothing."""

    @staticmethod
    def forward(ctx: _Context, output: Tensor, *parameters: Tensor) -> Tensor:
        ctx.count = len(parameters)
        return output.detach()  # no view, so it may still be changed in place

    @staticmethod
    def backward(ctx: _Context, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        return grad, *[None] * ctx.count


def _has_reentrant_checkpoint(outputs: Iterable[Tensor]) -> bool:
    nodes = [output.grad_fn for output in outputs if output.grad_fn is not None]
    seen = set(nodes)
    for node in nodes:
        if "CheckpointFunction" in type(node).__name__:
            return True
        for following, _ in node.next_functions:
            if following is not None and following not in seen:
                seen.add(following)
                nodes.append(following)
    return False


def _reach_unread_blocks(model: nn.Module, args: object, output: object) -> object:
    """DDP waits for every parameter, also for those of a block whose output nobody reads."""
    if torch.compiler.is_compiling() or not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return None
    graded = [leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor) and leaf.requires_grad]
    # FSDP waits for none. A reentrant checkpoint reports its parameters itself, and DDP must not hear of them twice.
    if not graded or hasattr(model, "unshard") or _has_reentrant_checkpoint(graded):
        return None
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return tree_map_only(
        Tensor, lambda leaf: _AlsoReaching.apply(leaf, *trained) if leaf.requires_grad else leaf, output
    )


def add_guards(model: nn.Module, holder: Holder, blocks: Sequence[Block]) -> None:
    holder.hooks.append(model.register_forward_pre_hook(_refuse_adapter_names, with_kwargs=True))
    holder.hooks.append(model.register_forward_hook(_reach_unread_blocks))
    for layer in quantised.repacking_layers(model):
        holder.override(layer, quantised.REPACKS, False)
    for module in dict.fromkeys(ancestor for block in blocks for ancestor in block.ancestors):
        if hasattr(type(module), "save_pretrained"):
            holder.override(module, "save_pretrained", functools.partial(_save_pretrained, module))
