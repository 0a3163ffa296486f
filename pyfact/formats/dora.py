"""DoRA: LoRA, after which each row of the weight is scaled to a trained length."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..numerics import without_autocast
from .base import Factor
from .lora import Lora

MAGNITUDE = "magnitude"


class Dora(Lora):
    def own(self, ranks: Sequence[int], block: int, out_features: int, in_features: int) -> dict[str, Factor]:
        """Only a weight tells where the magnitudes start."""
        return super().own(ranks, block, out_features, in_features) | {MAGNITUDE: Factor((out_features,), "ones")}


def row_norms(weight: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """Of weight + left right, which is never built. As in the paper, no gradient passes through them."""
    weight, left, right = weight.detach(), left.detach(), right.detach()
    with without_autocast(weight.device):
        # |w + l R|² = |w|² + l · (2 w Rᵀ + l R Rᵀ)
        own = torch.linalg.vector_norm(weight, dim=-1, dtype=torch.promote_types(weight.dtype, left.dtype))
        crossed = (weight @ right.mT.to(weight.dtype)).to(left.dtype)
        added = (left * (2 * crossed + left @ (right @ right.mT))).sum(-1)
        return (own.square() + added).clamp(min=0).sqrt()


def gains(magnitudes: Tensor, norms: Tensor) -> Tensor:
    """What multiplies each row. A row of zeros has no direction, and is left alone so that its pair can learn one."""
    has_length = norms > 0
    return (magnitudes / norms.where(has_length, 1)).where(has_length, 1)
