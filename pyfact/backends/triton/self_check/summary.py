"""What `pyfact info` says of the self-check."""

import contextlib

import torch

from .... import ops
from ... import BackendUnavailable
from . import is_on
from .ledger import ledger_of


def _take_a_step(device: torch.device) -> None:
    """So that there is a result before the first run, too. The check draws its own values."""
    shapes = {"x": (32, 64), "u": (64, 16), "core": (1, 1, 16, 16), "v": (64, 16)}
    trained = {name: torch.zeros(shape, device=device, dtype=torch.bfloat16) for name, shape in shapes.items()}
    weight = trained["x"].new_zeros(64, 64)
    with torch.enable_grad(), contextlib.suppress(BackendUnavailable):
        y = ops.tt_linear(
            weight=weight, bias=None, backend="triton", **{name: t.requires_grad_() for name, t in trained.items()}
        )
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
