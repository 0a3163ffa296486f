"""What this CPU has, as torch reports it."""

import functools

import torch

from .compat.torch import cpu_has_bf16, cpu_has_fp16


@functools.cache
def is_native(dtype: torch.dtype) -> bool:
    """Whether torch multiplies this dtype in hardware. If not, it takes 3 to 100 times as long as for fp32."""
    if dtype == torch.bfloat16:
        return cpu_has_bf16()
    if dtype == torch.float16:
        return cpu_has_fp16()
    return True
