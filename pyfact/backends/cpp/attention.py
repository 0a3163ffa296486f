"""Attention with masks and dropout. The backward pass recomputes the softmax."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...calls.attention import AttentionCall, split_sources
from ...calls.operands import as_rows
from . import extension as c
from .extension import kernels, matrix, maybe
from .gemm import Multiplier


def _parts(call: AttentionCall[Tensor], sources: Sequence[Tensor]) -> list[c.Matrix]:
    return [matrix(part) for part in split_sources(list(map(as_rows, sources)), call.heads, call.key_heads)]


def _ranges(ranges: Tensor | None) -> c.Ranges | None:
    if ranges is None:
        return None
    if ranges.dtype != torch.int32 or ranges.shape[2:] != (2,) or not ranges.is_contiguous():
        raise ValueError(
            f"ranges must be int32 of [batch or 1, queries, 2]; got {ranges.dtype} of {list(ranges.shape)}"
        )
    return c.Ranges(ranges.data_ptr(), samples=ranges.shape[0], queries=ranges.shape[1])


def _attention(call: AttentionCall[Tensor], mask: Tensor | None) -> c.Attention:
    batch, tokens = call.sources[0].shape[:2]
    queries, described = call.queries or tokens, None
    if mask is not None:
        mask = mask.expand(batch, call.heads, queries, call.sources[-1].shape[1])
        described = c.Mask(matrix(mask[0, 0]), mask.stride(0), mask.stride(1))
    q, k, v = _parts(call, call.sources)
    return c.Attention(
        q=q,
        k=k,
        v=v,
        batch=batch,
        heads=call.heads,
        key_heads=call.key_heads or call.heads,
        queries=queries,
        scale=call.scale,
        cap=call.cap or 0.0,
        causal=call.causal,
        ranges=_ranges(call.ranges),
        mask=described,
        keep=maybe(call.keep),
        keep_scale=call.keep_scale,
    )


def _readable_mask(mask: Tensor | None) -> Tensor | None:
    if mask is None or (mask.dtype in c.TYPES and mask.stride(-1) == 1):
        return mask
    return (mask if mask.dtype in c.TYPES else mask.float()).contiguous()


class CppAttention(Multiplier):
    def attention(self, call: AttentionCall[Tensor]) -> Tensor:
        q, mask = split_sources(call.sources, call.heads, call.key_heads)[0], _readable_mask(call.mask)
        out = q.new_empty((len(q), call.queries or q.shape[1], q.shape[2]))
        kernels.attention_forward(self.machine, _attention(call, mask), matrix(out))
        return out

    def attention_backward(self, call: AttentionCall[Tensor], dout: Tensor) -> Sequence[Tensor]:
        grads, mask = [torch.empty_like(source) for source in call.sources], _readable_mask(call.mask)
        kernels.attention_backward(self.machine, _attention(call, mask), matrix(dout), *_parts(call, grads))
        return grads
