"""The choice between back ends, with the reason whenever one declines a call.

A back end is a package here with `why_not(variant, device, dtype)` and `create(variant)`, and a line in VARIANTS.
It has a file for each op for which it has a kernel.
"""

import functools
import importlib
import importlib.util
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ..ambient import pinned_backend, pinning_backend
from ..calls import OPS, Backend

VARIANTS = {
    "auto": (),
    "reference": (),
    "triton": ("fused", "cublas"),
    "cpp": ("portable", "avx2", "avx512", "avx512_vnni", "avx512_bf16", "amx", "library"),
}


class BackendUnavailable(RuntimeError):
    """A back end was asked for by name and cannot serve the call."""


class Fault(str):
    """A reason why a back end cannot serve a device that it is made for. `auto` does not pass over one in silence."""


# A plan names its back end, but not who chose it. So the latest choice of Triton for a device stands for all.
_triton_was_named: dict[torch.device, bool] = {}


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


@functools.cache
def what_runs_where(name: str) -> dict[str, str]:
    """For each op, the back end whose code runs it when this one is chosen: itself, or else the reference."""
    family = _parse(name)[0]
    has_kernel = [family != "reference" and importlib.util.find_spec(f"{__name__}.{family}.{op}") for op in OPS]
    return {op: name if found else "reference" for op, found in zip(OPS, has_kernel, strict=True)}


@functools.cache
def _warn_once(name: str, device: torch.device, fault: Fault) -> None:
    warnings.warn(f"pyfact takes the slower reference back end on {device}, and not {name}: {fault}", stacklevel=1)


def is_named(device: torch.device) -> bool:
    """Whether Triton runs on this device because it was asked for, and not by `auto`."""
    return _triton_was_named.get(device, True)


def step_aside(device: torch.device, fault: Fault) -> None:
    """For a call that was given to Triton before the fault showed. If this returns, the reference is to serve it."""
    if is_named(device):
        raise BackendUnavailable(f"the triton back end cannot run on {device}: {fault}")
    _warn_once("triton", device, fault)


def _fused_for(device: torch.device) -> str:
    return "cpp" if device.type == "cpu" else "triton"


def _automatic(op: str, device: torch.device, dtype: torch.dtype) -> str:
    fused = _fused_for(device)
    # The adapter's GEMMs are Triton's own, and in fp32 those run without tensor cores.
    if fused == "triton" and op == "uniadapter" and dtype == torch.float32:
        return "reference"
    if fused == "triton":
        _triton_was_named[device] = False
    reason = why_not(fused, device, dtype)
    if isinstance(reason, Fault):
        _warn_once(fused, device, reason)
    return "reference" if reason else fused


@torch.compiler.assume_constant_result
def _resolve(op: str, name: str | None, device: torch.device, dtype: torch.dtype) -> tuple[str, str]:
    if name is None:
        name = os.environ.get("PYFACT_BACKEND", "").strip() or "auto"
        _parse(name, "PYFACT_BACKEND")
    family = _parse(name)[0]
    if family == "auto":
        return _automatic(op, device, dtype), ""
    if reason := why_not(name, device, dtype):
        return name, str(reason)  # the compiler takes no subclass for a constant
    if family == "triton":
        _triton_was_named[device] = True
    return name, ""


def choose(op: str, requested: str | None, device: torch.device, dtype: torch.dtype) -> str:
    """The back end for one call: the one requested, else that of `use_backend`, else PYFACT_BACKEND, else auto."""
    name, reason = _resolve(op, pinned_backend() if requested is None else requested, device, dtype)
    if reason:
        raise BackendUnavailable(f"the {name} back end cannot run {op}: {reason}")
    return name
