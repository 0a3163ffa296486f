"""What the ops share: their registration with torch, and second derivatives."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map, tree_map_only

from ..backends import WIDENED

_library = torch.library.Library("pyfact", "DEF")


def register(schema: str, kernel: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """A plain op inside an autograd.Function costs a third of what `custom_op` does per call."""

    def run(*args: Any) -> Any:
        if args[-1] != WIDENED:
            return kernel(*args)
        wide = tree_map_only(Tensor, lambda t: t.float() if t.is_floating_point() else t, args[:-1])
        return tree_map(lambda out, result: out.copy_(result), fake(*args), kernel(*wide, "reference"))

    name = _library.define(schema)
    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"pyfact::{name}", fake, lib=_library)
    return getattr(torch.ops.pyfact, name).default


def dense(tensor: Any) -> Any:
    return None if tensor is None else tensor.contiguous()


def as_rows(tensor: Any, dtype: torch.dtype | None = None) -> Any:
    """[rows, width], in `dtype` if given. Calls that would change nothing are skipped: small layers notice them."""
    return cast(tensor if tensor is None or tensor.dim() == 2 else tensor.reshape(-1, tensor.shape[-1]), dtype)


def like_rows_of(x: Tensor, y: Tensor) -> Tensor:
    """Undoes `as_rows`."""
    return y if x.dim() == 2 else y.view(*x.shape[:-1], y.shape[1])


def cast(tensor: Any, dtype: torch.dtype | None) -> Any:
    return tensor if tensor is None or dtype is None or tensor.dtype == dtype else tensor.to(dtype)


def present(grads: Sequence[Tensor | None]) -> list[Tensor]:
    """An op returns just the gradients that were asked for; `spread` puts them back in place."""
    return [grad.contiguous() for grad in grads if grad is not None]


def fake_grads(tensors: Sequence[Tensor | None], needs: Sequence[bool]) -> list[Tensor]:
    return [t.new_empty(t.shape) for t, need in zip(tensors, needs, strict=True) if need and t is not None]


def spread(grads: Sequence[Tensor], needs: Sequence[bool]) -> list[Tensor | None]:
    remaining = list(grads)
    return [remaining.pop(0) if need else None for need in needs]


def differentiable_grads(
    forward: Callable[..., Sequence[Tensor]],
    inputs: Sequence[Tensor | None],
    needs: Sequence[bool],
    upstream: Sequence[Tensor],
) -> list[Tensor | None]:
    """Gradients that can be differentiated again, for `create_graph=True`, through the eager forward."""
    # Aliases keep out the paths by which one input depends on another, such as x on a shared factor.
    aliases = [t if t is None else t.view_as(t) for t in inputs]
    wanted = [t for t, need in zip(aliases, needs, strict=True) if need and t is not None]
    if not wanted:
        return [None] * len(inputs)
    with torch.autocast(upstream[0].device.type, enabled=False):
        pairs = [(y, dy) for y, dy in zip(forward(*aliases), upstream, strict=True) if y.requires_grad]
        outputs, grads = zip(*pairs, strict=True)
        return spread(torch.autograd.grad(outputs, wanted, grads, create_graph=True, materialize_grads=True), needs)
