"""What a linear takes in from the layers beside it: a norm or an activation before, and factors after."""

from collections.abc import Callable
from typing import Generic, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..numerics import sum_dtype
from .operands import T, as_rows, in_dtype, plus

aten = torch.ops.aten

ACTIVATIONS = ("none", "relu", "gelu", "gelu_tanh", "quick_gelu", "silu")


class Norm(NamedTuple, Generic[T]):
    weight: T
    bias: T | None
    eps: float
    rms: bool = False  # RMSNorm is LayerNorm with the mean taken to be 0


class Prologue(NamedTuple, Generic[T]):
    """z = norm(x), act(x), or, if gated, act(left half of x) * right half. The backward pass recomputes it."""

    norm: Norm[T] | None = None
    activation: str = "none"
    gated: bool = False

    @property
    def is_identity(self) -> bool:
        return self.norm is None and self.activation == "none"


class Scaling(NamedTuple, Generic[T]):
    """What multiplies a linear's output: LayerScale, hidden dropout and drop-path. None of it gets a gradient."""

    factor: float
    gain: T | None = None  # [width]
    keep: T | None = None  # bool, of the output's shape
    sample_gain: T | None = None  # [batch]


# Each activation, and what takes a gradient back through it.
_ACTIVATIONS: dict[str, tuple[Callable[[Tensor], Tensor], Callable[[Tensor, Tensor], Tensor]]] = {
    "none": (lambda x: x, lambda grad, x: grad),
    "relu": (F.relu, lambda grad, x: aten.threshold_backward(grad, x, 0)),
    "gelu": (F.gelu, aten.gelu_backward),
    "gelu_tanh": (
        lambda x: F.gelu(x, approximate="tanh"),
        lambda grad, x: aten.gelu_backward(grad, x, approximate="tanh"),
    ),
    "quick_gelu": (lambda x: x * torch.sigmoid(1.702 * x), lambda grad, x: aten.silu_backward(grad, 1.702 * x)),
    "silu": (F.silu, aten.silu_backward),
}


def activated(x: Tensor, activation: str) -> Tensor:
    return _ACTIVATIONS[activation][0](x)


def activation_backward(grad: Tensor, x: Tensor, activation: str) -> Tensor:
    return _ACTIVATIONS[activation][1](grad, x)


def _norm_operands(x: Tensor, norm: Norm[Tensor]) -> tuple[Tensor, Tensor, Tensor | None]:
    """In a dtype for which torch keeps the statistics in at least fp32."""
    dtype = x.dtype if x.is_cuda and x.dtype == norm.weight.dtype else sum_dtype(x.dtype)
    return x.to(dtype), norm.weight.to(dtype), in_dtype(norm.bias, dtype)


def normalize(x: Tensor, norm: Norm[Tensor]) -> tuple[Tensor, Tensor]:
    if norm.rms:
        wide = x.to(sum_dtype(x.dtype))
        rstd = (wide.square().mean(-1, keepdim=True) + norm.eps).rsqrt()
        return plus(wide * rstd * norm.weight, norm.bias).to(wide.dtype), as_rows(F.pad(rstd, (1, 0)))
    x, weight, bias = _norm_operands(x, norm)
    z, mean, rstd = torch.native_layer_norm(x, x.shape[-1:], weight, bias, norm.eps)
    return z, as_rows(torch.cat([mean, rstd], -1))


def normalize_backward(x: Tensor, norm: Norm[Tensor], stats: Tensor, dz: Tensor) -> Tensor:
    wide, weight, bias = _norm_operands(x, norm)
    mean, rstd = (column.reshape(*x.shape[:-1], 1).contiguous() for column in stats.unbind(1))
    if norm.rms:
        unit, grad = x * rstd, dz.to(rstd.dtype) * weight
        return ((grad - unit * (grad * unit).mean(-1, keepdim=True)) * rstd).to(x.dtype)
    grads = aten.native_layer_norm_backward(
        dz.to(wide.dtype), wide, x.shape[-1:], mean, rstd, weight, bias, [True, False, False]
    )
    return grads[0].to(x.dtype)


def apply_prologue(x: Tensor, prologue: Prologue[Tensor]) -> tuple[Tensor, Tensor | None]:
    """z, and a norm's statistics."""
    if prologue.norm is not None:
        return normalize(x, prologue.norm)
    activate = _ACTIVATIONS[prologue.activation][0]
    if not prologue.gated:
        return activate(x), None
    gate, other = x.chunk(2, -1)
    return activate(gate) * other, None


def prologue_backward(x: Tensor, prologue: Prologue[Tensor], stats: Tensor, dz: Tensor) -> Tensor:
    if prologue.is_identity:
        return dz
    if prologue.norm is not None:
        return normalize_backward(x, prologue.norm, stats, dz)
    (activate, through), dz = _ACTIVATIONS[prologue.activation], dz.to(x.dtype)
    if not prologue.gated:
        return through(dz, x)
    gate, other = x.chunk(2, -1)
    return torch.cat([through(dz * other, gate), dz * activate(gate)], -1)


def apply_scaling(y: Tensor, scaling: Scaling[Tensor] | None) -> Tensor:
    if scaling is None:
        return y
    per_sample = None if scaling.sample_gain is None else scaling.sample_gain.view(-1, *[1] * (y.dim() - 1))
    for factor in (scaling.gain, scaling.keep, per_sample):
        y = y if factor is None else y * factor
    return y if scaling.factor == 1 else y * scaling.factor
