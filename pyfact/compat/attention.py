"""The kernels behind `scaled_dot_product_attention`, and its choice among them."""

from types import FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_aten = torch.ops.aten

cpu_flash = _aten._scaled_dot_product_flash_attention_for_cpu
cpu_flash_backward = _aten._scaled_dot_product_flash_attention_for_cpu_backward
cuda_flash = _aten._scaled_dot_product_flash_attention
cuda_flash_backward = _aten._scaled_dot_product_flash_attention_backward
cudnn = _aten._scaled_dot_product_cudnn_attention
cudnn_backward = _aten._scaled_dot_product_cudnn_attention_backward
kernel_choice = torch._fused_sdp_choice
is_flash_enabled = torch._C._get_flash_sdp_enabled


def attention_settings() -> tuple[object, ...]:
    """All that the choice depends on, beside the operands."""
    return (
        torch._C._get_flash_sdp_enabled(),
        torch._C._get_cudnn_sdp_enabled(),
        torch._C._get_mem_efficient_sdp_enabled(),
        torch._C._get_math_sdp_enabled(),
        torch._C._get_deterministic_algorithms(),
        *torch._C._get_sdp_priority_order(),
    )


# The same code, in which a projection gives back its input.
_SKIPPING = {"linear": lambda x, *_: x, "_in_projection": lambda q, k, v, *_: (q, k, v)}
_STOCK = F.multi_head_attention_forward
_without_projections = FunctionType(_STOCK.__code__, vars(F) | _SKIPPING, argdefs=_STOCK.__defaults__)


def multi_head_attention_of_identities(**arguments: Any) -> tuple[Tensor, Tensor | None]:
    """torch's function, for four separate projections that are the identity and have no bias."""
    return (_STOCK if torch.compiler.is_compiling() else _without_projections)(**arguments)
