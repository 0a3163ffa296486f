"""Has a frozen head put off its product, in a call of the model that is given labels."""

import functools
import inspect
import threading
from dataclasses import dataclass
from typing import TypeGuard

import torch
from torch import Tensor, nn

from ... import backends, checks, routes
from ...compat.forwards import has_foreign_forward, is_offloaded
from ...compat.modules import has_global_hooks, is_managed_by_fsdp
from ...compat.transformers import LOSS_FUNCTION, is_transformers_model
from ...executor import needs_plain_ops
from ...nn.factors import tensor_of
from ...nn.overlaid import WithRows
from ...nn.overlays import Overlay, RowOverlay, forward_with
from ...ops.loss import why_not_frozen
from ..blocks.watch import is_as_written, is_hooked
from ..state.holder import Holder
from .logits import unread_logits
from .pending import SUBJECT, HeadCall


class _Awaited(threading.local):
    head: int | None = None  # the id of the one whose next output goes to a loss
    model: int | None = None  # the id of the one that was given the labels


_awaited = _Awaited()


def why_stock(holder: Holder, head: nn.Module | None) -> str | None:
    """Why this head is to multiply for itself; None if the op may stand for it."""
    if not getattr(holder.config, "fuse_blocks", True):
        return "fuse_blocks is off"
    if not holder.switch.on:
        return "the adapter is disabled"
    if needs_plain_ops():
        return "the model is being exported or transformed"
    if head is None or not _is_plain_linear(head):
        return "the head is no plain nn.Linear"
    if is_hooked(head) or has_global_hooks():
        return "the head has a hook"
    if is_offloaded(head) or is_managed_by_fsdp(head):
        return "the head is offloaded or sharded"
    if (overlay := _overlay_of(holder, head)) is not None:
        if not isinstance(overlay, RowOverlay):
            return "the head has a pair"
        if 2 * len(overlay.tokens.ids) >= head.out_features:
            return "half or more of the head's rows train"
    return why_not_frozen(tensor_of(head, "weight"), head.bias)


def _overlay_of(holder: Holder, head: nn.Module) -> Overlay | None:
    own = [overlay for overlay in holder.overlays if overlay.module is head]
    return own[0] if own else None


def trained_rows_of(holder: Holder, head: nn.Module) -> WithRows | None:
    overlay = _overlay_of(holder, head)
    return overlay.on(overlay.stored) if isinstance(overlay, RowOverlay) else None


def _is_plain_linear(head: nn.Module) -> TypeGuard[nn.Linear]:
    return type(head).forward is nn.Linear.forward and is_as_written(nn.Linear) and not has_foreign_forward(head)


@dataclass(eq=False)
class _Announcer:
    holder: Holder
    head: nn.Module
    position: int  # of `labels` among the model's arguments

    def announce(self, model: nn.Module, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
        """A pre-hook of the model."""
        if torch.compiler.is_compiling():
            return
        if _awaited.model == id(model):  # another may be calling this one, and keep the labels to itself
            _awaited.head = None
        if (args[self.position] if len(args) > self.position else kwargs.get("labels")) is None:
            return
        _awaited.head = None
        _awaited.model = id(model)
        if LOSS_FUNCTION in vars(model):
            routes.on_torch(SUBJECT, "the model has been given a loss_function")
        elif head_of(model) is not self.head:
            routes.on_torch(SUBJECT, "the head has been replaced since the adapter went in")
        elif reason := why_stock(self.holder, self.head):
            routes.on_torch(SUBJECT, reason)
        else:
            routes.on_torch(SUBJECT, "the model takes no cross-entropy of its head's output")  # until it does
            _awaited.head = id(self.head)


def _stock_forward(holder: Holder, head: nn.Linear, input: Tensor) -> Tensor:
    overlay = _overlay_of(holder, head)
    return type(head).forward(head, input) if overlay is None else forward_with([overlay], input)


def _forward(holder: Holder, head: nn.Linear, input: Tensor) -> Tensor:
    if torch.compiler.is_compiling() or _awaited.head != id(head):
        return _stock_forward(holder, head, input)
    _awaited.head = None
    weight = tensor_of(head, "weight")
    dtype = checks.autocast_dtype(input) or input.dtype
    fits = input.shape[-1:] == weight.shape[1:] and input.device == weight.device and input.numel() > 0
    if type(input) is not Tensor or not fits or (checks.autocast_dtype(weight) or weight.dtype) != dtype:
        routes.on_torch(SUBJECT, "the head's input is no plain tensor that fits it")
        return _stock_forward(holder, head, input)
    backend = backends.choose("loss", None, input.device, dtype)
    return unread_logits(HeadCall(input, weight, head.bias, trained_rows_of(holder, head), dtype, backend))


def head_of(model: nn.Module) -> nn.Module | None:
    try:
        head = model.get_output_embeddings()  # type: ignore[operator]
    except (AttributeError, NotImplementedError):  # some composite models ask a part that has none
        return None
    return head if isinstance(head, nn.Module) else None


def fuse_losses(root: nn.Module, holder: Holder) -> None:
    """For each of transformers' models in the root that has a head over a vocabulary, and takes labels."""
    for model in filter(is_transformers_model, root.modules()):
        head = head_of(model)
        names = list(inspect.signature(type(model).forward).parameters)[1:]
        if head is None or "labels" not in names:
            continue
        announcer = _Announcer(holder, head, names.index("labels"))
        holder.hooks.append(model.register_forward_pre_hook(announcer.announce, with_kwargs=True))
        if _is_plain_linear(head):
            holder.override(head, "forward", functools.partial(_forward, holder, head))
