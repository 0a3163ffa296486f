"""Attention that multiplies its scores out."""

from collections.abc import Iterator, Sequence
from typing import Generic, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..numerics import sum_dtype
from .gradients import Gradients
from .operands import T, joined, plus, working_dtype
from .slots import Slot
from .step import Step

_QUERIES_AT_ONCE = 512  # so that the twin's memory is linear in the length


class AttentionCall(NamedTuple, Generic[T]):
    """softmax(cap(scale q kᵀ) + mask) v for each head, as [batch, queries, heads x head width].

    The sources are [batch, tokens, width] arrays: q, k and v, or one that holds the three side by side. All heads are
    equally wide. A query sees the keys that `mask`, `causal` and `ranges` all allow, and gets zeros if there is none.
    """

    sources: tuple[T, ...]
    heads: int  # of q
    scale: float
    mask: T | None = None  # [batch or 1, heads or 1, queries or 1, keys]: bools that allow, or numbers to add
    causal: bool = False  # query i sees the keys 0 to i
    keep: T | None = None  # dropout's mask, [batch, heads, queries, keys]
    keep_scale: float = 1.0
    queries: int | None = None  # only so many leading tokens attend
    key_heads: int | None = None  # of k and of v, if fewer; each serves a run of neighbouring heads of q
    ranges: T | None = None  # int32 [batch or 1, queries, 2]: a query's first key, and the one after its last
    cap: float | None = None  # cap(s) = cap tanh(s / cap)


def split_sources(sources: Sequence[Tensor], heads: int = 1, key_heads: int | None = None) -> Sequence[Tensor]:
    """q, k and v, as views."""
    if len(sources) == 3:
        return sources
    key_heads = key_heads or heads
    width = sources[0].shape[-1] // (heads + 2 * key_heads)
    return sources[0].split_with_sizes([heads * width, key_heads * width, key_heads * width], -1)


def ranges_of(mask: Tensor, queries: int) -> Tensor | None:
    """The `ranges` that do what a dense mask does, or None if there are none. It reads the mask's values.

    That takes one run of keys for each query, the same for all heads, and in a mask of numbers only 0 and numbers that
    hide a key: -inf, or the dtype's lowest. A row of nothing but the latter hides no key, so it has no range.
    """
    mask = mask[(None,) * (4 - mask.dim())]
    if mask.shape[1] > 1 and mask.stride(1) and not torch.equal(mask, mask[:, :1].expand_as(mask)):
        return None
    found = [_runs_in(rows) for rows in mask[:, 0].split(_QUERIES_AT_ONCE, 1)]
    runs = [run for run in found if run is not None]
    return torch.cat(runs, 1).expand(-1, queries, 2).contiguous() if len(runs) == len(found) else None


def _runs_in(mask: Tensor) -> Tensor | None:
    allowed = mask if mask.dtype == torch.bool else mask == 0
    flags = allowed.view(torch.uint8)
    start, count = flags.argmax(-1).int(), flags.sum(-1, dtype=torch.int32)
    runs = torch.stack([start, start + count], -1)
    if not torch.equal(allowed, _within(runs, mask.shape[-1])):
        return None
    if mask.dtype == torch.bool:
        return runs
    hiding = torch.where(count > 0, mask.new_tensor(torch.finfo(mask.dtype).min), -torch.inf)
    return runs if (allowed | (mask <= hiding[..., None])).all() else None


def _within(ranges: Tensor, keys: int) -> Tensor:
    key = torch.arange(keys, dtype=ranges.dtype, device=ranges.device)
    return (key >= ranges[..., :1]) & (key < ranges[..., 1:])


def _by_head(x: Tensor, heads: int) -> Tensor:
    return x.to(working_dtype(x.dtype, x)).unflatten(-1, (heads, -1)).transpose(1, 2)


def _by_token(x: Tensor, like: Tensor) -> Tensor:
    return x.transpose(1, 2).flatten(2).to(like.dtype)


