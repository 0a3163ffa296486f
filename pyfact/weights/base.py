"""A frozen weight as a call takes it, and what each kind of weight must say."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor, nn

T = TypeVar("T")

_ABOUT_A_TENSOR = {"dtype", "device", "shape", "ndim", "requires_grad", "is_cuda", "is_cpu", "is_meta", "is_nested"}
_ABOUT_A_TENSOR |= {"size", "dim", "numel", "is_floating_point", "element_size", "__len__"}


class Codec(NamedTuple):
    """How a weight is stored. It holds no tensor, so it is a constant of a plan."""

    name: str
    shape: tuple[int, int]  # [out, in]
    settings: tuple[int | str, ...] = ()


class Weight(NamedTuple, Generic[T]):
    """Without a codec, `values` is the [out, in] matrix itself, with any strides."""

    values: T | None  # None if the layer has been called for its product
    scales: tuple[T, ...] = ()
    codec: Codec | None = None

    @property
    def shape(self) -> Sequence[int]:
        return self.values.shape if self.codec is None else self.codec.shape  # type: ignore[union-attr]


# From a weight's values, scales and codec to its matrix in a dtype.
Decoder = Callable[[Tensor, Sequence[Tensor], Codec, torch.dtype], Tensor]


class Kind(Protocol):
    """A module of this package. `stored` is a layer's weight as the layer holds it."""

    @property
    def DECODERS(self) -> Mapping[str, Decoder]:
        """By the name of the codec."""

    def holds(self, stored: Tensor) -> bool: ...

    def bits_of(self, stored: Tensor) -> int | None: ...

    def operand(self, layer: nn.Module | None, stored: Tensor, dtype: torch.dtype | None) -> Weight[Tensor] | str:
        """The weight for a product in that dtype, or why the layer must be called for it."""

    def dequantised(self, layer: nn.Module | None, stored: Tensor) -> Tensor: ...


class StandIn(Tensor):
    """What a parent gets in the place of a layer's tensor that an adapter changes. It has no values of its own."""


def only_describes(function: Any) -> bool:
    """Whether a function that reaches `__torch_function__` reads none of the tensor's values."""
    return (function.__self__ if function.__name__ == "__get__" else function).__name__ in _ABOUT_A_TENSOR


def is_plain_tensor(stored: Tensor) -> bool:
    return type(stored) in (nn.Parameter, Tensor)


def is_from(package: str, stored: Tensor) -> bool:
    """The compiler cannot read the `__module__` of torch's own classes."""
    return not is_plain_tensor(stored) and type(stored).__module__.startswith(package)
