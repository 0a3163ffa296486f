"""Eager twins of `pyfact.ops`: the formulas as one would write them on paper, for any device and float dtype."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from .numerics import sum_dtype

__all__ = ["matrix_batch_linear", "pfa", "tt_linear", "tt_weight", "tucker_linear", "tucker_weight", "uniadapter"]

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {"relu": F.relu, "gelu": F.gelu}


def draw_noise(shape: Sequence[int], device: torch.device) -> Tensor:
    """Every back end draws dropout's noise here, so the same seed drops the same entries."""
    return torch.rand(tuple(shape), device=device, dtype=torch.float32)


def draw_keep(shape: Sequence[int], dropout: float, device: torch.device) -> Tensor:
    return draw_noise(shape, device) >= dropout


def _dropout(h: Tensor, dropout: float, training: bool) -> Tensor:
    if not training or dropout == 0:
        return h
    return h * draw_keep(h.shape, dropout, h.device) / (1 - dropout)


def _blocks(x: Tensor, d: int) -> Tensor:
    missing = -x.shape[-1] % d
    return (F.pad(x, (0, missing)) if missing else x).unflatten(-1, (-1, d))


def tucker_core(core: Tensor, p: Tensor) -> Tensor:
    """core[b, a] = sum_t p[b, a, t] core[t], in at least fp32."""
    wide = sum_dtype(core.dtype)
    if torch.is_autocast_enabled(core.device.type if core.device.type != "meta" else "cpu"):
        with torch.autocast(core.device.type, enabled=False):
            return tucker_core(core, p)
    return (p.to(wide) @ core.to(wide).flatten(1)).unflatten(-1, core.shape[1:])


def tt_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    u: Tensor,
    core: Tensor,
    v: Tensor,
    *,
    scale: float = 1.0,
    dropout: float = 0.0,
    training: bool = False,
) -> Tensor:
    """y_b = (x weight^T + bias)_b + scale * dropout(sum_a x_a u core[b, a]) v^T"""
    t = _blocks(x, len(u)) @ u.to(x.dtype)
    h = _dropout(torch.einsum("...ai,baij->...bj", t, core.to(x.dtype)), dropout, training)
    update = ((scale * h) @ v.to(x.dtype).T).flatten(-2)
    return F.linear(x, weight, bias) + update[..., : len(weight)]


def tucker_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    u: Tensor,
    core: Tensor,
    v: Tensor,
    p: Tensor,
    *,
    scale: float = 1.0,
    dropout: float = 0.0,
    training: bool = False,
) -> Tensor:
    """`tt_linear` with core[b, a] = sum_t p[b, a, t] core[t]"""
    return tt_linear(x, weight, bias, u, tucker_core(core, p), v, scale=scale, dropout=dropout, training=training)


def matrix_batch_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    u: Tensor,
    v: Tensor,
    *,
    scale: float = 1.0,
    dropout: float = 0.0,
    training: bool = False,
) -> Tensor:
    """y_b = (x weight^T + bias)_b + scale * sum_a dropout(x_a u[b, a]) v[b, a]^T"""
    h = _dropout(torch.einsum("...ad,badr->...bar", _blocks(x, u.shape[2]), u.to(x.dtype)), dropout, training)
    update = torch.einsum("...bar,badr->...bd", scale * h, v.to(x.dtype)).flatten(-2)
    return F.linear(x, weight, bias) + update[..., : len(weight)]


def add_blocks(weight: Tensor, left: Tensor, right: Tensor, scale: float) -> Tensor:
    """The weight with scale * left[b, a] right[b, a]^T added to each block, summed in the factors' dtype."""
    with torch.autocast(weight.device.type, enabled=False):
        update = (left @ right.mT).transpose(1, 2).flatten(2).flatten(0, 1)
    return (weight + scale * update[: weight.shape[0], : weight.shape[1]]).to(weight.dtype)


def tt_weight(weight: Tensor, u: Tensor, core: Tensor, v: Tensor, *, scale: float = 1.0) -> Tensor:
    """Block [b, a] of the result is that of the weight, plus scale * v core[b, a]^T u^T."""
    wide = sum_dtype(weight.dtype)
    with torch.autocast(weight.device.type, enabled=False):
        return add_blocks(weight, v.to(wide) @ core.to(wide).mT, u.to(wide), scale)


def tucker_weight(weight: Tensor, u: Tensor, core: Tensor, v: Tensor, p: Tensor, *, scale: float = 1.0) -> Tensor:
    return tt_weight(weight, u, tucker_core(core, p), v, scale=scale)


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
) -> Tensor:
    """residual + scale * (act(x down^T + down_bias) (sum of ups)^T + up_bias)"""
    down_bias, up_bias = (b if b is None else b.to(x.dtype) for b in (down_bias, up_bias))
    hidden = _ACTIVATIONS[activation](F.linear(x, down.to(x.dtype), down_bias))
    branch = scale * F.linear(hidden, sum(ups[1:], ups[0]).to(x.dtype), up_bias)
    if isinstance(residual, Tensor):
        return residual + branch
    return x + branch if residual else branch


def frame_weights(keys: Tensor, text: Tensor, mask: Tensor | None, temperature: float, mean: bool) -> Tensor:
    """The softmax over the real frames of keys . text / temperature, in at least fp32; zeros if none is real."""
    keys = keys.to(sum_dtype(keys.dtype))
    if mask is None:
        weights = ((keys * text[:, None]).sum(-1) / temperature).softmax(1)
        return weights * keys.shape[1] if mean else weights
    scores = (keys.where(mask[..., None], 0) * text[:, None]).sum(-1) / temperature
    weights = scores.masked_fill(~mask, torch.finfo(scores.dtype).min).softmax(1).where(mask, 0)
    return weights * mask.sum(1, keepdim=True) if mean else weights


def token_weights(weights: Tensor, tokens: int) -> Tensor:
    """[batch, n] to [batch, n, tokens]: 1 for each CLS, the frame's weight for its patches."""
    return torch.cat([torch.ones_like(weights[..., None]), weights[..., None].expand(-1, -1, tokens - 1)], 2)


def weigh_frames(frames: Tensor, weights: Tensor, mask: Tensor | None) -> Tensor:
    if mask is not None:
        frames = frames.where(mask[..., None, None], 0)
    return frames * token_weights(weights, frames.shape[2])[..., None].to(frames.dtype)


def pfa(
    frames: Tensor,
    text_cls: Tensor,
    *,
    mask: Tensor | None = None,
    temperature: float = 1.0,
    frame_cls: Tensor | None = None,
    normalize: str = "sum",
    return_weights: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Each CLS as it was, and the patches of frame i times A_i = softmax_i(frames[:, i, 0] . text_cls / temperature)"""
    keys = frames[:, :, 0] if frame_cls is None else frame_cls
    weights = frame_weights(keys, text_cls, mask, temperature, {"sum": False, "mean": True}[normalize])
    out = weigh_frames(frames, weights, mask).flatten(1, 2)
    return (out, weights.to(frames.dtype)) if return_weights else out
