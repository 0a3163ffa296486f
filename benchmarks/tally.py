"""Counts what a GPU would be asked to do, without one and without computing anything.

A launch is a Triton kernel, or a torch op that computes something. It is charged once for each array that it reads and
each that it writes, so the bytes are those moved if no cache held anything between launches.
Triton must be in its interpreter.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from triton.runtime.interpreter import InterpretedFunction

_NO_KERNEL = ("empty", "new_empty", "_unsafe_view", "promote_types")
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


class Counted(NamedTuple):
    name: str
    bytes: int
    is_triton: bool = False


def _bytes(*values: object) -> int:
    return sum(leaf.nbytes for leaf in tree_leaves(values) if isinstance(leaf, Tensor))


def _unwritten(values: object, device: str) -> object:
    return tree_map_only(
        Tensor, lambda t: torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device=device), values
    )


class _Tally(TorchDispatchMode):
    """Ops give only their results' shapes. One that needs a value raises, as it would in a CUDA graph's capture."""

    def __init__(self, counted: list[Counted]) -> None:
        super().__init__()
        self.counted = counted

    def __torch_dispatch__(
        self, op: OpOverload, types: object, args: Sequence[object] = (), kwargs: Mapping[str, object] | None = None
    ) -> object:
        kwargs, name = kwargs or {}, op.overloadpacket.__name__
        if op.namespace == "pyfact":
            with self:
                return op.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), *args, **kwargs)
        if op.has_kernel_for_dispatch_key(_COMPOSITE):
            with self:
                return op._op_dk(_COMPOSITE, *args, **kwargs)
        if op.namespace != "aten" or op.is_view or name.startswith(_NO_KERNEL):
            return op(*args, **kwargs)
        on_meta = {"device": "meta"} if "device" in kwargs else {}
        result = op(*_unwritten(args, "meta"), **_unwritten(kwargs, "meta") | on_meta)
        self.counted.append(Counted(name, _bytes(args, kwargs, result)))
        return args[0] if op._schema.is_mutable else _unwritten(result, "cpu")


@contextmanager
def idle_kernels(note: Callable[[str, Sequence[object]], object]) -> Iterator[None]:
    """Triton's launches do nothing, but give `note` their names and arguments."""
    with patch.object(InterpretedFunction, "run", lambda kernel, *args, **_: note(kernel.fn.__name__, args)):
        yield


def tally(work: Callable[[], object]) -> list[Counted]:
    counted: list[Counted] = []

    def note(name: str, args: Sequence[object]) -> None:
        counted.append(Counted(name.removesuffix("_kernel"), _bytes(args), is_triton=True))

    with idle_kernels(note), _Tally(counted):
        work()
    return counted
