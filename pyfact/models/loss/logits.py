"""Logits that are computed when they are read.

They stand below autograd, which so builds the graph that it always has. Casts, views, scales and a soft cap are noted
and not run. Any other op gets the values, and returns a plain tensor.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...compat.dispatch import COMPOSITE, TO_COPY, UNSAFE_VIEW, OpOverload, decomposed, without_dispatch, without_modes
from ...compat.torch import as_wrapper, without_subclass_functions
from ...compat.trees import tree_leaves, tree_map_only
from .fused import fused_cross_entropy
from .pending import Formula, Geometry, HeadCall, Pending, Stage

aten = torch.ops.aten
_VIEWS = {
    aten.view.default,
    aten.slice.Tensor,
    aten.detach.default,
    aten.alias.default,
    getattr(aten, UNSAFE_VIEW).default,
}
_SCALINGS = {aten.mul.Tensor: 1, aten.div.Tensor: -1}  # the power of the number
_TANH = {torch.tanh, Tensor.tanh}
# By name, the calls that usually end in a noted op.
_NOTED = {"float", "to", "view", "reshape", "flatten", "contiguous", "clone", "detach", "mul", "div", "tanh"}
# They reach a tensor's memory without an op.
_DIRECT = {"numpy", "tolist", "data_ptr", "const_data_ptr", "storage", "untyped_storage", "share_memory_", "is_shared"}
_DIRECT |= {"__array__", "__dlpack__", "__repr__", "__format__", "__reduce_ex__", "__deepcopy__", "apply_", "map_"}


class Logits(Tensor):
    pending: Pending
    parent: "Logits | None"
    is_traced = False  # the compiler's, which only wrap their values

    @staticmethod
    def like(layout: Tensor, device: torch.device, pending: Pending, parent: "Logits | None") -> "Logits":
        with torch.inference_mode(pending.is_inference):
            logits = as_wrapper(Logits, *Geometry.of(layout), dtype=layout.dtype, device=device)
        logits.pending = pending
        logits.parent = parent
        return logits

    def read(self) -> Tensor:
        return self.pending.read().as_strided(*Geometry.of(self))

    @functools.cached_property
    def computed(self) -> Tensor:
        """What compiled code reads, when it is given these logits."""
        return self.read()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Logits({self.computed!r})" if self.is_traced else super().__repr__()

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["computed"], None

    @staticmethod
    def __tensor_unflatten__(inner: Mapping[str, Tensor], *_: object) -> "Logits":
        return _traced(inner["computed"])

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling() or any(each.is_traced for each in _logits_among(args, kwargs)):
            with without_subclass_functions():
                return func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        with without_subclass_functions(), ExitStack() as stack:
            if func is F.cross_entropy and (loss := fused_cross_entropy(*args, **kwargs)) is not None:
                return loss
            if name in _DIRECT:
                args = [_Read.apply(each) if isinstance(each, Logits) else each for each in args]
            elif func is torch.autograd.grad:
                for each in _logits_among(args, kwargs):
                    each.pending.head.is_differentiated = True
            elif name in _NOTED and all(each.pending.head.awaits_loss for each in _logits_among(args, kwargs)):
                stack.enter_context(without_modes())  # a mode would count work that is not done
                if func in _TANH:  # it saves its result, which the caller's hooks would read to store it
                    stack.enter_context(torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda saved: saved))
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: OpOverload, types: object, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if any(each.is_traced for each in _logits_among(args, kwargs)):
            args, kwargs = tree_map_only(Logits, lambda each: each.computed, (args, kwargs))
            result = op(*args, **kwargs)
            return tree_map_only(Tensor, _traced, result) if op.is_view else result
        if op.has_kernel_for_dispatch_key(COMPOSITE):  # in inference mode, nothing has taken it apart
            return decomposed(op, *args, **kwargs)
        if torch.Tag.inplace_view in op.tags:
            with without_dispatch():
                return op(*args, **kwargs)
        if args and isinstance(args[0], Logits) and (noted := _noted(op, args[0], args[1:], kwargs)) is not None:
            return noted
        for each in _logits_among(args, kwargs):
            each.pending.head.step_aside(f"the model reads its logits, with {op.overloadpacket.__name__}")
        args, kwargs = tree_map_only(Logits, Logits.read, (args, kwargs))
        return op(*args, **kwargs)  # for an op that writes in place, torch returns the caller's own tensor


def _traced(values: Tensor) -> Logits:
    layout = values.shape, values.stride(), values.storage_offset()
    logits = as_wrapper(Logits, *layout, dtype=values.dtype, device=values.device)
    logits.is_traced = True
    logits.computed = values
    return logits


def _logits_among(args: Sequence[object], kwargs: Mapping[str, object]) -> list[Logits]:
    return [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Logits)]


def _formula_after(op: OpOverload, logits: Logits, rest: Sequence[Any], kwargs: Mapping[str, Any]) -> Formula | None:
    """None unless the op makes a contiguous array that the fused loss can stand for."""
    formula = logits.pending.formula
    order = kwargs.get("memory_format") or torch.preserve_format
    if not (order == torch.contiguous_format or (order == torch.preserve_format and logits.is_contiguous())):
        return None
    if op is aten.clone.default:
        return formula
    if op.overloadpacket.__name__ == TO_COPY:
        stays = kwargs.get("device", logits.device) == logits.device and not kwargs.get("pin_memory")
        return formula if stays and kwargs.get("dtype", logits.dtype).is_floating_point else None
    if op in _SCALINGS and isinstance(rest[0], int | float) and rest[0] != 0:
        return formula.times(rest[0] ** _SCALINGS[op])
    if op is aten.tanh.default and formula.cap is None:
        return Formula(formula.scale, 1.0)
    return None


def _noted(op: OpOverload, logits: Logits, rest: Sequence[Any], kwargs: Mapping[str, Any]) -> Logits | None:
    pending = logits.pending
    view = Geometry.of(logits)
    if pending.values is not None:
        return None
    if op in _VIEWS:
        layout = torch.empty(0, dtype=logits.dtype, device="meta").as_strided(*view)
        return Logits.like(op(layout, *rest, **kwargs), logits.device, pending, logits)
    formula = _formula_after(op, logits, rest, kwargs)
    if formula is None or not view.has_whole_rows(len(pending.head.weight)):
        return None
    stage = Stage(view, lambda values: op(values, *rest, **kwargs))
    layout = torch.empty(view.shape, dtype=kwargs.get("dtype", logits.dtype), device="meta")
    return Logits.like(layout, logits.device, Pending(pending.head, (*pending.stages, stage), formula), logits)


class _Read(torch.autograd.Function):
    """The values as a plain tensor, which needs a gradient if the logits do."""

    @staticmethod
    def forward(ctx: Any, logits: Logits) -> Tensor:
        logits.pending.head.step_aside("the model reads its logits")
        return logits.read().detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


class _Head(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, head: HeadCall, ids: Tensor | None, rows: Tensor | None) -> Logits:
        ctx.set_materialize_grads(False)  # the fused loss sends nothing this way
        ctx.save_for_backward(head.weight, ids, rows, None if rows is None else x)
        with without_modes():
            layout = torch.empty((*x.shape[:-1], len(head.weight)), dtype=head.dtype, device="meta")
            return Logits.like(layout, x.device, Pending(head, (), Formula()), None)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None, None, Tensor | None]:
        if grad is None:
            return None, None, None, None
        weight, ids, rows, x = ctx.saved_tensors
        if rows is None:
            return grad @ weight.to(grad.dtype), None, None, None
        of_rows = grad[..., ids]
        dx = grad.index_fill(-1, ids, 0) @ weight.to(grad.dtype) + of_rows @ rows.to(grad.dtype)
        return dx, None, None, of_rows.reshape(-1, len(ids)).T @ x.to(grad.dtype).reshape(-1, x.shape[-1])


def unread_logits(head: HeadCall) -> Tensor:
    table = head.table
    return _Head.apply(head.x, head, *((None, None) if table is None else (table.ids, table.rows)))
