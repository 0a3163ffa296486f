"""The shortcut for a few rows without gradients, such as a decoded token, for which a node takes too long."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .. import backends, routes
from ..calls import Backend
from ..calls.linear import Prepared
from ..executor import needs_plain_ops


def is_inference_on_cpu(x: Tensor) -> bool:
    return not torch.is_grad_enabled() and x.is_cpu and not torch.compiler.is_compiling()


def backend_at_once(x: Tensor) -> Backend | None:
    """The one whose `linear_at_once` may take this input. `explain` is told of the same back end by a node."""
    if not is_inference_on_cpu(x) or needs_plain_ops() or routes.listener.routes is not None:
        return None
    backend = backends.load(backends.choose("linear", None, x.device, x.dtype))
    return backend if x.dim() > 0 and 0 < x.numel() <= backend.rows_at_once * x.shape[-1] else None


class KeptCall:
    """A layer's prepared call, from one token to the next. It reads the layer's tensors where they lie, so it sees
    whatever is written into them. A copy of it is empty.
    """

    __slots__ = ("kept",)

    def __init__(self) -> None:
        self.kept: tuple[object, Callable[[Tensor], Tensor] | None, Sequence[Tensor]] = None, None, ()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return KeptCall, ()

    def get(self, key: object) -> Callable[[Tensor], Tensor] | None:
        kept = self.kept
        return kept[1] if kept[0] == key else None

    def keep(self, key: object, prepared: Prepared, small: Sequence[Tensor], frozen: Sequence[Tensor]) -> None:
        """`key` has the addresses of both kinds of tensor, and all that tells the layout of the frozen ones.

        The small ones' memory is held, so that nothing of another shape or dtype can come to lie there. A call that
        reads anything else, such as a core that its format has computed, would go stale, and is not kept.
        """
        if set(map(Tensor.data_ptr, prepared.reads)) <= set(map(Tensor.data_ptr, (*small, *frozen))):
            self.kept = key, prepared.call, [tensor.detach() for tensor in small]
