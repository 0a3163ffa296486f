"""The choice between back ends, with the reason whenever one declines a call.

A back end is a module here with `why_not(variant, device, dtype)` and `create(variant)`, and a line in VARIANTS.
"""

import functools
import importlib
import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ..ambient import pinned_backend, pinning_backend
from .calls import Backend

VARIANTS = {
    "auto": (),
    "reference": (),
    "triton": ("fused", "cublas"),
    "cpp": ("portable", "avx2", "avx512", "avx512_bf16", "amx", "library"),
}


class BackendUnavailable(RuntimeError):
    """A back end was asked for by name and cannot serve the call."""


def _parse(name: str, source: str = "backend") -> tuple[str, str]:
    family, _, variant = name.partition(":") if isinstance(name, str) else ("", "", "")
    if family not in VARIANTS or (variant and variant not in VARIANTS[family]):
        pinned = [f"{known}:{option}" for known, options in VARIANTS.items() for option in options]
        raise ValueError(f"{source} must be one of {', '.join([*VARIANTS, *pinned])}; got {name!r}")
    return family, variant


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Runs this thread's ops on "auto", "triton", "cpp" or "reference". A backward pass follows its forward pass."""
    _parse(name)
    with pinning_backend(name):
        yield


@functools.cache
def why_not(name: str, device: torch.device, dtype: torch.dtype) -> str | None:
    """Why a back end cannot serve such tensors; None if it can."""
    family, variant = _parse(name)
    if family == "auto":
        return None
    try:
        module = importlib.import_module(f"{__name__}.{family}")
    except ImportError as error:
        return f"Triton cannot be imported ({error})" if family == "triton" else str(error)
    return module.why_not(variant, device, dtype)


@functools.cache
def load(name: str) -> Backend:
    family, variant = _parse(name)
    return importlib.import_module(f"{__name__}.{family}").create(variant)


def _automatic(op: str, device: torch.device, dtype: torch.dtype) -> str:
    fused = "cpp" if device.type == "cpu" else "triton"
    # The adapter's GEMMs are Triton's own, and in fp32 those run without tensor cores.
    if fused == "triton" and op == "uniadapter" and dtype == torch.float32:
        return "reference"
    return "reference" if why_not(fused, device, dtype) else fused


@torch.compiler.assume_constant_result
def _resolve(op: str, name: str | None, device: torch.device, dtype: torch.dtype) -> tuple[str, str]:
    if name is None:
        name = os.environ.get("PYFACT_BACKEND", "").strip() or "auto"
        _parse(name, "PYFACT_BACKEND")
    if _parse(name)[0] == "auto":
        return _automatic(op, device, dtype), ""
    return name, why_not(name, device, dtype) or ""


def choose(op: str, requested: str | None, device: torch.device, dtype: torch.dtype) -> str:
    """The back end for one call: the one requested, else that of `use_backend`, else PYFACT_BACKEND, else auto."""
    name, reason = _resolve(op, pinned_backend() if requested is None else requested, device, dtype)
    if reason:
        raise BackendUnavailable(f"the {name} back end cannot run {op}: {reason}")
    return name
