"""Attention that multiplies its scores out."""

from collections.abc import Sequence
from typing import Generic, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..numerics import sum_dtype
from .gradients import Gradients
from .operands import T, working_dtype
from .slots import Slot
from .step import Step


class AttentionCall(NamedTuple, Generic[T]):
    """Multi-head attention on [batch, tokens, width] arrays: q, k and v, or one that holds the three side by side."""

    sources: tuple[T, ...]
    heads: int
    scale: float
    mask: T | None = None  # [batch or 1, heads or 1, queries or 1, keys]: bools that allow, or numbers to add
    causal: bool = False
    keep: T | None = None  # dropout's mask, [batch, heads, queries, keys]
    keep_scale: float = 1.0
    queries: int | None = None  # only so many leading tokens attend


def split_sources(sources: Sequence[Tensor]) -> Sequence[Tensor]:
    return sources[0].chunk(3, -1) if len(sources) == 1 else sources


def _by_head(x: Tensor, heads: int) -> Tensor:
    return x.to(working_dtype(x.dtype, x)).unflatten(-1, (heads, -1)).transpose(1, 2)


def _by_token(x: Tensor, like: Tensor) -> Tensor:
    return x.transpose(1, 2).flatten(2).to(like.dtype)


def _shares(call: AttentionCall[Tensor], q: Tensor, k: Tensor) -> Tensor:
    """The softmax, in at least fp32. A query that may see no key gets zeros."""
    scores = (q @ k.mT).to(sum_dtype(q.dtype)) * call.scale
    if call.causal:
        scores = scores.where(scores.new_ones(scores.shape[-2:], dtype=torch.bool).tril(), -torch.inf)
    if call.mask is None:
        return scores.softmax(-1)
    scores = scores.where(call.mask, -torch.inf) if call.mask.dtype == torch.bool else scores + call.mask
    blind = scores.isneginf().all(-1, keepdim=True)
    return scores.masked_fill(blind, 0).softmax(-1).masked_fill(blind, 0)


def _dropped(call: AttentionCall[Tensor], shares: Tensor) -> Tensor:
    return shares if call.keep is None else shares * call.keep * call.keep_scale


class AttentionTwin:
    def attention(self, call: AttentionCall[Tensor]) -> Tensor:
        q, k, v = (_by_head(source, call.heads) for source in split_sources(call.sources))
        shares = _dropped(call, _shares(call, q[:, :, : call.queries], k))
        return _by_token(shares.to(v.dtype) @ v, call.sources[0])

    def attention_backward(self, call: AttentionCall[Tensor], dout: Tensor) -> Sequence[Tensor]:
        """The gradient of each source."""
        q, k, v = (_by_head(source, call.heads) for source in split_sources(call.sources))
        tokens, q, dout = q.shape[2], q[:, :, : call.queries], _by_head(dout, call.heads).to(q.dtype)
        shares = _shares(call, q, k)
        dshares = _dropped(call, (dout @ v.mT).to(shares.dtype))
        dscores = (shares * (dshares - (shares * dshares).sum(-1, keepdim=True)) * call.scale).to(q.dtype)
        dq = dscores @ k if call.queries is None else F.pad(dscores @ k, (0, 0, 0, tokens - call.queries))
        dv = _dropped(call, shares).to(v.dtype).mT @ dout
        grads = [_by_token(grad, call.sources[0]) for grad in (dq, dscores.mT @ q, dv)]
        return [torch.cat(grads, -1)] if len(call.sources) == 1 else grads


class AttentionStep(Step[AttentionCall[Slot], AttentionCall[Tensor], AttentionTwin]):
    def strided(self) -> Sequence[Slot | None]:
        return [self.call.mask]

    def forward(self, backend: AttentionTwin, call: AttentionCall[Tensor], save: bool) -> Sequence[Tensor]:
        return [backend.attention(call)]

    def backward(
        self, backend: AttentionTwin, call: AttentionCall[Tensor], results: Sequence[Tensor], grads: Gradients
    ) -> None:
        for slot, grad in zip(self.call.sources, backend.attention_backward(call, self.upstream(grads)), strict=True):
            grads.add(slot, grad)
