"""Every kernel is launched through here, so that a recording of the host's work misses none."""

import threading
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:  # `pyfact info` reads the tuning tables without Triton
    from triton.runtime import KernelInterface


class Launch(NamedTuple):
    kernel: "KernelInterface"
    programs: int
    arguments: tuple[object, ...]
    constants: Mapping[str, object]

    def run(self) -> Hashable:
        """Returns the compiled kernel that ran, or None in the interpreter."""
        return self.kernel[(self.programs,)](*self.arguments, **self.constants)


class _Route(threading.local):
    def __init__(self) -> None:
        self.send: Callable[[Launch], Hashable] = Launch.run
        self.planned_rows: int | None = None


route = _Route()


@contextmanager
def sending_to(send: Callable[[Launch], Hashable], planned_rows: int | None = None) -> Iterator[None]:
    before = vars(route).copy()
    route.send = send
    route.planned_rows = planned_rows
    try:
        yield
    finally:
        vars(route).update(before)


def planned_rows(rows: int) -> int:
    """The row count by which to choose tiles and strategies. The self-check runs a large call's kernels on few rows."""
    return rows if route.planned_rows is None else route.planned_rows


def launch(kernel: "KernelInterface", programs: int, *arguments: object, **constants: object) -> None:
    """Tensors go in `arguments`, alone or in tuples. The grid has one axis, the only one that may be long."""
    if programs:
        route.send(Launch(kernel, programs, arguments, constants))
