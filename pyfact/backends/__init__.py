"""The choice between back ends, with the reason whenever one declines a call."""

import functools
import importlib
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import ModuleType
from typing import Any

import torch

VARIANTS = {"auto": (), "reference": (), "triton": ("fused", "cublas"), "cpp": ("portable", "avx2", "avx512")}
WIDENED = "reference:fp32"  # only `auto` takes it: half precision computed in fp32, then rounded
_MODULES = {"reference": "eager", "triton": "triton", "cpp": "cpp"}


class BackendUnavailable(RuntimeError):
    """A back end was asked for by name and cannot serve the call."""


class _Current(threading.local):
    def __init__(self) -> None:
        self.name: str | None = None


_current = _Current()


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
    previous, _current.name = _current.name, name
    try:
        yield
    finally:
        _current.name = previous


@functools.cache
def _load(family: str) -> ModuleType | ImportError:
    try:
        return importlib.import_module(f"{__name__}.{_MODULES[family]}")
    except ImportError as error:
        return error


def _why_not_cpp(variant: str, device: torch.device, dtype: torch.dtype) -> str | None:
    module = _load("cpp")
    if isinstance(module, ImportError):
        return f"the extension is not built ({module}); reinstall with a C++17 compiler that has OpenMP"
    if device.type != "cpu":
        return f"it takes CPU tensors, and these are on {device}"
    if dtype != torch.float32:
        return f"it computes in float32, and this call is in {dtype}"
    if variant and variant not in module.LEVELS:
        return f"this CPU has no {variant} (it has {', '.join(module.LEVELS)})"
    return None


def _why_not_triton(device: torch.device, dtype: torch.dtype) -> str | None:
    module = _load("triton")
    if isinstance(module, ImportError):
        return f"Triton cannot be imported ({module})"
    if dtype not in (torch.float32, torch.float16, torch.bfloat16):
        return f"it computes in float32, float16 or bfloat16, and this call is in {dtype}"
    if device.type == "cpu" and importlib.import_module("pyfact.kernels.primitives").INTERPRETED.value:
        return None
    if device.type != "cuda":
        return f"it takes CUDA tensors, or CPU tensors under TRITON_INTERPRET=1, and these are on {device}"
    if torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0):
        return "it needs an NVIDIA GPU of compute capability 8.0 or newer"
    return None


@functools.cache
def why_not(name: str, device: torch.device, dtype: torch.dtype) -> str | None:
    """Why a back end cannot serve such tensors; None if it can."""
    family, variant = _parse(name)
    if family == "cpp":
        return _why_not_cpp(variant, device, dtype)
    return _why_not_triton(device, dtype) if family == "triton" else None


@functools.cache
def _emulated_on_cpu(dtype: torch.dtype) -> bool:
    """Without native support, a half-precision GEMM takes up to a hundred times as long as one in fp32."""
    name = {torch.bfloat16: "bf16", torch.float16: "fp16"}.get(dtype)
    return name is not None and not (
        torch.backends.mkldnn.is_available() and getattr(torch.ops.mkldnn, f"_is_mkldnn_{name}_supported")()
    )


def _automatic(op: str, device: torch.device, dtype: torch.dtype) -> str:
    fused = "cpp" if device.type == "cpu" else "triton"
    # The adapter's GEMMs are Triton's own, and in fp32 those run without tensor cores.
    if fused == "triton" and op == "uniadapter" and dtype == torch.float32:
        return "reference"
    if fused == "cpp" and op != "pfa" and _emulated_on_cpu(dtype):
        return WIDENED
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
    name, reason = _resolve(op, _current.name if requested is None else requested, device, dtype)
    if reason:
        raise BackendUnavailable(f"the {name} back end cannot run {op}: {reason}")
    return name


def launch(name: str, launcher: str, device: torch.device, *args: Any) -> Any:
    """Runs one of a back end's launchers on the tensors' own device, with dtypes as they were given."""
    family, _, variant = name.partition(":")
    function: Callable[..., Any] = getattr(_load(family), launcher)
    if device.type == "cpu" and not torch.is_autocast_enabled("cpu"):
        return function(*args, variant)
    with ExitStack() as stack:
        if torch.is_autocast_enabled(device.type):
            stack.enter_context(torch.autocast(device.type, enabled=False))
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
        return function(*args, variant)
