"""What pyfact knows of torchao beyond its documented interface. It is imported only by a model that uses it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

_ACTIVATION_SETTINGS = ("act_quant_kwargs", "act_pre_scale", "activation_quantization")


class _Wrapping(NamedTuple):
    """All of a weight but its tensors."""

    cls: Any
    names: Sequence[str]
    settings: object


_wrappings: dict[str, _Wrapping] = {}


def bits_of(stored: Tensor) -> int:
    return 8 if type(stored).__name__.startswith(("Int8", "Float8", "AffineQuantized")) else 4


def changes_its_input(stored: Tensor) -> bool:
    return any([getattr(stored, name, None) is not None for name in _ACTIVATION_SETTINGS])


def can_be_dequantised(stored: Tensor) -> bool:
    return "dequantize" in vars(type(stored))


def int8_rows(stored: Any) -> tuple[Tensor, tuple[Tensor, ...]] | None:
    """The values, and each row's scale and zero point if it has one. None for a weight that is stored otherwise."""
    if type(stored).__name__ != "Int8Tensor" or stored.scale.shape != (stored.shape[0], 1):
        return None
    return stored.qdata, (stored.scale,) if stored.zero_point is None else (stored.scale, stored.zero_point)


def taken_apart(stored: Any) -> tuple[list[Tensor], str]:
    """Its plain tensors, and the key with which `put_together` finds the rest in this process."""
    names, settings = stored.__tensor_flatten__()
    wrapping = _Wrapping(type(stored), names, settings)
    key = repr(wrapping)
    _wrappings.setdefault(key, wrapping)
    return [getattr(stored, name) for name in names], key


def put_together(tensors: Sequence[Tensor], key: str, shape: tuple[int, int]) -> Tensor:
    cls, names, settings = _wrappings[key]
    return cls.__tensor_unflatten__(dict(zip(names, tensors, strict=True)), settings, shape, (shape[1], 1))
