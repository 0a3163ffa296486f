"""torchao's weights, which are tensor subclasses in plain linears."""

from collections.abc import Sequence
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..compat import torchao as library
from .base import Codec, Decoder, Weight, is_from


def holds(stored: Tensor) -> bool:
    return is_from("torchao", stored)


def bits_of(stored: Tensor) -> int | None:
    return library.bits_of(stored)


def operand(layer: nn.Module | None, stored: Tensor, dtype: torch.dtype | None) -> Weight[Tensor] | str:
    if library.changes_its_input(stored):
        return "torchao rounds or scales its input too"
    if stored.requires_grad or not library.can_be_dequantised(stored):
        return f"its weight is a {type(stored).__name__}, which only torchao can multiply"
    shape = (stored.shape[0], stored.shape[1])
    if rows := library.int8_rows(stored):
        values, scales = rows
        return Weight(values, scales, Codec("torchao int8", shape))
    (values, *others), key = library.taken_apart(stored)
    return Weight(values, tuple(others), Codec("torchao", shape, (key,)))


def _from_int8_rows(values: Tensor, scales: Sequence[Tensor], codec: Codec, dtype: torch.dtype) -> Tensor:
    """In place, where torchao's own way makes a full-size copy at each step."""
    scale, *zero_points = scales
    matrix = values.to(dtype)
    for zero_point in zero_points:
        matrix.sub_(zero_point)
    return matrix.mul_(scale)


def _by_its_class(values: Tensor, scales: Sequence[Tensor], codec: Codec, dtype: torch.dtype) -> Tensor:
    return library.put_together([values, *scales], str(codec.settings[0]), codec.shape).dequantize().to(dtype)


DECODERS: dict[str, Decoder] = {"torchao int8": _from_int8_rows, "torchao": _by_its_class}


def dequantised(layer: nn.Module | None, stored: Tensor) -> Tensor:
    return stored.dequantize()


class _Context(Protocol):
    weight: Tensor

    def set_materialize_grads(self, value: bool) -> None: ...


class _TorchaoLinear(torch.autograd.Function):
    """torchao's own product would keep a dequantised weight for the backward pass, or, if it also quantises its
    input, pass no gradient."""

    @staticmethod
    def forward(x: Tensor, weight: Tensor) -> Tensor:
        return F.linear(x, weight).detach()

    @staticmethod
    def setup_context(ctx: _Context, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
        ctx.weight = inputs[1]
        ctx.set_materialize_grads(False)  # torchao cannot make the zeros of the weight's tangent

    @staticmethod
    def backward(ctx: _Context, dy: Tensor | None) -> tuple[Tensor | None, None]:  # type: ignore[override]
        return None if dy is None else dy @ ctx.weight.dequantize().to(dy.dtype), None

    @staticmethod
    def jvp(ctx: _Context, dx: Tensor, _: Tensor | None) -> Tensor:  # type: ignore[override]
        return F.linear(dx, ctx.weight.dequantize().to(dx.dtype))


def own_product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """For a weight that has no operand."""
    if not (x.requires_grad and torch.is_grad_enabled()):
        return F.linear(x, weight, bias)
    y = _TorchaoLinear.apply(x, weight)
    return y if bias is None else y + bias.to(y.dtype)
