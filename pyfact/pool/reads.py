"""A parent may use a module's tensors and never call it. What it gets, where an adapter counts, is a `Deferred`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol, runtime_checkable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..compat.modules import BUFFERS, PARAMETERS
from ..compat.trees import tree_map_only
from .batch import Batch, current

_ABOUT_A_TENSOR = {"dtype", "device", "shape", "ndim", "requires_grad", "is_cuda", "is_cpu", "is_meta", "is_nested"}
_ABOUT_A_TENSOR |= {"size", "dim", "numel", "is_floating_point", "element_size", "__len__"}
_ATTENTION_ARGUMENTS = F.multi_head_attention_forward.__code__.co_varnames


class Readable(Protocol):
    def changes(self, batch: Batch, name: str) -> bool: ...

    def read(self, batch: Batch, name: str) -> Tensor:
        """One tensor that stands for those of all the samples. Where there is none, this raises `Uncertain`."""


@runtime_checkable
class LinearSource(Protocol):
    def linear(self, batch: Batch, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor: ...


class Deferred(Tensor):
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
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__  # type: ignore[attr-defined]
        if batch is None or name in _ABOUT_A_TENSOR:
            args, kwargs = tree_map_only(Deferred, lambda deferred: deferred.own, (args, kwargs))
        elif func is F.linear:
            return _linear(*args, **kwargs)  # type: ignore[arg-type]
        elif func is F.multi_head_attention_forward:
            return _attention(dict(zip(_ATTENTION_ARGUMENTS, args, strict=False)) | dict(kwargs))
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


def _attention(given: dict) -> tuple[Tensor, Tensor | None]:
    """Projects outside torch's function, and has that multiply by the identity. Tokens come first in its arrays."""

    def project(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if x.dim() == 2:
            return _linear(x, weight, bias)
        # With four axes, the second cannot be mistaken for the batch.
        return _linear(x.transpose(0, 1)[:, None], weight, bias)[:, 0].transpose(0, 1)

    sources, bias = [given[name] for name in ("query", "key", "value")], given["in_proj_bias"]
    if given["use_separate_proj_weight"]:
        weights, biases = (
            [given[f"{role}_proj_weight"] for role in "qkv"],
            [None] * 3 if bias is None else bias.chunk(3),
        )
        q, k, v = map(project, sources, weights, biases)
    else:
        wide = {id(x): project(x, given["in_proj_weight"], bias) for x in {id(x): x for x in sources}.values()}
        q, k, v = (wide[id(x)].chunk(3, -1)[role] for role, x in enumerate(sources))
    identity = torch.eye(q.shape[-1], dtype=q.dtype, device=q.device)
    projected: dict[str, object] = {f"{role}_proj_weight": identity for role in ("q", "k", "v", "out")}
    projected |= dict.fromkeys(("in_proj_weight", "in_proj_bias", "out_proj_bias"))
    projected |= {"query": q, "key": k, "value": v, "use_separate_proj_weight": True}
    mixed, shares = F.multi_head_attention_forward(**given | projected)  # type: ignore[arg-type]
    return project(mixed, given["out_proj_weight"], given["out_proj_bias"]), shares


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
