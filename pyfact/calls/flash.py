"""torch's flash attention, FlashAttention-2's or cuDNN's, without autograd, so that a block on a GPU stays one node.

Under Triton's interpreter its twin for the CPU runs, so tests there take the path that a GPU takes.
"""

from collections.abc import Collection, Sequence
from typing import Generic, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend

from ..compat.attention import (
    cpu_flash,
    cpu_flash_backward,
    cuda_flash,
    cuda_flash_backward,
    cudnn,
    cudnn_backward,
    is_flash_enabled,
    kernel_choice,
)
from .attention import split_sources
from .gradients import Gradients
from .operands import T
from .slots import Slot
from .step import Step

_KERNELS = {SDPBackend.FLASH_ATTENTION.value: "flash", SDPBackend.CUDNN_ATTENTION.value: "cudnn"}


class FlashCall(NamedTuple, Generic[T]):
    """Attention by one of torch's flash kernels, whatever the back end. It takes no mask and no dropout."""

    sources: tuple[T, ...]
    heads: int
    scale: float
    causal: bool = False
    queries: int | None = None
    kernel: str = "flash"  # FlashAttention-2, or "cudnn"
    key_heads: int | None = None  # as in AttentionCall


class FlashState(NamedTuple):
    log_sums: Tensor
    seed: Tensor  # CUDA's backward pass asks for these two, even without dropout
    offset: Tensor


def kernel_for(
    query_shape: tuple[int, int, int, int],
    keys: int,
    causal: bool,
    dtype: torch.dtype,
    device: torch.device,
    key_heads: int | None = None,
) -> str | None:
    """The kernel that `scaled_dot_product_attention` would take for [batch, heads, tokens, width] queries.

    None if it is not one of the two here. The compiler is left to ask torch itself, as its sizes may be symbolic.
    """
    if device.type != "cuda":
        return "flash" if device.type == "cpu" and _flash_is_enabled() else None
    batch, heads, _, width = query_shape
    if width % 8 or torch.compiler.is_compiling():  # torch would pad such heads
        return None
    row = torch.empty(width, dtype=dtype, device=device, requires_grad=torch.is_grad_enabled())
    k = row.expand(batch, key_heads or heads, keys, width)
    return _KERNELS.get(kernel_choice(row.expand(query_shape), k, k, is_causal=causal, enable_gqa=k.shape[1] != heads))


@torch.compiler.assume_constant_result
def _flash_is_enabled() -> bool:
    return is_flash_enabled()


def _by_head(x: Tensor, heads: int) -> Tensor:
    return x.unflatten(-1, (heads, -1)).transpose(1, 2)


def _by_token(x: Tensor) -> Tensor:
    return x.transpose(1, 2).flatten(2)


def _operands(call: FlashCall[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
    key_heads = call.key_heads or call.heads
    q, k, v = split_sources(call.sources, call.heads, key_heads)
    return _by_head(q, call.heads)[:, :, : call.queries], _by_head(k, key_heads), _by_head(v, key_heads)


def forward(call: FlashCall[Tensor]) -> tuple[Tensor, FlashState]:
    q, k, v = _operands(call)
    if q.is_cpu:
        out, log_sums = cpu_flash(q, k, v, 0.0, call.causal, scale=call.scale)
        return _by_token(out), FlashState(log_sums.mT, q.new_empty(0), q.new_empty(0))
    if call.kernel == "cudnn":
        results = cudnn(q, k, v, None, True, 0.0, call.causal, scale=call.scale)
    else:
        results = cuda_flash(q, k, v, 0.0, call.causal, scale=call.scale)
    out, log_sums, *_, seed, offset, _ = results
    return _by_token(out), FlashState(log_sums, seed, offset)


def backward(call: FlashCall[Tensor], out: Tensor, state: FlashState, dout: Tensor) -> Sequence[Tensor]:
    """The gradients of q, k and v."""
    (q, k, v), (log_sums, seed, offset) = _operands(call), state
    operands = _by_head(dout.to(out.dtype), call.heads), q, k, v, _by_head(out, call.heads)
    lengths = None, None, q.shape[2], k.shape[2]  # the first two are for ragged batches
    if q.is_cpu:
        grads = cpu_flash_backward(*operands, log_sums.mT, 0.0, call.causal, scale=call.scale)
    elif call.kernel == "cudnn":
        grads = cudnn_backward(*operands, log_sums, seed, offset, None, *lengths, 0.0, call.causal, scale=call.scale)
    else:
        grads = cuda_flash_backward(*operands, log_sums, *lengths, 0.0, call.causal, seed, offset, scale=call.scale)
    dq, dk, dv = map(_by_token, grads)
    if call.queries is not None:
        dq = F.pad(dq, (0, 0, 0, call.sources[0].shape[1] - call.queries))
    return dq.contiguous(), dk.contiguous(), dv.contiguous()


class FlashStep(Step[FlashCall[Slot], FlashCall[Tensor], object]):
    state = len(FlashState._fields)

    def reads(self, wanted: Collection[Slot]) -> list[Slot]:
        return [*super().reads(wanted), self.results[0]]

    def forward(self, backend: object, call: FlashCall[Tensor], save: bool) -> Sequence[Tensor]:
        out, state = forward(call)
        return out, *state

    def backward(self, backend: object, call: FlashCall[Tensor], results: Sequence[Tensor], grads: Gradients) -> None:
        found = backward(call, results[0], FlashState(*results[1:]), self.upstream(grads))
        pieces = [found] if len(call.sources) == 1 else [[grad] for grad in found]
        for slot, own in zip(self.call.sources, pieces, strict=True):
            grads.add_pieces(slot, own)
