"""Attention with masks and dropout. The backward pass recomputes the softmax."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...calls.attention import AttentionCall, AttentionTwin, split_sources
from ...calls.operands import as_rows
from . import extension as c
from .extension import kernels, matrix, maybe
from .gemm import Multiplier


def _attention(call: AttentionCall[Tensor], mask: Tensor | None) -> c.Attention:
    q, k, v = split_sources([as_rows(source) for source in call.sources])
    batch, tokens = call.sources[0].shape[:2]
    queries, described = call.queries or tokens, None
    if mask is not None:
        mask = mask.expand(batch, call.heads, queries, len(k) // batch)
        described = c.Mask(matrix(mask[0, 0]), mask.stride(0), mask.stride(1))
    return c.Attention(
        *(matrix(q), matrix(k), matrix(v)),
        batch=batch,
        heads=call.heads,
        queries=queries,
        scale=call.scale,
        causal=call.causal,
        mask=described,
        keep=maybe(call.keep),
        keep_scale=call.keep_scale,
    )


def _readable_mask(mask: Tensor | None) -> Tensor | None:
    if mask is None or (mask.dtype in c.TYPES and mask.stride(-1) == 1):
        return mask
    return (mask if mask.dtype in c.TYPES else mask.float()).contiguous()


def _lacks_kernel(call: AttentionCall[Tensor]) -> bool:
    return call.key_heads not in (None, call.heads) or call.ranges is not None or call.cap is not None


class CppAttention(Multiplier, AttentionTwin):
    def attention(self, call: AttentionCall[Tensor]) -> Tensor:
        if _lacks_kernel(call):
            return super().attention(call)
        q, mask = split_sources(call.sources)[0], _readable_mask(call.mask)
        out = q.new_empty((len(q), call.queries or q.shape[1], q.shape[2]))
        kernels.attention_forward(self.machine, _attention(call, mask), matrix(out))
        return out

    def attention_backward(self, call: AttentionCall[Tensor], dout: Tensor) -> Sequence[Tensor]:
        if _lacks_kernel(call):
            return super().attention_backward(call, dout)
        grads, mask = [torch.empty_like(source) for source in call.sources], _readable_mask(call.mask)
        targets = map(matrix, split_sources([as_rows(grad) for grad in grads]))
        kernels.attention_backward(self.machine, _attention(call, mask), matrix(dout), *targets)
        return grads
