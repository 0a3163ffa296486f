"""The parameter-free frame-aware attention op."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import backends
from ..backends import eager
from ..kernels.calls import PfaCall, sum_dtype
from . import checks
from .registry import cast, dense, differentiable_grads, fake_grads, present, register, spread

NORMALIZATIONS = ("sum", "mean")

_CALL = "Tensor frames, Tensor text, Tensor? keys, Tensor? mask, float temperature, bool mean"


def _call(args: Sequence[Any]) -> PfaCall:
    return PfaCall._make((*map(dense, args[:4]), *args[4:6]))


def _forward(*args: Any) -> list[Tensor]:
    return present(backends.launch(args[-1], "pfa_forward", args[0].device, _call(args)))


def _backward(*args: Any) -> list[Tensor]:
    *tensors, needs, backend = args[6:]
    return present(backends.launch(backend, "pfa_backward", args[0].device, _call(args), *map(dense, tensors), needs))


pfa_forward = register(
    f"pfa_forward({_CALL}, str backend) -> Tensor[]",
    _forward,
    lambda *args: [args[0].new_empty(args[0].shape), PfaCall._make(args[:6]).new_weights()],
)
pfa_backward = register(
    f"pfa_backward({_CALL}, Tensor weights, Tensor dout, Tensor dweights, bool[] needs, str backend) -> Tensor[]",
    _backward,
    lambda *args: fake_grads(args[:3], args[-2]),
)


class _Pfa(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, options: tuple[float, bool], backend: str, *inputs: Tensor | None) -> tuple[Tensor, Tensor]:
        out, weights = pfa_forward(*inputs, *options, backend)
        ctx.options, ctx.backend = options, backend
        ctx.save_for_backward(*inputs, weights)
        return out, weights

    @staticmethod
    def backward(ctx: Any, dout: Tensor, dweights: Tensor) -> tuple[Tensor | None, ...]:
        (*inputs, mask, weights), needs = ctx.saved_tensors, list(ctx.needs_input_grad[2:5])
        if torch.is_grad_enabled():
            grads = differentiable_grads(
                lambda *given: eager.pfa_forward(PfaCall._make((*given, mask, *ctx.options))),
                inputs,
                needs,
                [dout, dweights],
            )
        else:
            grads = spread(
                pfa_backward(*inputs, mask, *ctx.options, weights, dout, dweights, needs, ctx.backend), needs
            )
        return None, None, *grads, None


def check_mask(name: str, mask: Tensor | None, shape: Sequence[int], device: torch.device) -> None:
    if mask is None:
        return
    if not isinstance(mask, Tensor) or mask.dtype != torch.bool:
        found = mask.dtype if isinstance(mask, Tensor) else type(mask).__name__
        raise TypeError(f"{name} must be a bool tensor, true for real frames, not {found}")
    checks.check_shape(name, mask, shape, " (batch, frames)")
    if mask.device != device:
        raise ValueError(f"{name} is on device {mask.device}, but the frames are on {device}")


def check_options(temperature: float, normalize: str) -> None:
    checks.check_number("temperature", temperature)
    if temperature <= 0:
        raise ValueError(f"temperature must be above 0, got {temperature}")
    checks.check_choice("normalize", normalize, NORMALIZATIONS)


def pfa(
    frames: Tensor,
    text_cls: Tensor,
    *,
    mask: Tensor | None = None,
    temperature: float = 1.0,
    frame_cls: Tensor | None = None,
    normalize: str = "sum",
    return_weights: bool = False,
    backend: str | None = None,
) -> Any:
    """Weights each frame's patches by A = softmax(CLS . text_cls / temperature), and joins the frames.

    `frames` is [batch, n, 1 + m, d] and the result [batch, n * (1 + m), d]; `return_weights` adds A, [batch, n].
    `mask` is true for real frames. `frame_cls` [batch, n, e] is scored in place of the CLS tokens.
    `normalize="mean"` makes A average 1 over the real frames instead of summing to 1.
    """
    checks.check_tensors(frames=frames, text_cls=text_cls, frame_cls=frame_cls)
    batch = frames.shape[0] if frames.dim() == 4 else "batch"
    checks.check_shape("frames", frames, (batch, "frames", "tokens", "d"))
    count = frames.shape[1]
    checks.check_count("the number of frames", count, checks.MAX_FRAMES)
    checks.check_shape("frame_cls", frame_cls, (batch, count, "e"))
    checks.check_shape("text_cls", text_cls, (batch, (frames if frame_cls is None else frame_cls).shape[-1]))
    check_mask("mask", mask, frames.shape[:2], frames.device)
    check_options(temperature, normalize)
    checks.compute_dtype("frames", frames, {}, {"text_cls": text_cls, "frame_cls": frame_cls})
    backend = backends.choose("pfa", backend, frames.device, frames.dtype)
    if frames.dtype == sum_dtype(frames.dtype):  # autocast may have narrowed these two
        text_cls, frame_cls = cast(text_cls, frames.dtype), cast(frame_cls, frames.dtype)
    inputs, options = (frames, text_cls, frame_cls, mask), (float(temperature), normalize == "mean")
    out, weights = (
        _Pfa.apply(options, backend, *inputs) if torch.is_grad_enabled() else pfa_forward(*inputs, *options, backend)
    )
    return (out.flatten(1, 2), weights.to(frames.dtype)) if return_weights else out.flatten(1, 2)
