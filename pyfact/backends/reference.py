"""The reference back end: every call's twin in plain PyTorch, for any device and float dtype.

Its forward methods are differentiable, and serve for second derivatives. On fake tensors it gives the compiler shapes.
"""

import torch

from ..calls import Backend


class Reference(Backend):
    """It has no kernel."""


def why_not(variant: str, device: torch.device, dtype: torch.dtype) -> str | None:
    return None


def create(variant: str) -> Reference:
    return Reference()
