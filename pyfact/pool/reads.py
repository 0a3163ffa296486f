"""A parent may use a module's tensors and never call it. What it gets, where an adapter counts, is a `Deferred`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol, runtime_checkable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..compat.modules import BUFFERS, PARAMETERS
from ..compat.trees import tree_map_only
from ..nn.multihead import attention_with
from ..weights.base import StandIn, only_describes
from .batch import Batch, current


class Readable(Protocol):
    def changes(self, batch: Batch, name: str) -> bool: ...

    def read(self, batch: Batch, name: str) -> Tensor:
        """One tensor that stands for those of all the samples. Where there is none, this raises `Uncertain`."""


@runtime_checkable
class LinearSource(Protocol):
    def linear(self, batch: Batch, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor: ...


class Deferred(StandIn):
    """It tells its dtype and shape, and serves as the weight of torch's linear and attention. Other uses `read` it."""

    source: Readable
    key: str
    own: Tensor

    def __getattr__(self, name: str) -> object:
        return getattr(self.own, name)

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        batch, kwargs = current.get(), kwargs or {}
        if batch is None or only_describes(func):
            args, kwargs = tree_map_only(Deferred, lambda deferred: deferred.own, (args, kwargs))
        elif func is F.linear:
            return _linear(*args, **kwargs)  # type: ignore[arg-type]
        elif func is F.multi_head_attention_forward:
            return attention_with(_projected, args, kwargs)
        else:
            args, kwargs = _read((args, kwargs))
        return func(*args, **kwargs)


def _read(values: tuple[object, ...]) -> tuple:
    return tree_map_only(Deferred, lambda deferred: deferred.source.read(current.get(), deferred.key), values)


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    batch = current.get()
    if batch and isinstance(weight, Deferred) and isinstance(weight.source, LinearSource):
        return weight.source.linear(batch, input, weight.own, bias)
    return F.linear(*_read((input, weight, bias)))


def _projected(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """For an attention, in whose arrays the tokens come first."""
    if x.dim() == 2:
        return _linear(x, weight, bias)
    # With four axes, the second cannot be mistaken for the batch.
    return _linear(x.transpose(0, 1)[:, None], weight, bias)[:, 0].transpose(0, 1)


class _Tensors(dict):
    """A module's parameters or buffers. Only attribute access goes through `[]`."""

    sources: tuple[Readable, ...] = ()

    def __getitem__(self, name: str) -> Tensor | None:
        own, batch = super().__getitem__(name), current.get()
        if batch is None or own is None or batch.running in self.sources:
            return own
        for source in self.sources:
            if source.changes(batch, name):
                deferred = torch.empty(0).as_subclass(Deferred)
                deferred.source, deferred.key, deferred.own = source, name, own
                return deferred
        return own


def intercept(module: nn.Module, source: Readable) -> None:
    for kind in (PARAMETERS, BUFFERS):
        tensors = _Tensors(vars(module)[kind].items())
        tensors.sources = (*getattr(vars(module)[kind], "sources", ()), source)
        vars(module)[kind] = tensors
