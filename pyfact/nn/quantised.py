"""Weights of torchao and bitsandbytes. Neither package is imported unless the model holds its layers."""

from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

REPACKS = "support_avx512bf16_for_cpu"  # a setting of each of bitsandbytes' 4-bit layers


def _is_from(package: str, weight: Tensor) -> bool:
    """The compiler cannot read the `__module__` of torch's own classes."""
    return type(weight) not in (nn.Parameter, Tensor) and type(weight).__module__.startswith(package)


def is_torchao(weight: Tensor) -> bool:
    return _is_from("torchao", weight)


def is_bitsandbytes(weight: Tensor) -> bool:
    return _is_from("bitsandbytes", weight)


def bits_of(weight: Tensor) -> int | None:
    """Of a quantised weight, 4 or 8, which is as much as the checks on a backbone need to know."""
    if is_bitsandbytes(weight):
        if hasattr(weight, "quant_state"):
            return None if weight.quant_state is None else 4
        return 8 if weight.dtype == torch.int8 else None
    if is_torchao(weight):
        name = type(weight).__name__
        return 8 if name.startswith(("Int8", "Float8", "AffineQuantized")) else 4
    return None


def dequantised(layer: nn.Module, weight: Tensor) -> Tensor:
    if bits_of(weight) is None:
        return weight
    if is_torchao(weight):
        return weight.dequantize()
    from bitsandbytes import functional

    if hasattr(weight, "quant_state"):
        _unpack(layer)
        return functional.dequantize_4bit(weight.data, weight.quant_state)
    scales = getattr(weight, "SCB", None)  # the first call moves them to the layer's state
    return functional.int8_vectorwise_dequant(weight.data, vars(layer)["state"].SCB if scales is None else scales)


def _unpack(layer: nn.Module) -> None:
    if getattr(getattr(layer.weight, "quant_state", None), "packing_format_for_cpu", False):
        layer.state_dict()  # bitsandbytes restores the layout before it saves


def repacking_layers(model: nn.Module) -> list[nn.Module]:
    """The 4-bit layers that an evaluation would leave in another layout for good, as it does on some CPUs.

    That layout passes no gradient. Those that have it already get their own back here.
    """
    layers = [layer for layer in model.modules() if vars(layer).get(REPACKS)]
    for layer in layers:
        _unpack(layer)
    return layers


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


def torchao_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if not (x.requires_grad and torch.is_grad_enabled()):
        return F.linear(x, weight, bias)
    y = _TorchaoLinear.apply(x, weight)
    return y if bias is None else y + bias.to(y.dtype)
