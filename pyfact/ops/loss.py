"""A frozen head's cross-entropy for each row."""

import torch
from torch import Tensor

from ..calls.loss import LossCall
from ..calls.slots import Value
from ..executor import run
from ..weights import dense


def why_not_frozen(weight: Tensor, bias: Tensor | None) -> str | None:
    """Why the op cannot take this head; None if it can."""
    tensors = [weight] if bias is None else [weight, bias]
    if any(tensor.requires_grad for tensor in tensors):
        return "the head trains"
    if not all(dense.holds(tensor) and tensor.is_floating_point() and not tensor.is_meta for tensor in tensors):
        return "the head's weight is no plain tensor"
    return None


def score_rows(call: LossCall[Value], backend: str) -> tuple[Tensor, Tensor, Tensor]:
    """The loss, and for metrics alone the entropy and whether the label is the likeliest."""
    loss, entropy, margin = run(call, backend, outputs=3)
    return loss, entropy.detach(), torch.gt(margin, 0)
