"""`F.cross_entropy` of logits that nobody has read, as the fused op."""

from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from ... import checks, routes
from ...calls.loss import LossCall
from ...compat.modules import backward_hooks
from .pending import SUBJECT, Geometry
from .trained_rows import score_with

if TYPE_CHECKING:
    from .logits import Logits


def _lineage(logits: "Logits") -> list["Logits"]:
    """From the head's output to these logits."""
    return [logits] if logits.parent is None else [*_lineage(logits.parent), logits]


def _is_watched(logits: "Logits") -> bool:
    """Whether anyone would see the gradient of these logits, or of those that they were made of."""
    is_kept = any(each.retains_grad or backward_hooks(each) for each in _lineage(logits))
    return is_kept or logits.pending.head.is_differentiated


def _has_own_gradient(logits: "Logits") -> bool:
    """Whether the model detaches them on their way, or passes them through a Function."""
    first, *later = _lineage(logits)
    is_cut = any(each.requires_grad != first.requires_grad for each in later)
    return is_cut or any(isinstance(each.grad_fn, BackwardCFunction) for each in later)


class _EitherWay(torch.autograd.Function):
    """The rows' losses. Their gradient goes to the fused op, or through the logits if it would be missed there."""

    @staticmethod
    def forward(ctx: Any, losses: Tensor, logits: "Logits", labels: Tensor, ignore_index: int) -> Tensor:
        ctx.logits = logits  # not saved, since a hook that stores tensors would compute them
        ctx.ignore_index = ignore_index
        ctx.save_for_backward(labels)
        return losses.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None, None]:
        if not _is_watched(ctx.logits):
            return grad, None, None, None
        (labels,) = ctx.saved_tensors
        create_graph = torch.is_grad_enabled()
        with torch.enable_grad():
            logits = ctx.logits.to(grad.dtype, copy=True)
            losses = F.cross_entropy(logits, labels, ignore_index=ctx.ignore_index, reduction="none")
        return None, torch.autograd.grad(losses, logits, grad, create_graph=create_graph)[0], None, None


def _why_not(logits: "Logits", target: Tensor, reduction: str, options: dict[str, object]) -> str | None:
    if given := [name for name, value in options.items() if isinstance(value, Tensor | bool) or value]:
        return f"the loss has {given[0]}"
    if _has_own_gradient(logits):
        return "the model changes the gradient of its logits"
    if logits.dim() != 2 or not Geometry.of(logits).has_whole_rows(len(logits.pending.head.weight)):
        return "the loss does not take the logits row by row"
    fits = type(target) is Tensor and target.shape == logits.shape[:1] and target.device == logits.device
    if not (fits and target.dtype == torch.int64 and reduction in ("none", "mean", "sum")):
        return "the loss does not have one label in int64 for each row"
    return None


def fused_cross_entropy(
    logits: "Logits", target: Tensor, *, ignore_index: int, reduction: str, **options: object
) -> Tensor | None:
    """None if torch's is to run. It takes the arguments as `F.cross_entropy` hands them to a subclass."""
    pending = getattr(logits, "pending", None)  # only the target may be such logits
    if pending is None or not pending.head.awaits_loss:
        return None
    head = pending.head
    if reason := _why_not(logits, target, reduction, options):
        head.step_aside(reason)
        return None
    head.awaits_loss = False
    routes.on_backend(SUBJECT, head.backend, "loss")
    call = LossCall(
        x=pending.inputs_of(Geometry.of(logits)),
        weight=head.weight,
        bias=head.bias,
        labels=target,
        ignore_index=ignore_index,
        scale=pending.formula.scale,
        cap=pending.formula.cap,
        dtype=head.dtype,
    )
    losses = _EitherWay.apply(score_with(head.table, call, head.backend)[0], logits, target, ignore_index)
    if reduction == "mean":  # of no label it is NaN, whose gradient is zero
        is_kept = target != ignore_index
        losses = losses.where(is_kept, 0).sum() / is_kept.sum()
    elif reduction == "sum":
        losses = losses.sum()
    return losses if checks.autocast_dtype(logits) else losses.to(logits.dtype)
