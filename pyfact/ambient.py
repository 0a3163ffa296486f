"""What a forward pass depends on beside its arguments: the adapter's switch, and the thread's back end."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass


@dataclass
class Switch:
    """Shared by all the layers of one adapter."""

    on: bool = True


class _Pinned(threading.local):
    def __init__(self) -> None:
        self.name: str | None = None


_pinned = _Pinned()


def pinned_backend() -> str | None:
    return _pinned.name


@contextmanager
def pinning_backend(name: str) -> Iterator[None]:
    previous, _pinned.name = _pinned.name, name
    try:
        yield
    finally:
        _pinned.name = previous
