"""A parameter with an adapter's change, as its module reads it. The usual products never build the changed tensor."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ..compat.trees import tree_map_only
from ..executor import needs_plain_ops
from ..numerics import without_autocast
from ..weights.base import StandIn, only_describes

_PRODUCTS = ("matmul", "mm", "bmm")
_GROUPED_PRODUCTS = ("grouped_mm", "grouped_mm_fallback")  # each run of rows has a matrix of its own
_EMBEDDING_OPTIONS = ("max_norm", "scale_grad_by_freq", "sparse")


class Changed(Protocol):
    @property
    def stored(self) -> Tensor: ...

    def dense(self) -> Tensor: ...

    def apply(self, name: str, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Tensor | None:
        """The result of a function that has this among its `args`, or None if that takes the dense tensor."""


class Overlaid(StandIn):
    changed: Changed
    built: dict[bool, Tensor]  # the dense tensor, with and without gradients

    @staticmethod
    def of(changed: Changed) -> "Overlaid":
        overlaid = torch.empty(0).as_subclass(Overlaid)
        overlaid.changed = changed
        overlaid.built = {}
        return overlaid

    def dense(self) -> Tensor:
        mode = torch.is_grad_enabled()
        if mode not in self.built:
            self.built[mode] = self.changed.dense()
        return self.built[mode]

    @classmethod
    def __torch_function__(
        cls, func: Any, types: object, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> object:
        kwargs = kwargs or {}
        if only_describes(func):
            args, kwargs = tree_map_only(Overlaid, lambda own: own.changed.stored, (args, kwargs))
            return func(*args, **kwargs)
        own = [argument.changed for argument in args if isinstance(argument, Overlaid)]
        if len(own) == 1:
            name = (func.__self__ if func.__name__ == "__get__" else func).__name__.strip("_")
            given = [own[0] if isinstance(argument, Overlaid) else argument for argument in args]
            if (result := own[0].apply(name, func, given, kwargs)) is not None:
                return result
        args, kwargs = tree_map_only(Overlaid, Overlaid.dense, (args, kwargs))
        return func(*args, **kwargs)


def _is_look_up(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    return name == "embedding" and len(args) == 2 and not any(map(kwargs.get, _EMBEDDING_OPTIONS))


def _bias_of(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Tensor | None:
    return args[2] if len(args) > 2 else kwargs.get("bias")


class WithRows(NamedTuple):
    """A table in which `rows` take the place of those at `ids`."""

    stored: Tensor
    ids: Tensor
    rows: Tensor

    def dense(self) -> Tensor:
        return self.stored.index_copy(0, self.ids, self.rows.to(self.stored.dtype))

    def apply(self, name: str, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Tensor | None:
        if len(args) < 2 or args[1] is not self:
            return None
        if _is_look_up(name, args, kwargs):
            return self._looked_up(args[0], kwargs.get("padding_idx"))
        return self.linear(args[0], _bias_of(args, kwargs)) if name == "linear" else None

    def _looked_up(self, tokens: Tensor, padding: int | None) -> Tensor:
        numbers = torch.arange(len(self.ids), device=self.ids.device)
        frozen = F.embedding(tokens, self.stored, padding)
        places = numbers.new_full((len(self.stored),), -1).index_copy_(0, self.ids, numbers)[tokens]
        trained = F.embedding(places.clamp(min=0), self.rows).to(frozen.dtype)
        if padding is not None:
            trained = trained.where((tokens != padding)[..., None], trained.detach())
        return trained.where((places >= 0)[..., None], frozen)

    def own_columns(self, x: Tensor, bias: Tensor | None) -> Tensor:
        return F.linear(x, self.rows.to(self.stored.dtype), None if bias is None else bias[self.ids])

    def linear(self, x: Tensor, bias: Tensor | None) -> Tensor:
        return F.linear(x, self.stored, bias).index_copy_(-1, self.ids, self.own_columns(x, bias))


def _summed(stored: Tensor, left: Tensor, right: Tensor, excess: Tensor | None) -> Tensor:
    with without_autocast(stored.device):
        total = stored + left @ right
        return (total if excess is None else total.addcmul(total, excess)).to(stored.dtype)


class LowRankSum:
    """(stored + left right) (1 + excess), of one matrix or of a stack. `excess` is one row or one column of each."""

    def __init__(self, stored: Tensor, left: Tensor, right: Tensor, excess: Tensor | None, dropout: float) -> None:
        self.stored = stored
        self.left = left
        self.right = right
        self.excess = excess
        self.dropout = dropout

    def dense(self) -> Tensor:
        parts = self.stored, self.left, self.right, self.excess
        if torch.compiler.is_compiling() and not needs_plain_ops():  # its backward pass then builds the sum again
            return checkpoint(_summed, *parts, use_reentrant=False)
        return _summed(*parts)

    def transposed(self) -> "LowRankSum":
        excess = None if self.excess is None else self.excess.mT
        return LowRankSum(self.stored.mT, self.right.mT, self.left.mT, excess, self.dropout)

    @functools.cached_property
    def _members(self) -> list[tuple[Tensor, ...]]:
        """One by one, each would have a gradient as large as the stack."""
        stacks = [self.left, self.right] + ([] if self.excess is None else [self.excess])
        return list(zip(*[stack.unbind() for stack in stacks], strict=True))

    def _picked(self, index: object) -> "LowRankSum | None":
        if isinstance(index, Tensor) and index.dim() == 1:
            excess = None if self.excess is None else self.excess[index]
            return LowRankSum(self.stored[index], self.left[index], self.right[index], excess, self.dropout)
        if type(index) is int or (isinstance(index, Tensor) and index.dim() == 0):
            left, right, *scaling = self._members[int(index)]
            return LowRankSum(self.stored[int(index)], left, right, scaling[0] if scaling else None, self.dropout)
        return None

    def _view(self, name: str, rest: Sequence[Any]) -> "LowRankSum | None":
        axes = self.stored.dim()
        if name == "getitem" and axes == 3:
            return self._picked(rest[0])
        if name == "float":
            return LowRankSum(self.stored.float(), self.left, self.right, self.excess, self.dropout)
        swaps_last = name == "transpose" and {axis % axes for axis in rest} == {axes - 2, axes - 1}
        return self.transposed() if swaps_last or name == "mT" or (name in ("T", "t") and axes == 2) else None

    def _times(self, first: Callable[[Tensor], Tensor], then: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        """x (W + L R) = x W + (x L) R, where `first` multiplies x by a matrix, and `then` anything else."""
        dtype = self.stored.dtype
        narrow = F.dropout(first(self.left.to(dtype)), self.dropout, self.dropout > 0)
        frozen = first(self.stored)
        return frozen + then(narrow, self.right.to(dtype)).to(frozen.dtype)

    def _scaled(self, y: Tensor, pick: Callable[[Tensor], Tensor]) -> Tensor:
        return y if self.excess is None else y + y * pick(self.excess).to(y.dtype)

    def _from_the_left(self, x: Tensor) -> Tensor | None:
        """x times this."""
        if x.dim() < 2 or not self._scales_columns:
            return None
        return self._scaled(self._times(x.matmul, torch.matmul), lambda excess: excess)

    @property
    def _scales_columns(self) -> bool:
        return self.excess is None or self.excess.shape[-2] == 1

    def _grouped(self, func: Any, x: Tensor, ends: Tensor) -> Tensor:
        def of_each_row(excess: Tensor) -> Tensor:
            groups = torch.bucketize(torch.arange(len(x), device=x.device), ends, right=True)
            return excess[:, 0][groups.clamp(max=len(ends) - 1)]

        product = functools.partial(func, offs=ends)
        return self._scaled(self._times(functools.partial(product, x), product), of_each_row)

    def apply(self, name: str, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Tensor | None:
        if args[0] is self and name in _PRODUCTS and not kwargs:
            y = self.transposed()._from_the_left(args[1].mT) if args[1].dim() > 1 else None
            return None if y is None else y.mT
        if args[0] is self:
            view = None if kwargs else self._view(name, args[1:])
            return None if view is None else Overlaid.of(view)
        if args[1] is not self:
            return None
        x = args[0]
        if name == "linear":
            y, bias = self.transposed()._from_the_left(x), _bias_of(args, kwargs)
            return y if y is None or bias is None else y + bias.to(y.dtype)
        if name in _PRODUCTS and not kwargs:
            return self._from_the_left(x)
        if not self._scales_columns:
            return None
        if _is_look_up(name, args, kwargs):
            y = self._times(lambda table: F.embedding(x, table, kwargs.get("padding_idx")), torch.matmul)
            return self._scaled(y, lambda excess: excess[0])
        options = [key for key, value in kwargs.items() if value is not None]
        if name in _GROUPED_PRODUCTS and len(args) == 2 and options == ["offs"] and x.dim() == 2:
            return self._grouped(func, x, kwargs["offs"])
        return None
