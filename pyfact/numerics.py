"""Arithmetic that every layer of the package shares."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

HALVES = (torch.float16, torch.bfloat16)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def sum_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which values of `dtype` are summed."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def without_autocast(device: torch.device) -> AbstractContextManager[object]:
    return nullcontext() if device.type == "meta" else torch.autocast(device.type, enabled=False)


def round_at_random(exact: Tensor, dtype: torch.dtype, seed: int) -> Tensor:
    """To one of each entry's two neighbours in `dtype`, the nearer the likelier, so that small changes are kept on
    average. Rounding to the nearest would drop every change of less than half a spacing."""
    nearest = exact.to(dtype)
    if dtype not in HALVES or exact.is_meta:
        return nearest
    error = exact - nearest
    other = nearest.nextafter(torch.full_like(nearest, torch.inf).copysign_(error))
    chance = error.div_(other.float().sub_(nearest))
    generator = torch.Generator(exact.device).manual_seed(seed)
    return torch.where(torch.rand(exact.shape, device=exact.device, generator=generator) < chance, other, nearest)
