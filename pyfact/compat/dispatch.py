"""torch's dispatcher: watching its ops, and repeating them cheaply."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._C._dynamo import guards
from torch._ops import OpOverload
from torch.utils._mode_utils import no_dispatch as without_dispatch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes as without_modes

__all__ = ["OpOverload", "TorchDispatchMode", "without_dispatch", "without_modes"]

UNSAFE_VIEW = "_unsafe_view"  # a view that does not say so
TO_COPY = "_to_copy"  # what a cast or a move comes down to
COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
# What Inductor's own generated code calls, at a third of the cost of `empty_strided` and `as_strided`.
ALLOCATE = {"cpu": guards._empty_strided_cpu, "cuda": guards._empty_strided_cuda}  # type: ignore[attr-defined]
REINTERPRET = guards._reinterpret_tensor  # type: ignore[attr-defined]


def decomposed(op: OpOverload, /, *args: object, **kwargs: object) -> Any:
    """Runs the ops that a composite one is made of."""
    return op._op_dk(COMPOSITE, *args, **kwargs)


def is_mutable(op: OpOverload) -> bool:
    return op._schema.is_mutable


def written_by(op: OpOverload, args: Sequence[object], kwargs: Mapping[str, object]) -> list[object]:
    """The arguments that this call changes in place, each tensor of a list on its own."""
    given = dict(zip([argument.name for argument in op._schema.arguments], args, strict=False)) | dict(kwargs)
    written = [given.get(each.name) for each in op._schema.arguments if each.alias_info and each.alias_info.is_write]
    return [entry for value in written for entry in (value if isinstance(value, list | tuple) else [value])]


def bare(op: OpOverload) -> Callable[..., Any]:
    """The same op without its Python wrapper."""
    return op._op


def is_dispatch_watched() -> bool:
    """Whether a dispatch mode or a profiler would see an op."""
    return torch._C._len_torch_dispatch_stack() > 0 or torch._C._autograd._profiler_enabled()
