"""The kinds of frozen weight. A kind is one module here, with a line in KINDS."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from . import bitsandbytes, called, dense, int8, torchao
from .base import Codec, Kind, Weight

__all__ = ["Codec", "Weight", "bits_of", "decoded", "dequantised", "is_decoding", "operand"]

KINDS: tuple[Kind, ...] = (dense, int8, bitsandbytes, torchao, called)  # the first that holds a tensor is its kind
_DECODERS = {name: decoder for kind in KINDS for name, decoder in kind.DECODERS.items()}
_FLAT_TOKENS = 32  # where a model has flattened its batch, so few rows are taken for one token of each sample


def _kind_of(stored: Tensor) -> Kind:
    for kind in KINDS:
        if kind.holds(stored):
            return kind
    return called


def bits_of(stored: Tensor) -> int | None:
    """Of a quantised weight, 4 or 8, which is as much as the checks on a backbone need to know."""
    return _kind_of(stored).bits_of(stored)


def dequantised(layer: nn.Module | None, stored: Tensor) -> Tensor:
    return _kind_of(stored).dequantised(layer, stored)


def is_decoding(lead: Sequence[int]) -> bool:
    """Whether an input with these sizes before its width is one token of each sample, without gradients."""
    return not torch.is_grad_enabled() and (lead[-1] == 1 if len(lead) > 1 else math.prod(lead) <= _FLAT_TOKENS)


def operand(
    layer: nn.Module | None,
    stored: Tensor,
    dtype: torch.dtype | None = None,
    lead: Sequence[int] | None = None,
    kind: Kind | None = None,
) -> Weight[Tensor] | str:
    """The weight for a product in `dtype` on an input of `lead` and then its width, or why its layer must be called."""
    if kind is None:
        if dense.holds(stored):
            return Weight(stored)
        kind = _kind_of(stored)
    has_a_package = kind is not int8 and kind is not called
    if has_a_package and torch.compiler.is_compiling():
        return "its quantised weight is being compiled or exported"
    if has_a_package and lead is not None and is_decoding(lead):
        return "it is given one token, which its own package multiplies quicker than it can be dequantised"
    return kind.operand(layer, stored, dtype)


def decoded(weight: Weight[Tensor], dtype: torch.dtype) -> Tensor:
    """The matrix of a weight that has a codec."""
    assert weight.values is not None and weight.codec is not None
    return _DECODERS[weight.codec.name](weight.values, weight.scales, weight.codec, dtype)
