"""What this CPU has, as torch reports it."""

import functools

import torch


@functools.cache
def is_native(dtype: torch.dtype) -> bool:
    """Whether torch multiplies this dtype in hardware. If not, it takes 3 to 100 times as long as for fp32."""
    if dtype == torch.bfloat16:
        return torch.cpu._is_avx512_bf16_supported()
    if dtype == torch.float16:
        return torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_fp16_supported()
    return True
