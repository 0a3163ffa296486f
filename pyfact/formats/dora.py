"""DoRA: LoRA, after which each row of the weight is scaled to a trained length."""

from collections.abc import Sequence

from torch import Tensor

from .base import Factor
from .lora import Lora

MAGNITUDE = "magnitude"


class Dora(Lora):
    def own(self, ranks: Sequence[int], block: int, out_features: int, in_features: int) -> dict[str, Factor]:
        """Only a weight tells where the magnitudes start."""
        return super().own(ranks, block, out_features, in_features) | {MAGNITUDE: Factor((out_features,), "ones")}


def row_norms(own: Tensor, crossed: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """Of W + left right, which is never built, from W's `own` norms and its product with the transpose of right."""
    # |w + l R|² = |w|² + l · (2 w Rᵀ + l R Rᵀ)
    added = (left * (2 * crossed.to(left.dtype) + left @ (right @ right.mT))).sum(-1)
    return (own.square() + added).clamp(min=0).sqrt()


def gains(magnitudes: Tensor, norms: Tensor) -> Tensor:
    """What multiplies each row. A row of zeros has no direction, and is left alone so that its pair can learn one."""
    has_length = norms > 0
    return (magnitudes / norms.where(has_length, 1)).where(has_length, 1)
