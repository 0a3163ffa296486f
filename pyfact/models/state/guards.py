"""Hooks and settings on an adapted model, for what would otherwise go wrong in silence or trip DDP."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from ...compat.bitsandbytes import REPACKS
from ...compat.trees import tree_leaves, tree_map_only
from ...weights import bitsandbytes
from ..discovery.family import find_blocks
from .fingerprint import fingerprint_of
from .holder import Holder
from .tensors import HOLDER, is_sharded, parameters_by_path


def notice_training(model: nn.Module, holder: Holder) -> None:
    """Keeps the original of whatever has been unfrozen, and makes it fp32, before an optimiser can change it."""
    if not holder.switch.latest:
        return
    holder.masters.survey(model)
    if (parameters := holder.masters.unheld(model)) and not is_sharded(model):
        new = {parameter for parameter in parameters if parameter.requires_grad} - holder.originals.covered(model)
        with torch.inference_mode(False):  # or the new storage could never train
            holder.originals.keep(model, [path for path, p in parameters_by_path(model).items() if p in new])
            holder.masters.hold(model, parameters)


@dataclass(eq=False)
class _Guard:
    model: nn.Module
    holder: Holder
    loads_own_state: bool = False  # the `state_dict` being loaded is of an adapted model

    def before_forward(self, model: nn.Module, args: object, kwargs: dict[str, object]) -> None:
        if kwargs.get("adapter_names") is not None:
            raise ValueError(
                "adapter_names is for a pyfact.AdapterPool; this model has one adapter, which serves all rows"
            )
        if not torch.compiler.is_compiling() and self.holder.masters.unheld(model):
            notice_training(model, self.holder)

    def named_parameters(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Parameter]]:
        """Optimisers and DDP take their parameters from here, and rely on the dtypes that they find."""
        listed = type(self.model).named_parameters(self.model, *args, **kwargs)
        return listed if torch.compiler.is_compiling() else self._noticing(listed)

    def _noticing(self, listed: Iterator[tuple[str, nn.Parameter]]) -> Iterator[tuple[str, nn.Parameter]]:
        """transformers asks for the first parameter at every token, for its device, and a frozen one needs no look."""
        has_looked = False
        for name, parameter in listed:
            if parameter.requires_grad and not has_looked:
                notice_training(self.model, self.holder)
                has_looked = True
            yield name, parameter

    def before_loading(self, model: nn.Module, state: dict[str, Tensor], prefix: str, *_: object) -> None:
        notice_training(model, self.holder)
        self.loads_own_state = any(HOLDER in key.removeprefix(prefix).split(".") for key in state)

    def after_loading(self, model: nn.Module, _: object) -> None:
        """A `state_dict` is the backbone's checkpoint, unless it is an adapted model's and the backbone has another."""
        originals = self.holder.originals
        is_progress = self.loads_own_state and bool(originals.provenance.checkpoints)
        if not (is_progress or is_sharded(model)):
            with originals.in_place(model, self.holder.masters):
                originals.fingerprint = fingerprint_of(model, find_blocks(model))


class _Context(Protocol):
    count: int

    def set_materialize_grads(self, value: bool) -> None: ...


class _AlsoReaching(torch.autograd.Function):
    """The same tensor, whose backward pass visits these parameters and gives them nothing."""

    @staticmethod
    def forward(ctx: _Context, output: Tensor, *parameters: Tensor) -> Tensor:
        ctx.count = len(parameters)
        ctx.set_materialize_grads(False)  # zeros for unread logits would have them computed
        return output.detach()  # no view, so it may still be changed in place

    @staticmethod
    def backward(ctx: _Context, grad: Tensor | None) -> tuple[Tensor | None, ...]:  # type: ignore[override]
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


def add_guards(model: nn.Module, holder: Holder) -> None:
    guard = _Guard(model, holder)
    holder.override(model, "named_parameters", guard.named_parameters)
    holder.hooks.append(model.register_forward_pre_hook(guard.before_forward, with_kwargs=True))
    holder.hooks.append(model.register_load_state_dict_pre_hook(guard.before_loading))
    holder.hooks.append(model.register_load_state_dict_post_hook(guard.after_loading))
    holder.hooks.append(model.register_forward_hook(_reach_unread_blocks))
    for layer in bitsandbytes.repacking_layers(model):
        holder.override(layer, REPACKS, False)
