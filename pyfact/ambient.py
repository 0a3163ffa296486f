"""What a forward pass depends on beside its arguments: the adapter's switch, and the thread's back end.

An activation checkpoint runs its function again in the backward pass, when either may have changed, and on CUDA on
another thread. There both read as they did in the first run.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Generic, TypeVar, cast

import torch

from .compat import recomputation

T = TypeVar("T")


class _Setting(Generic[T]):
    """A checkpoint without a note of the setting began with the `usual` value."""

    usual: T
    latest: T  # outside any recomputation
    was_ever_set = False

    def get(self) -> T:
        if torch.compiler.is_compiling() or not self.was_ever_set:
            return self.latest
        notes = recomputation.being_recomputed()
        value = self.latest if notes is None else cast(T, notes.get(self, self.usual))
        if value != self.usual:
            self._note(value)
        return value

    def set(self, value: T) -> None:
        if torch.compiler.is_compiling():
            self.latest = value
            return
        self._note(self.get())  # a checkpoint whose own function sets it must begin again with the value before
        self.was_ever_set = True
        notes = recomputation.being_recomputed()
        if notes is None:
            self.latest = value
        else:
            notes[self] = value

    def _note(self, value: T) -> None:
        for notes in recomputation.in_first_run():
            notes.setdefault(self, value)


class Switch(_Setting[bool]):
    """Shared by all the layers of one adapter."""

    usual = True

    def __init__(self, on: bool = True) -> None:
        self.latest = on
        self.was_ever_set = not on

    @property
    def on(self) -> bool:
        return self.get()

    @on.setter
    def on(self, value: bool) -> None:
        self.set(value)

    def refuse_other_state(self, module: torch.nn.Module, _: object) -> None:
        """A pre-hook, for a module that `disable_adapter` swaps or changes: no recomputation gets the old one back."""
        if self.on != self.latest:
            raise RuntimeError(
                f"a checkpoint recomputes {type(module).__name__} after disable_adapter has swapped the task head. "
                "Leave the head out of the checkpoint, or call backward() on the same side of disable_adapter as the "
                "forward pass."
            )


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.name: str | None = None


class _PinnedBackend(_Setting[str | None]):
    usual = None

    def __init__(self) -> None:
        self.per_thread = _PerThread()

    @property
    def latest(self) -> str | None:
        return self.per_thread.name

    @latest.setter
    def latest(self, name: str | None) -> None:
        self.per_thread.name = name


_pinned = _PinnedBackend()


def pinned_backend() -> str | None:
    return _pinned.get()


@contextmanager
def pinning_backend(name: str) -> Iterator[None]:
    previous = _pinned.get()
    _pinned.set(name)
    try:
        yield
    finally:
        _pinned.set(previous)
