"""pyfact's own weights in int8. `rotated` has their arithmetic."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from ..compat.dispatch import COMPOSITE, TO_COPY, OpOverload, decomposed, written_by
from ..compat.torch import as_wrapper, without_subclass_functions
from ..compat.trees import tree_map_only
from . import rotated
from .base import Codec, Decoder, StandIn, Weight

DECODERS: dict[str, Decoder] = {rotated.CODEC: rotated.decode}
FROZEN = "a weight in int8 can neither train nor be changed in place: do that on the model before pyfact.quantize"

aten = torch.ops.aten


class Int8Weight(Tensor):
    """It has the shape and dtype of the float weight that it stands for, so its layer and that one's parent stay as
    they are. A function in `overrides` takes it as it is stored. Any other gets the matrix, dequantised.
    """

    overrides: ClassVar[dict[object, Callable[..., object]]] = {}  # each may answer NotImplemented

    integers: Tensor
    scales: Tensor
    codec: Codec
    is_transposed: bool  # it stands for [in, out]

    def __new__(
        cls, integers: Tensor, scales: Tensor, codec: Codec, is_transposed: bool, dtype: torch.dtype
    ) -> "Int8Weight":
        height, width = codec.shape
        shape, strides = ((width, height), (1, width)) if is_transposed else ((height, width), (width, 1))
        return as_wrapper(cls, shape, strides, dtype=dtype, device=integers.device)

    def __init__(self, integers: Tensor, scales: Tensor, codec: Codec, is_transposed: bool, dtype: torch.dtype) -> None:
        self.integers = integers
        self.scales = scales
        self.codec = codec
        self.is_transposed = is_transposed

    @staticmethod
    def of(matrix: Tensor, is_transposed: bool = False) -> "Int8Weight":
        integers, (scales,), codec = rotated.encode(matrix.T if is_transposed else matrix)
        assert integers is not None and codec is not None
        return Int8Weight(integers, scales, codec, is_transposed, matrix.dtype)

    def holding(self, integers: Tensor, scales: Tensor, dtype: torch.dtype | None = None) -> "Int8Weight":
        return Int8Weight(integers, scales, self.codec, self.is_transposed, dtype or self.dtype)

    def dequantize(self) -> Tensor:
        matrix = rotated.decode(self.integers, (self.scales,), self.codec, self.dtype)
        return matrix.T if self.is_transposed else matrix

    def element_size(self) -> int:
        """Libraries add up a model's memory by this."""
        return self.integers.element_size()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Int8Weight(shape={list(self.shape)}, dtype={self.dtype}, device={self.device})"

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Codec, bool, torch.dtype]]:
        return ["integers", "scales"], (self.codec, self.is_transposed, self.dtype)

    @staticmethod
    def __tensor_unflatten__(
        inner: Mapping[str, Tensor], settings: tuple[Codec, bool, torch.dtype], *_: object
    ) -> "Int8Weight":
        return Int8Weight(inner["integers"], inner["scales"], *settings)

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Sequence[type], args: Sequence[object] = (), kwargs: Mapping[str, object] | None = None
    ) -> object:
        if len(types) > 1 and any([issubclass(other, StandIn) for other in types]):
            return NotImplemented
        kwargs = kwargs or {}
        override = cls.overrides.get(func)
        if override is not None and (result := override(*args, **kwargs)) is not NotImplemented:
            return result
        with without_subclass_functions():
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: OpOverload, types: object, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> object:
        kwargs = kwargs or {}
        if func in _AS_STORED and isinstance(args[0], Int8Weight):
            # A view of an ordinary tensor is an ordinary one, also in inference mode.
            with torch.inference_mode(args[0].is_inference() and torch.is_inference_mode_enabled()):
                if (result := _AS_STORED[func](*args, **kwargs)) is not NotImplemented:
                    return result
        if func.has_kernel_for_dispatch_key(COMPOSITE):  # in inference mode, autograd has not taken it apart
            return decomposed(func, *args, **kwargs)
        if any(isinstance(target, Int8Weight) for target in written_by(func, args, kwargs)):
            raise RuntimeError(FROZEN)
        args, kwargs = tree_map_only(Int8Weight, Int8Weight.dequantize, (args, kwargs))
        return func(*args, **kwargs)


def _alias(weight: Int8Weight) -> Int8Weight:
    return weight.holding(weight.integers, weight.scales)


def _cloned(weight: Int8Weight, **_: object) -> Int8Weight:
    return weight.holding(weight.integers.clone(), weight.scales.clone())


