"""Every kernel is launched through here, so that a recording of the host's work misses none."""

import threading
from collections.abc import Callable, Mapping
from typing import NamedTuple

from triton.runtime import KernelInterface


class Launch(NamedTuple):
    kernel: KernelInterface
    programs: int
    arguments: tuple[object, ...]
    constants: Mapping[str, object]

    def run(self) -> None:
        self.kernel[(self.programs,)](*self.arguments, **self.constants)


class _Route(threading.local):
    def __init__(self) -> None:
        self.send: Callable[[Launch], None] = Launch.run


route = _Route()


def launch(kernel: KernelInterface, programs: int, *arguments: object, **constants: object) -> None:
    """Tensors go in `arguments`, alone or in tuples. The grid has one axis, the only one that may be long."""
    if programs:
        route.send(Launch(kernel, programs, arguments, constants))
