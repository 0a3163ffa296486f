"""What pyfact knows of torch beyond its documented interface."""

import torch
from torch import Tensor

HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")


def shares_storage(tensor: Tensor) -> bool:
    """Whether another tensor reads the same memory."""
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) > 2  # this tensor, and `storage`


def attention_settings() -> tuple[object, ...]:
    """All by which `scaled_dot_product_attention` chooses its kernel, beside its operands."""
    return (
        torch._C._get_flash_sdp_enabled(),
        torch._C._get_cudnn_sdp_enabled(),
        torch._C._get_mem_efficient_sdp_enabled(),
        torch._C._get_math_sdp_enabled(),
        torch._C._get_deterministic_algorithms(),
        *torch._C._get_sdp_priority_order(),
    )


def is_dispatch_watched() -> bool:
    """Whether a dispatch mode or a profiler would see an op."""
    return torch._C._len_torch_dispatch_stack() > 0 or torch._C._autograd._profiler_enabled()