def _transposed(weight: Int8Weight) -> Int8Weight:
    return Int8Weight(weight.integers, weight.scales, weight.codec, not weight.is_transposed, weight.dtype)


def _permuted(weight: Int8Weight, axes: Sequence[int]) -> Int8Weight:
    return _transposed(weight) if axes[0] % 2 else _alias(weight)


def _with_axes_swapped(weight: Int8Weight, first: int, second: int) -> Int8Weight:
    return _transposed(weight) if (first - second) % 2 else _alias(weight)


def _converted(
    weight: Int8Weight, dtype: torch.dtype | None = None, device: torch.device | None = None, **_: object
) -> Tensor:
    """A cast changes only the dtype that it stands for."""
    if dtype is not None and not dtype.is_floating_point:
        return NotImplemented
    return weight.holding(weight.integers.to(device), weight.scales.to(device), dtype)


def _taken(weight: Int8Weight, positions: Tensor) -> Tensor:
    """Only the block around each entry is dequantised, so a fingerprint of a large model takes no time."""
    outer, inner = positions.flatten() // weight.shape[1] % weight.shape[0], positions.flatten() % weight.shape[1]
    rows, columns = (inner, outer) if weight.is_transposed else (outer, inner)
    down, across = rows // rotated.BLOCK, columns // rotated.BLOCK
    grid = weight.integers.unflatten(1, (-1, rotated.BLOCK)).unflatten(0, (-1, rotated.BLOCK))
    column_of_blocks = grid[down, :, across].flatten(0, 1)
    scales = weight.scales.view(-1, rotated.BLOCK)[down].flatten()
    codec = weight.codec._replace(shape=(len(scales), rotated.BLOCK))
    blocks = rotated.decode(column_of_blocks, (scales,), codec, weight.dtype).unflatten(0, (-1, rotated.BLOCK))
    return blocks[range(len(blocks)), rows % rotated.BLOCK, columns % rotated.BLOCK].view(positions.shape)


def _overwritten(weight: Int8Weight, source: Tensor, non_blocking: bool = False) -> Int8Weight:
    """DDP and accelerate write back what they have read, and that must not be rounded again."""
    if not (isinstance(source, Int8Weight) and source.codec == weight.codec and source.stride() == weight.stride()):
        matrix = dequantised(None, source).to(weight.device).expand(weight.shape)
        if not weight.is_meta and torch.equal(matrix, weight.dequantize()):
            return weight
        source = Int8Weight.of(matrix, weight.is_transposed)
    weight.integers.copy_(source.integers)
    weight.scales.copy_(source.scales)
    return weight


_AS_STORED: dict[OpOverload, Callable[..., Tensor]] = {
    aten.detach.default: _alias,
    aten.alias.default: _alias,
    aten.clone.default: _cloned,
    aten.t.default: _transposed,
    aten.permute.default: _permuted,
    aten.transpose.int: _with_axes_swapped,
    getattr(aten, TO_COPY).default: _converted,
    aten.take.default: _taken,
    aten.copy_.default: _overwritten,
}


def _refuse_training(weight: Tensor, requires_grad: bool = True) -> object:
    if requires_grad:
        raise RuntimeError(FROZEN)
    return NotImplemented


def _refuse_writing(target: Tensor, *_: object) -> object:
    if isinstance(target, Int8Weight):
        raise RuntimeError(FROZEN)
    return NotImplemented


def _rebind(target: Tensor, data: Tensor) -> object:
    """`target.data = data`"""
    if not isinstance(target, Int8Weight) or not isinstance(data, Int8Weight):
        return _refuse_writing(target)
    with without_subclass_functions():
        target.data = data
    Int8Weight.__init__(target, data.integers, data.scales, data.codec, data.is_transposed, data.dtype)
    return None


Int8Weight.overrides |= {
    Tensor.requires_grad_: _refuse_training,
    Tensor.requires_grad.__set__: _refuse_training,  # type: ignore[attr-defined]
    Tensor.__setitem__: _refuse_writing,
    Tensor.data.__set__: _rebind,  # type: ignore[attr-defined]
}


def holds(stored: Tensor) -> bool:
    return isinstance(stored, Int8Weight)


def bits_of(stored: Tensor) -> int | None:
    return 8


def operand(layer: nn.Module | None, stored: Any, dtype: torch.dtype | None) -> Weight[Tensor]:
    """It is [out, in], whichever way round its layer holds it."""
    return Weight(stored.integers, (stored.scales,), stored.codec)


def dequantised(layer: nn.Module | None, stored: Tensor) -> Tensor:
    return stored.dequantize() if isinstance(stored, Int8Weight) else stored
