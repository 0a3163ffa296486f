"""What the self-check has found on one device. Passes are kept on disk, for later processes."""

import ctypes
import hashlib
from collections.abc import Hashable, Sequence
from contextlib import suppress
from pathlib import Path

import torch
import triton
from torch import Tensor

from .... import backends
from ....calls import Work
from ....compat.triton import get_cache_invalidating_env_vars
from ....kernels import tuning
from ....kernels.primitives import INTERPRETED
from ....kernels.variants import Unchecked, Variant
from ..replay import Recording
from .trial import Verdict, judge_replay

SOURCES = Path(tuning.__file__).parent, Path(backends.__file__).parent
DRIVER_BUILD = Path("/proc/driver/nvidia/version")  # WSL has none


def _card_and_driver(device: torch.device) -> tuple[object, ...]:
    if device.type != "cuda":
        return ()
    card = torch.cuda.get_device_properties(device)
    interface = ctypes.c_int()
    ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(interface))
    build = DRIVER_BUILD.read_text() if DRIVER_BUILD.exists() else ""
    return card.name, card.major, card.minor, str(card.uuid), interface.value, build


def _setting(device: torch.device) -> str:
    """A digest of all that a pass depends on, but for the variant."""
    sources = [file.read_bytes() for folder in SOURCES for file in sorted(folder.rglob("*.py"))]
    compiler = triton.__version__, INTERPRETED.value, sorted(get_cache_invalidating_env_vars().items())
    parts = sources, compiler, torch.__version__, torch.version.cuda, _card_and_driver(device)
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:24]


def _lines(file: Path) -> list[str]:
    """A file that is missing or damaged only makes the checks run again."""
    try:
        return file.read_text(errors="replace").splitlines()
    except OSError:
        return []


class Ledger:
    """A failure holds for this process. It is written down only for `pyfact info`: the next process checks again."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.file = tuning.user_folder() / "self-check" / f"{_setting(device)}.tsv"
        self.failure: backends.Fault | None = None
        self.compiled: set[Hashable] = set()  # the passed variants that this process has launched, as Triton holds them
        self.passed: set[Variant] = set()
        self.failed_before: dict[Variant, str] = {}
        for line in _lines(self.file):
            match line.split("\t"):
                case [name, digest, "passed"]:
                    self.passed.add(Variant(name, digest))
                    self.failed_before.pop(Variant(name, digest), None)
                case [name, digest, "failed", failure]:
                    self.failed_before[Variant(name, digest)] = failure

    def is_capturing(self) -> bool:
        return self.device.type == "cuda" and torch.cuda.is_current_stream_capturing()

    def enter(self, verdict: Verdict) -> None:
        if verdict.flaw is None:
            self.passed.update(verdict.variants)
            self._append(verdict.variants, "passed")
            return
        # One of those that have passed before is the less likely cause.
        suspects = [variant for variant in verdict.variants if variant not in self.passed]
        names = " or ".join(dict.fromkeys(variant.name for variant in suspects))
        self.failure = backends.Fault(f"{names} failed the self-check: {' '.join(verdict.flaw.split())}")
        backends.why_not.cache_clear()
        self._append(suspects, f"failed\t{self.failure}")

    def _append(self, variants: Sequence[Variant], outcome: str) -> None:
        with suppress(OSError):  # without a folder to write in, each process checks for itself
            self.file.parent.mkdir(parents=True, exist_ok=True)
            with self.file.open("a", errors="replace") as file:
                file.write("".join(f"{name}\t{digest}\t{outcome}\n" for name, digest in variants))

    def replay(self, recording: Recording, work: Work, arguments: Sequence[Tensor | None]) -> list[Tensor]:
        """The first replay of these kernels and ops is compared with the work that it stands for."""
        if recording.variant in self.passed:
            return recording.replay(arguments)
        expected = work(arguments)
        if self.failure is None and not self.is_capturing():
            if verdict := judge_replay(recording, arguments, expected):
                self.enter(verdict)
            if self.failure is not None:
                raise Unchecked  # either of the two may be the wrong one
        return expected


ledgers: dict[torch.device, Ledger] = {}


def ledger_of(device: torch.device) -> Ledger:
    return ledgers.get(device) or ledgers.setdefault(device, Ledger(device))


def forget() -> None:
    """As if in a new process."""
    ledgers.clear()
    backends.why_not.cache_clear()
    backends._warn_once.cache_clear()
