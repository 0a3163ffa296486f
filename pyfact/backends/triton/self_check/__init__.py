"""The self-check: no result of a kernel's variant is used before that variant has matched the reference on the device.

It wraps the back end's calls, whatever they are, and watches what they launch. When a call meets a new variant, the
same call is tried on drawn operands (`trial.py`), and then made again.
"""

import functools
import inspect
import os
import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ....calls import Work
from ....compat.trees import tree_map_only
from ....kernels.launch import Launch, route
from ....kernels.primitives import INTERPRETED
from ....kernels.variants import Unchecked, variant_of
from ... import Fault, is_named, step_aside
from .ledger import Ledger, ledger_of, ledgers
from .trial import REFERENCE, try_variant, writes_in_place

if TYPE_CHECKING:
    from .. import Triton


def is_on() -> bool:
    setting = os.environ.get("PYFACT_SELF_CHECK", "").strip()
    if setting not in ("", "0", "1"):
        raise ValueError(f"PYFACT_SELF_CHECK must be 0 or 1; got {setting!r}")
    return setting == "1" if setting else not INTERPRETED.value


def failure_on(device: torch.device) -> Fault | None:
    return ledgers[device].failure if device in ledgers else None


def _device_of(arguments: Sequence[object]) -> torch.device:
    first = arguments[0]
    return first.device if isinstance(first, Tensor) else _device_of(first)  # type: ignore[arg-type]


def _watched(call: Callable[..., object], arguments: Sequence[object], ledger: Ledger, in_place: bool) -> object:
    """Makes the call, unless it meets a variant that has not passed."""
    send = route.send

    def require(launch: Launch) -> None:
        if (variant := variant_of(launch)) not in ledger.passed:
            raise Unchecked(variant)

    def ask_first(launch: Launch) -> None:
        """The call is made again after a check, so what it writes in place must wait. That is its last launch."""
        require(launch)
        send(launch)

    def ask_afterwards(launch: Launch) -> None:
        """Triton has then looked the variant up, which costs as much as the rest of a launch."""
        try:
            compiled = send(launch)
        except Exception:
            require(launch)  # a variant that does not compile or load fails its check
            raise
        if compiled not in ledger.compiled:
            require(launch)
            if compiled is not None:
                ledger.compiled.add(compiled)

    route.send = ask_first if in_place else ask_afterwards
    try:
        return call(*arguments)
    finally:
        route.send = send


class Checked:
    """A back end with the methods of the one that it wraps."""

    def __init__(self, backend: "Triton") -> None:
        self.backend = backend
        self.codecs = backend.codecs
        self.rows_at_once = backend.rows_at_once

    def __getattr__(self, method: str) -> Callable[..., object]:
        vars(self)[method] = call = functools.partial(self._call, method, writes_in_place(method))
        return call

    def run(self, key: Hashable, work: Work, arguments: Sequence[Tensor | None]) -> list[Tensor]:
        if not is_on():
            return self.backend.run(key, work, arguments)
        ledger = ledger_of(_device_of(arguments))
        if ledger.failure is None:
            try:
                return self.backend.run(key, work, arguments, ledger)
            except Unchecked:
                pass  # a recording or a replay was cut short
        return work(arguments)

    def _call(self, method: str, in_place: bool, *arguments: object, **named: object) -> object:
        call = getattr(self.backend, method)
        if named:
            arguments = inspect.signature(call).bind(*arguments, **named).args
        if not is_on():
            return call(*arguments)
        ledger = ledger_of(_device_of(arguments))
        while ledger.failure is None:
            try:
                return _watched(call, arguments, ledger, in_place)
            except Unchecked as met:
                if route.send is not Launch.run:  # the check must not become a part of a recording
                    raise
                (variant,) = met.args
            if ledger.is_capturing():
                return self._captured(method, arguments, ledger.device, variant.name)
            ledger.enter(try_variant(variant, call, method, arguments, ledger.device))
        step_aside(ledger.device, ledger.failure)
        return getattr(REFERENCE, method)(*arguments)

    def _captured(self, method: str, arguments: Sequence[object], device: torch.device, kernel: str) -> object:
        """A check waits for the device, which a capture forbids."""
        outcome = "it is captured unchecked" if is_named(device) else "the graph gets the slower reference"
        warnings.warn(
            f"{kernel} first runs inside a CUDA graph's capture, where pyfact cannot check it, so {outcome}. "
            "Run the step once before the capture.",
            stacklevel=1,
        )
        if is_named(device):
            return getattr(self.backend, method)(*arguments)
        # Kernels that have passed may read these results.
        return tree_map_only(Tensor, Tensor.contiguous, getattr(REFERENCE, method)(*arguments))
