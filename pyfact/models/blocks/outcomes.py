"""What each block did, for `explain`."""

import threading
from typing import NamedTuple

import torch
from torch import nn


class Outcome(NamedTuple):
    backend: str | None
    reason: str | None  # None if the block ran fused


class _Listener(threading.local):
    def __init__(self) -> None:
        self.outcomes: dict[nn.Module, list[Outcome]] | None = None


listener = _Listener()  # `explain` listens here


def is_listened_to() -> bool:
    return not torch.compiler.is_compiling() and listener.outcomes is not None


def note(block: nn.Module, backend: str | None, reason: str | None) -> None:
    """Called as a block starts to run."""
    if not torch.compiler.is_compiling() and listener.outcomes is not None:
        listener.outcomes.setdefault(block, []).append(Outcome(backend, reason))
