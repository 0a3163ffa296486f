"""Argument checks, which all run before any kernel does, and the dtype that a call computes in."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from .numerics import HALVES

MAX_RANK = 128
MAX_LORA_RANK = 1024
MAX_BOTTLENECK = 1024
MAX_FRAMES = 1024
ADAPTER_ACTIVATIONS = ("relu", "gelu")

_FLOATS = (*HALVES, torch.float32, torch.float64)


def check_tensors(**tensors: Tensor | None) -> None:
    """Dense float tensors, all on the device of the first."""
    device = None
    for name, tensor in tensors.items():
        if tensor is None and (name.endswith("bias") or name in ("residual", "frame_cls")):
            continue
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
        if tensor.dtype not in _FLOATS:
            raise TypeError(f"{name} must have a floating-point dtype of 16 bits or more, not {tensor.dtype}")
        if tensor.layout != torch.strided or tensor.is_nested:
            raise TypeError(f"{name} must be a dense tensor")
        if device is None:
            device = tensor.device
        elif tensor.device != device:
            raise ValueError(f"{name} is on device {tensor.device}, but {list(tensors)[0]} is on {device}")


def check_shape(name: str, tensor: Tensor | None, expected: Sequence[int | str], meaning: str = "") -> None:
    """A size given by name may be any that is not zero."""
    if tensor is None:
        return
    fits = tensor.dim() == len(expected)
    for size, wanted in zip(tensor.shape, expected, strict=False):
        fits = fits and (size > 0 if isinstance(wanted, str) else size == wanted)
    if not fits:
        raise ValueError(f"{name} must have shape [{', '.join(map(str, expected))}]{meaning}, got {list(tensor.shape)}")


def check_width(x: Tensor, width: int, of: str) -> None:
    if x.dim() == 0 or x.shape[-1] != width:
        raise ValueError(f"x must have shape [..., {width}] to match {of}, got {list(x.shape)}")


def check_count(name: str, value: int, limit: int) -> None:
    if not 1 <= value <= limit:
        raise ValueError(f"{name} must be from 1 to {limit:,}, got {value:,}")


def check_number(name: str, value: float) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    if not -math.inf < value < math.inf:
        raise ValueError(f"{name} must be finite, got {value}")


def check_dropout(dropout: float) -> None:
    check_number("dropout", dropout)
    if not 0 <= dropout < 1:
        raise ValueError(f"dropout must be at least 0 and below 1, got {dropout}")


def check_choice(name: str, value: object, choices: Sequence[str]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}")


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    if x.dtype != torch.float64 and not x.is_meta and torch.is_autocast_enabled(x.device.type):
        return torch.get_autocast_dtype(x.device.type)
    return None


def compute_dtype(
    lead: str, x: Tensor, same: Mapping[str, Tensor | None], factors: Mapping[str, Tensor | None]
) -> torch.dtype:
    """That of autocast, or else of `x`, which `same` must share. Factors may be fp32 beside a half-precision `x`."""
    cast = autocast_dtype(x)
    for name, tensor in {**same, **factors}.items():
        if tensor is None or tensor.dtype == x.dtype or (cast is not None and tensor.dtype != torch.float64):
            continue
        if not (name in factors and x.dtype in HALVES and tensor.dtype == torch.float32):
            raise TypeError(f"{name} has dtype {tensor.dtype}, but {lead} has {x.dtype}")
    return x.dtype if cast is None else cast
