"""What `pyfact info` prints."""

import contextlib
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


def _take_a_checked_step(device: torch.device) -> None:
    """So that there is a result before the first run, too. The check draws its own values."""
    shapes = (32, 64), (64, 16), (1, 1, 16, 16), (64, 16)
    x, u, core, v = (torch.zeros(shape, device=device, dtype=torch.bfloat16, requires_grad=True) for shape in shapes)
    with torch.enable_grad(), contextlib.suppress(BackendUnavailable):
        y = ops.tt_linear(x, x.new_zeros(64, 64), None, u, core, v, backend="triton")
        y.backward(torch.zeros_like(y))


def _self_check_lines(device: torch.device) -> list[str]:
    from .backends.triton.self_check import is_on
    from .backends.triton.self_check.ledger import ledger_of

    if not is_on():
        return ["off; PYFACT_SELF_CHECK=1 switches it on"]
    _take_a_checked_step(device)
    ledger = ledger_of(device)
    if ledger.failure is not None:
        return [f"FAILED; {ledger.failure}"]
    earlier = dict.fromkeys(why for variant, why in ledger.failed_before.items() if variant not in ledger.passed)
    passes = f"passed for {len(ledger.passed)} variants of kernels so far, listed in {ledger.file}"
    return [*(f"FAILED in an earlier run; {why}" for why in earlier), passes]


def _device_lines(device: torch.device) -> list[str]:
    if device.type == "cuda":
        winners = len(tuning.stored_table(tuning.table_name(device)))
        lines = [f"{device}: {torch.cuda.get_device_name(device)}, {winners} tuned shapes"]
    else:
        lines = [f"cpu: {platform.machine()}, {torch.get_num_threads()} threads"]
    if not why_not("triton", device, torch.float32):
        lines += [f"  self-check: {line}" for line in _self_check_lines(device)]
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
