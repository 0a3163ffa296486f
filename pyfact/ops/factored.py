"""The autograd Function behind all FacT layers, with the neighbours that block fusion folds into it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import backends
from ..backends import eager
from ..kernels.calls import FactCall, FactState, ceil_div
from ..reference import draw_keep
from .registry import as_rows, cast, dense, differentiable_grads, fake_grads, like_rows_of, present, register, spread


class Update(NamedTuple):
    """Any of the three formats, in the one form that the kernels take (see `FactCall`)."""

    down: Tensor
    core: Tensor | None
    up: Tensor


class Prologue(NamedTuple):
    """What is applied to x on the way in, and recomputed in the backward pass. A norm's parameters are frozen."""

    kind: str = "none"
    weight: Tensor | None = None
    bias: Tensor | None = None
    eps: float = 0.0


_CALL = (
    "Tensor x, Tensor[] weights, Tensor down, Tensor? core, Tensor up, Tensor? keep, Tensor? norm_weight, "
    "Tensor? norm_bias, float scale, str prologue, float eps"
)
_CALL_SIZE = len(FactCall._fields)


def _call(args: Sequence[Any]) -> FactCall:
    x, weights, *tensors, scale, prologue, eps = args[:_CALL_SIZE]
    return FactCall._make((dense(x), weights, *map(dense, tensors), scale, prologue, eps))


def _forward(*args: Any) -> list[Tensor]:
    call, (biases, residual, backend) = _call(args), args[_CALL_SIZE:]
    biases = [dense(bias) for bias in biases]
    ys, state = backends.launch(backend, "fact_forward", call.x.device, call, biases, dense(residual))
    return present([*ys, *state])


def _fake_forward(*args: Any) -> list[Tensor]:
    call = FactCall._make(args[:_CALL_SIZE])
    return [*call.new_outputs(), *call.new_state()]


def _backward(*args: Any) -> list[Tensor]:
    call, (state, dys, needs, backend) = _call(args), args[_CALL_SIZE:]
    state, dys = FactState._make(map(dense, state)), [dense(dy) for dy in dys]
    return present(backends.launch(backend, "fact_backward", call.x.device, call, state, dys, needs))


def _fake_backward(*args: Any) -> list[Tensor]:
    call = FactCall._make(args[:_CALL_SIZE])
    return fake_grads((call.x, call.down, call.core, call.up), args[-2])


fact_forward = register(
    f"fact_forward({_CALL}, Tensor?[] biases, Tensor? residual, str backend) -> Tensor[]", _forward, _fake_forward
)
fact_backward = register(
    f"fact_backward({_CALL}, Tensor[] state, Tensor[] dys, bool[] needs, str backend) -> Tensor[]",
    _backward,
    _fake_backward,
)


class _FactoredLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        options: tuple[float, str, float, str],
        keep: Tensor | None,
        norm_weight: Tensor | None,
        norm_bias: Tensor | None,
        residual: Tensor | None,
        x: Tensor,
        down: Tensor,
        core: Tensor | None,
        up: Tensor,
        *frozen: Tensor | None,
    ) -> tuple[Tensor, ...]:
        """`frozen` is the weights, then their biases."""
        parts = len(frozen) // 2
        call = (x, list(frozen[:parts]), down, core, up, keep, norm_weight, norm_bias, *options[:3])
        outputs = fact_forward(*call, list(frozen[parts:]), residual, options[3])
        ctx.options = options
        ctx.save_for_backward(*outputs[parts:], keep, norm_weight, norm_bias, x, down, core, up, *frozen)
        return tuple(outputs[:parts])

    @staticmethod
    def backward(ctx: Any, *dys: Tensor) -> tuple[Tensor | None, ...]:
        t, h, stats, keep, norm_weight, norm_bias, *inputs = ctx.saved_tensors
        parts, needs = len(dys), list(ctx.needs_input_grad[5:])

        def arguments(x: Tensor, down: Tensor, core: Tensor, up: Tensor, *frozen: Tensor) -> tuple[Any, ...]:
            return (x, list(frozen[:parts]), down, core, up, keep, norm_weight, norm_bias, *ctx.options[:3])

        if torch.is_grad_enabled():
            grads = differentiable_grads(
                lambda *given: eager.fact_forward(FactCall(*arguments(*given)), given[4 + parts :], None)[0],
                inputs,
                needs,
                dys,
            )
        else:
            call = arguments(*inputs)
            grads = spread(fact_backward(*call, [t, h, stats], list(dys), needs[:4], ctx.options[3]), needs[:4])
            for dy, need in zip(dys, needs[4 : 4 + parts], strict=True):
                grads.append(dy.T @ eager.prologue(FactCall(*call)) if need else None)
            grads += [dy.sum(0) if need else None for dy, need in zip(dys, needs[4 + parts :], strict=True)]
        return None, None, None, None, dys[0] if ctx.needs_input_grad[4] else None, *grads


def draw_mask(x: Tensor, width: int, dropout: float, training: bool) -> Tensor | None:
    return draw_keep((x.numel() // x.shape[-1], width), dropout, x.device) if training and dropout else None


def mask_width(update: Update, out_features: int) -> int:
    block, rank = update.up.shape[-2:]
    return ceil_div(out_features, block) * rank


def factored_linear(
    x: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor | None],
    update: Update,
    *,
    keep: Tensor | None,
    dropout: float,
    scale: float,
    dtype: torch.dtype,
    backend: str,
    prologue: Prologue | None = None,
    residual: Tensor | None = None,
) -> list[Tensor]:
    """One output per weight. The caller has checked the arguments; a residual must be in `dtype`."""
    kind, norm_weight, norm_bias, eps = Prologue() if prologue is None else prologue
    if keep is not None:
        scale = scale / (1 - dropout)
    rows = as_rows(x, None if kind == "layer_norm" else dtype)  # under autocast a norm still reads its fp32 input
    residual, options = as_rows(residual), (float(scale), kind, float(eps), backend)
    weights, biases = [cast(weight, dtype) for weight in weights], [cast(bias, dtype) for bias in biases]
    if torch.is_grad_enabled():
        ys = _FactoredLinear.apply(options, keep, norm_weight, norm_bias, residual, rows, *update, *weights, *biases)
    else:
        ys = fact_forward(rows, weights, *update, keep, norm_weight, norm_bias, *options[:3], biases, residual, backend)
    return [like_rows_of(x, y) for y in ys[: len(weights)]]
