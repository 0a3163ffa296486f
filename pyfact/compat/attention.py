"""The kernels behind `scaled_dot_product_attention`, and its choice among them."""

import torch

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
