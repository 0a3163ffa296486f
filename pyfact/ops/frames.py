"""The parameter-free frame-aware attention op."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .. import backends, checks
from ..calls.pfa import PfaCall
from ..executor import run
from ..numerics import sum_dtype

NORMALIZATIONS = ("sum", "mean")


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
) -> Tensor | tuple[Tensor, Tensor]:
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
        text_cls, frame_cls = text_cls.to(frames.dtype), None if frame_cls is None else frame_cls.to(frames.dtype)
    out, weights = run(
        PfaCall(frames, text_cls, frame_cls, mask, float(temperature), normalize == "mean"), backend, outputs=2
    )
    return (out.flatten(1, 2), weights.to(frames.dtype)) if return_weights else out.flatten(1, 2)
