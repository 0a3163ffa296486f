"""What a decoder does to q and k before it attends: a norm of each head, and rotary positions."""

from collections.abc import Collection, Sequence
from typing import Generic, NamedTuple

import torch
from torch import Tensor

from ..numerics import sum_dtype
from .attention import split_sources
from .gradients import Gradients
from .neighbours import Norm
from .operands import T
from .slots import Slot, operands
from .step import Step


class RotaryCall(NamedTuple, Generic[T]):
    """Each head x of q and k becomes x cos + turn(x) sin, after its norm. v is copied.

    `qkv` is [batch, tokens, (heads + 2 key_heads) x head width], and the one output has its shape and dtype. So the
    output is an attention's only source, and `split_sources` finds in it the k and v that a cache wants.
    Only `qkv` gets a gradient. Without norms, the backward pass reads nothing but `cos` and `sin`.
    """

    qkv: T
    heads: int
    key_heads: int
    cos: T | None = None  # [batch or 1, tokens, rotary width]; the columns of a head beyond that width stay
    sin: T | None = None  # like `cos`, of any float dtype; without the two, only the norms run
    norms: tuple[Norm[T], ...] = ()  # none, or q's and k's: RMS norms with a weight of [head width] and no bias
    interleaved: bool = False  # turn(a, b) = (-b, a), where a and b are the even and odd columns, not the two halves


def _turned(x: Tensor, interleaved: bool) -> Tensor:
    if interleaved:
        return torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)
    first, second = x.chunk(2, -1)
    return torch.cat([-second, first], -1)


def _rotated(call: RotaryCall[Tensor], x: Tensor, *, transposed: bool = False) -> Tensor:
    """x is [batch, tokens, heads, head width]."""
    if call.cos is None or call.sin is None:
        return x
    cos, sin = (table[:, :, None].to(x.dtype) for table in (call.cos, call.sin))
    part, rest = x[..., : cos.shape[-1]], x[..., cos.shape[-1] :]
    crossed = -_turned(part * sin, call.interleaved) if transposed else _turned(part, call.interleaved) * sin
    return torch.cat([part * cos + crossed, rest], -1)


def _heads_of(call: RotaryCall[Tensor], pieces: Sequence[Tensor]) -> tuple[list[Tensor], Tensor]:
    """q and k by head and in at least fp32, and v as it is."""
    q, k, v = split_sources(pieces, call.heads, call.key_heads)
    pairs = (q, call.heads), (k, call.key_heads)
    return [x.to(sum_dtype(x.dtype)).unflatten(-1, (heads, -1)) for x, heads in pairs], v


def _side_by_side(by_head: Sequence[Tensor], v: Tensor) -> Tensor:
    return torch.cat([*(x.flatten(2).to(v.dtype) for x in by_head), v], -1)


def _reciprocal_rms(x: Tensor, norm: Norm[Tensor]) -> Tensor:
    return (x.square().mean(-1, keepdim=True) + norm.eps).rsqrt()


def _normed(x: Tensor, norm: Norm[Tensor]) -> Tensor:
    return x * _reciprocal_rms(x, norm) * norm.weight.to(x.dtype)


def _norm_backward(x: Tensor, norm: Norm[Tensor], dy: Tensor) -> Tensor:
    reciprocal = _reciprocal_rms(x, norm)
    unit, dunit = x * reciprocal, dy * norm.weight.to(dy.dtype)
    return (dunit - unit * (dunit * unit).mean(-1, keepdim=True)) * reciprocal


class RotaryTwin:
    def rotary(self, call: RotaryCall[Tensor]) -> Tensor:
        by_head, v = _heads_of(call, [call.qkv])
        if call.norms:
            by_head = [_normed(x, norm) for x, norm in zip(by_head, call.norms, strict=True)]
        return _side_by_side([_rotated(call, x) for x in by_head], v)

    def rotary_backward(self, call: RotaryCall[Tensor], pieces: Sequence[Tensor]) -> Tensor:
        """The gradient of `qkv` from that of the output, which comes whole or as those of q, k and v."""
        by_head, dv = _heads_of(call, pieces)
        grads = [_rotated(call, grad, transposed=True) for grad in by_head]
        if call.norms:
            inputs = _heads_of(call, [call.qkv])[0]
            grads = [_norm_backward(*own) for own in zip(inputs, call.norms, grads, strict=True)]
        return _side_by_side(grads, dv)


def _check(call: RotaryCall[Tensor]) -> None:
    """A kernel would read past the end of an operand that is too small."""
    batch, tokens, wide = call.qkv.shape
    count = call.heads + 2 * call.key_heads
    width = wide // count
    if wide % count:
        raise ValueError(f"{wide} columns are not {call.heads} heads of q and {call.key_heads} each of k and v")
    if any(not norm.rms or norm.bias is not None or norm.weight.shape != (width,) for norm in call.norms):
        raise ValueError(f"the norm of a head must be an RMS norm of {width} columns, without a bias")
    if call.cos is None and call.sin is None:
        return
    if call.cos is None or call.sin is None or call.cos.shape != call.sin.shape:
        raise ValueError("cos and sin must be of one shape")
    *lead, turned = call.cos.shape
    if lead not in ([1, tokens], [batch, tokens]) or turned % 2 or turned > width:
        raise ValueError(f"cos must be [{batch} or 1, {tokens}, an even number up to {width}]; got {[*lead, turned]}")


class RotaryStep(Step[RotaryCall[Slot], RotaryCall[Tensor], RotaryTwin]):
    def reads(self, wanted: Collection[Slot]) -> list[Slot]:
        qkv, *frozen = operands(self.call)
        if any(slot in wanted for slot in frozen):
            raise ValueError("rotary positions give no gradient to cos, sin or a head's norm, yet one of them trains")
        return [qkv, *frozen] if self.call.norms else frozen

    def forward(self, backend: RotaryTwin, call: RotaryCall[Tensor], save: bool) -> Sequence[Tensor]:
        _check(call)
        return [backend.rotary(call)]

    def backward(
        self, backend: RotaryTwin, call: RotaryCall[Tensor], results: Sequence[Tensor], grads: Gradients
    ) -> None:
        grads.add(self.call.qkv, backend.rotary_backward(call, grads.found.pop(self.results[0])))
