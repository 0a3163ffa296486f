"""Arithmetic that every layer of the package shares."""

import torch


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def sum_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which values of `dtype` are summed."""
    return torch.float64 if dtype == torch.float64 else torch.float32
