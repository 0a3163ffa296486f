"""What `pyfact info` prints."""

import importlib.metadata
import platform
import warnings

import torch

from . import ops
from ._version import __version__
from .backends import BackendUnavailable, choose, what_runs_where, why_not
from .kernels import tuning


def versions() -> dict[str, str]:
    found = {"pyfact": __version__, "python": platform.python_version(), "torch": torch.__version__}
    for package in ("triton", "transformers"):
        found[package] = next((d.version for d in importlib.metadata.distributions(name=package)), "not installed")
    return found


def _cpp_lines() -> list[str]:
    from .backends.cpp.gemm import LEVELS, own_gemm_is_faster

    gemms = [
        f"{'its own' if own_gemm_is_faster(dtype) else 'the library'} GEMM for {name}"
        for name, dtype in (("float32", torch.float32), ("bfloat16", torch.bfloat16))
    ]
    return [f"  cpp uses {LEVELS[-1]}; this CPU can run {', '.join(LEVELS)}", f"  cpp takes {' and '.join(gemms)}"]


def _device_lines(device: torch.device) -> list[str]:
    if device.type == "cuda":
        winners = len(tuning.stored_table(tuning.table_name(device)))
        lines = [f"{device}: {torch.cuda.get_device_name(device)}, {winners} tuned shapes"]
    else:
        lines = [f"cpu: {platform.machine()}, {torch.get_num_threads()} threads"]
    if not why_not("triton", device, torch.float32):
        from .backends.triton.self_check.summary import summary

        lines += [f"  self-check: {line}" for line in summary(device)]
    for dtype in (torch.float32, torch.bfloat16):
        taken: dict[str, list[str]] = {}
        for op in ops.__all__:
            try:
                taken.setdefault(choose(op, None, device, dtype), []).append(op)
            except BackendUnavailable:
                taken.setdefault("none, as PYFACT_BACKEND cannot serve", []).append(op)
        lines += [
            f"  {str(dtype).removeprefix('torch.')}: {name} for {', '.join(names)}" for name, names in taken.items()
        ]
    for name in ("cpp", "triton"):
        if reason := why_not(name, device, torch.float32):
            lines.append(f"  {name} is not available: {reason}")
            continue
        kernels = [op for op, backend in what_runs_where(name).items() if backend == name]
        others = [op for op, backend in what_runs_where(name).items() if backend != name]
        lines.append(f"  {name} has kernels for {', '.join(kernels)}; plain torch runs its {', '.join(others)}")
        if name == "cpp":
            lines += _cpp_lines()
    return lines


def report() -> str:
    devices = [torch.device("cpu"), *(torch.device("cuda", index) for index in range(torch.cuda.device_count()))]
    heading = ", ".join(f"{name} {version}" for name, version in versions().items())
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "pyfact takes the slower")  # the report says so itself
        return "\n".join([heading, *(line for device in devices for line in _device_lines(device))])
