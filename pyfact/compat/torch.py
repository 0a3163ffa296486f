"""What pyfact knows of torch beyond its documented interface."""

import torch
from torch import Tensor


def shares_storage(tensor: Tensor) -> bool:
    """Whether another tensor reads the same memory."""
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) > 2  # this tensor, and `storage`
