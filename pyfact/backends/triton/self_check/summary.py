"""What `pyfact info` says of the self-check."""

import contextlib

import torch

from .... import ops
from ... import BackendUnavailable
from . import is_on
from .ledger import ledger_of


def _take_a_step(device: torch.device) -> None:
    """So that there is a result before the first run, too. The check draws its own values."""
    shapes = (32, 64), (64, 16), (1, 1, 16, 16), (64, 16)
    x, u, core, v = (torch.zeros(shape, device=device, dtype=torch.bfloat16, requires_grad=True) for shape in shapes)
    with torch.enable_grad(), contextlib.suppress(BackendUnavailable):
        y = ops.tt_linear(x, x.new_zeros(64, 64), None, u, core, v, backend="triton")
        y.backward(torch.zeros_like(y))


def summary(device: torch.device) -> list[str]:
    if not is_on():
        return ["off; PYFACT_SELF_CHECK=1 switches it on"]
    _take_a_step(device)
    ledger = ledger_of(device)
    if ledger.failure is not None:
        return [f"FAILED; {ledger.failure}"]
    earlier = dict.fromkeys(why for variant, why in ledger.failed_before.items() if variant not in ledger.passed)
    passes = f"passed for {len(ledger.passed)} variants of kernels so far, listed in {ledger.file}"
    return [*(f"FAILED in an earlier run; {why}" for why in earlier), passes]
