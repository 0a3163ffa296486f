"""Shared factors are one tensor on one device, and `device_map` may spread the layers that use them over several."""

import torch
from torch import Tensor


def brought_to(device: torch.device, tensor: Tensor) -> Tensor:
    """Only from one GPU to another. Factors left on the CPU are a mistake, which a copy on each step would hide."""
    return tensor.to(device) if tensor.device.type == device.type else tensor