def _operands(call: AttentionCall[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
    """[batch, heads, tokens, head width] each."""
    key_heads = call.key_heads or call.heads
    q, *shared = split_sources(call.sources, call.heads, key_heads)
    k, v = (_by_head(source, key_heads) for source in shared)
    if key_heads != call.heads:
        k, v = (x.repeat_interleave(call.heads // key_heads, 1) for x in (k, v))
    return _by_head(q, call.heads)[:, :, : call.queries], k, v


def _summed_by_key_head(call: AttentionCall[Tensor], grad: Tensor) -> Tensor:
    return grad if call.key_heads in (None, call.heads) else grad.unflatten(1, (call.key_heads, -1)).sum(2)


def _chunks(queries: int) -> Iterator[slice]:
    if not isinstance(queries, int) or queries <= _QUERIES_AT_ONCE:  # a tracer's size stays symbolic
        yield slice(0, None)
    else:
        yield from (slice(first, first + _QUERIES_AT_ONCE) for first in range(0, queries, _QUERIES_AT_ONCE))


def _scores(call: AttentionCall[Tensor], q: Tensor, k: Tensor) -> Tensor:
    """In at least fp32."""
    scores = (q @ k.mT).to(sum_dtype(q.dtype)) * call.scale
    return scores if call.cap is None else (scores / call.cap).tanh() * call.cap


def _shares(call: AttentionCall[Tensor], scores: Tensor, rows: slice) -> Tensor:
    if call.causal:
        scores = scores.where(scores.new_ones(scores.shape[-2:], dtype=torch.bool).tril(rows.start), -torch.inf)
    if call.mask is None and call.ranges is None:
        return scores.softmax(-1)
    if call.mask is not None:
        mask = call.mask if call.mask.dim() < 2 or call.mask.shape[-2] == 1 else call.mask[..., rows, :]
        scores = scores.where(mask, -torch.inf) if mask.dtype == torch.bool else scores + mask
    if call.ranges is not None:
        scores = scores.where(_within(call.ranges[:, None, rows], scores.shape[-1]), -torch.inf)
    blind = scores.isneginf().all(-1, keepdim=True)
    return scores.masked_fill(blind, 0).softmax(-1).masked_fill(blind, 0)


def _dropped(call: AttentionCall[Tensor], shares: Tensor, rows: slice) -> Tensor:
    return shares if call.keep is None else shares * call.keep[:, :, rows] * call.keep_scale


class AttentionTwin:
    def attention(self, call: AttentionCall[Tensor]) -> Tensor:
        q, k, v = _operands(call)
        mixed = []
        for rows in _chunks(q.shape[2]):
            shares = _shares(call, _scores(call, q[:, :, rows], k), rows)
            mixed.append(_dropped(call, shares, rows).to(v.dtype) @ v)
        return _by_token(joined(mixed, 2), call.sources[0])

    def attention_backward(self, call: AttentionCall[Tensor], dout: Tensor) -> Sequence[Tensor]:
        """The gradient of each source."""
        q, k, v = _operands(call)
        dout = _by_head(dout, call.heads).to(q.dtype)
        dqs, dk, dv = [], None, None
        for rows in _chunks(q.shape[2]):
            scores = _scores(call, q[:, :, rows], k)
            shares = _shares(call, scores, rows)
            dshares = _dropped(call, (dout[:, :, rows] @ v.mT).to(shares.dtype), rows)
            slope = call.scale if call.cap is None else call.scale * (1 - (scores / call.cap).square())
            dscores = (shares * (dshares - (shares * dshares).sum(-1, keepdim=True)) * slope).to(q.dtype)
            dqs.append(dscores @ k)
            dk = plus(dscores.mT @ q[:, :, rows], None if dk is None else dk.to(shares.dtype))
            kept = _dropped(call, shares, rows).to(v.dtype)
            dv = plus(kept.mT @ dout[:, :, rows], None if dv is None else dv.to(shares.dtype))
        assert dk is not None and dv is not None
        dq = joined(dqs, 2)
        if call.queries is not None:
            dq = F.pad(dq, (0, 0, 0, call.sources[0].shape[1] - call.queries))
        by_head = dq, _summed_by_key_head(call, dk), _summed_by_key_head(call, dv)
        grads = [_by_token(grad, call.sources[0]) for grad in by_head]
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
