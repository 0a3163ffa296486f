"""An adapted layer's weight in int8, for a parent that reads it and never calls the layer."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..compat.trees import tree_map_only
from ..weights.base import StandIn, only_describes
from .binding import Binding
from .multihead import attention_with


class UpdatedWeight(StandIn):
    """torch's linear and attention multiply it in int8. Any other function gets the matrix with its update."""

    stored: Tensor
    binding: Binding

    @staticmethod
    def of(stored: Tensor, binding: Binding) -> "UpdatedWeight":
        weight = torch.empty(0).as_subclass(UpdatedWeight)
        weight.stored = stored
        weight.binding = binding
        return weight

    def merged(self) -> Tensor:
        return self.binding.merged(self.stored)

    @classmethod
    def __torch_function__(
        cls, func: Any, types: object, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> object:
        kwargs = kwargs or {}
        if func is F.linear:
            return _linear(*args, **kwargs)
        if func is F.multi_head_attention_forward:
            return attention_with(_linear, args, kwargs)
        resolve = (lambda weight: weight.stored) if only_describes(func) else UpdatedWeight.merged
        args, kwargs = tree_map_only(UpdatedWeight, resolve, (args, kwargs))
        return func(*args, **kwargs)


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if isinstance(input, UpdatedWeight):
        input = input.merged()
    if isinstance(weight, UpdatedWeight):  # a weight that is read has no dropout, in floats either
        return weight.binding.linear(input, weight.stored, bias, training=False)
    return F.linear(input, weight, bias)
