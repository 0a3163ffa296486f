"""torch's flash attention without autograd, so that a block on a GPU stays one node.

Under Triton's interpreter its twin for the CPU runs, so tests there take the path that a GPU takes.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .calls import FlashCall, split_sources

aten = torch.ops.aten


class FlashState(NamedTuple):
    log_sums: Tensor
    seed: Tensor  # CUDA's backward pass asks for these two, even without dropout
    offset: Tensor


@torch.compiler.assume_constant_result
def serves(device: torch.device, dtype: torch.dtype, head_width: int) -> bool:
    if device.type != "cuda":
        return device.type == "cpu" and torch.backends.cuda.flash_sdp_enabled()
    fits = dtype in (torch.float16, torch.bfloat16) and head_width % 8 == 0 and head_width <= 128
    built = torch.backends.cuda.is_flash_attention_available() and not torch.version.hip
    return (
        fits
        and built
        and torch.backends.cuda.flash_sdp_enabled()
        and torch.cuda.get_device_capability(device) >= (8, 0)
    )


def _by_head(x: Tensor, heads: int) -> Tensor:
    return x.unflatten(-1, (heads, -1)).transpose(1, 2)


def _by_token(x: Tensor) -> Tensor:
    return x.transpose(1, 2).flatten(2)


def _operands(call: FlashCall[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
    q, k, v = (_by_head(source, call.heads) for source in split_sources(call.sources))
    return q[:, :, : call.queries], k, v


def forward(call: FlashCall[Tensor]) -> tuple[Tensor, FlashState]:
    q, k, v = _operands(call)
    if q.is_cpu:
        out, log_sums = aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, 0.0, call.causal, scale=call.scale)
        return _by_token(out), FlashState(log_sums.mT, q.new_empty(0), q.new_empty(0))
    out, log_sums, *_, seed, offset, _ = aten._scaled_dot_product_flash_attention(
        q, k, v, 0.0, call.causal, scale=call.scale
    )
    return _by_token(out), FlashState(log_sums, seed, offset)


def backward(call: FlashCall[Tensor], out: Tensor, state: FlashState, dout: Tensor) -> Sequence[Tensor]:
    """The gradients of q, k and v."""
    (q, k, v), (log_sums, seed, offset) = _operands(call), state
    operands = _by_head(dout.to(out.dtype), call.heads), q, k, v, _by_head(out, call.heads)
    if q.is_cpu:
        grads = aten._scaled_dot_product_flash_attention_for_cpu_backward(
            *operands, log_sums.mT, 0.0, call.causal, scale=call.scale
        )
    else:
        grads = aten._scaled_dot_product_flash_attention_backward(
            *operands, log_sums, None, None, q.shape[2], k.shape[2], 0.0, call.causal, seed, offset, scale=call.scale
        )
    dq, dk, dv = map(_by_token, grads)
    if call.queries is not None:
        dq = F.pad(dq, (0, 0, 0, call.sources[0].shape[1] - call.queries))
    return dq.contiguous(), dk.contiguous(), dv.contiguous()
