"""The UniAdapter op."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import backends
from ..backends import eager
from ..kernels.calls import AdapterCall
from . import checks
from .registry import as_rows, cast, dense, differentiable_grads, fake_grads, like_rows_of, present, register, spread

ACTIVATIONS = ("relu", "gelu")

_CALL = (
    "Tensor x, Tensor down, Tensor up, Tensor? down_bias, Tensor? up_bias, float scale, str activation, bool add_input"
)


def _call(args: Sequence[Any]) -> AdapterCall:
    return AdapterCall._make((*map(dense, args[:5]), *args[5:8]))


def _forward(*args: Any) -> list[Tensor]:
    call, (residual, save, backend) = _call(args), args[8:]
    return present(backends.launch(backend, "adapter_forward", call.x.device, call, dense(residual), save))


def _fake_forward(*args: Any) -> list[Tensor]:
    call, save = AdapterCall._make(args[:8]), args[9]
    return [call.x.new_empty(call.x.shape), call.new_hidden(save), call.new_hidden(save and call.activation == "gelu")]


def _backward(*args: Any) -> list[Tensor]:
    call, (*tensors, needs, backend) = _call(args), args[8:]
    return present(backends.launch(backend, "adapter_backward", call.x.device, call, *map(dense, tensors), needs))


adapter_forward = register(
    f"adapter_forward({_CALL}, Tensor? residual, bool save, str backend) -> Tensor[]", _forward, _fake_forward
)
adapter_backward = register(
    f"adapter_backward({_CALL}, Tensor hidden, Tensor pre, Tensor dy, bool[] needs, str backend) -> Tensor[]",
    _backward,
    lambda *args: fake_grads(args[:5], args[-2]),
)


class _Adapter(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, options: tuple[float, str, bool], backend: str, residual: Tensor | None, *inputs: Tensor | None
    ) -> Tensor:
        y, hidden, pre = adapter_forward(*inputs, *options, residual, True, backend)
        ctx.options, ctx.backend = options, backend
        ctx.save_for_backward(*inputs, hidden, pre)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (*inputs, hidden, pre), needs = ctx.saved_tensors, list(ctx.needs_input_grad[3:])
        if torch.is_grad_enabled():
            grads = differentiable_grads(
                lambda *given: eager.adapter_forward(AdapterCall._make(given + ctx.options), None, False)[:1],
                inputs,
                needs,
                [dy],
            )
        else:
            grads = spread(adapter_backward(*inputs, *ctx.options, hidden, pre, dy, needs, ctx.backend), needs)
        return None, None, dy if ctx.needs_input_grad[2] else None, *grads


def uniadapter(
    x: Tensor,
    down: Tensor,
    ups: Sequence[Tensor],
    *,
    down_bias: Tensor | None = None,
    up_bias: Tensor | None = None,
    scale: float = 0.1,
    activation: str = "relu",
    residual: bool | Tensor = True,
    backend: str | None = None,
) -> Tensor:
    """residual + scale * (act(x down^T + down_bias) (sum of ups)^T + up_bias), with down [r, d] and each up [d, r].

    `residual` is True for x, False for none, or a tensor of x's shape.
    """
    if isinstance(ups, Tensor) or not isinstance(ups, Sequence) or not ups:
        raise ValueError("ups must be a non-empty list or tuple of [d, r] tensors")
    if not isinstance(residual, bool | Tensor):
        raise TypeError(f"residual must be True, False or a tensor, not {type(residual).__name__}")
    addend = residual if isinstance(residual, Tensor) else None
    named_ups = {f"ups[{i}]": up for i, up in enumerate(ups)}
    factors = {"down": down, **named_ups, "down_bias": down_bias, "up_bias": up_bias}
    checks.check_tensors(x=x, residual=addend, **factors)
    checks.check_shape("down", down, ("bottleneck", "d"))
    bottleneck, width = down.shape
    checks.check_count("the bottleneck", bottleneck, checks.MAX_BOTTLENECK)
    checks.check_width(x, width, "down")
    for name, up in named_ups.items():
        checks.check_shape(name, up, (width, bottleneck), " to match down")
    checks.check_shape("down_bias", down_bias, (bottleneck,))
    checks.check_shape("up_bias", up_bias, (width,))
    checks.check_shape("residual", addend, x.shape, " to match x")
    checks.check_number("scale", scale)
    checks.check_choice("activation", activation, ACTIVATIONS)
    dtype = checks.compute_dtype("x", x, {"residual": addend}, factors)
    backend = backends.choose("uniadapter", backend, x.device, dtype)

    # Under autocast a wider residual stream keeps its precision, so it is added afterwards.
    stream = x if residual is True else addend
    fused = stream is not None and stream.dtype == dtype
    addend = as_rows(addend) if fused else None
    up = sum(ups[1:], ups[0])
    inputs = [cast(tensor, dtype) for tensor in (as_rows(x), down, up, down_bias, up_bias)]
    options = (float(scale), activation, fused and residual is True)
    if torch.is_grad_enabled():
        y = _Adapter.apply(options, backend, addend, *inputs)
    else:
        y = adapter_forward(*inputs, *options, addend, False, backend)[0]
    y = like_rows_of(x, y)
    return y if fused or stream is None else stream + y
