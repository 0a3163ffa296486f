"""torch's products with a weight in int8, which run on the chosen back end whoever asks for them."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import backends, checks, routes
from ..calls.linear import LinearCall
from ..executor import run
from ..weights import int8
from ..weights.int8 import Int8Weight
from .decoding import backend_at_once
from .multihead import attention_with


def product(x: Tensor, stored: Int8Weight, bias: Tensor | None) -> Tensor:
    """The layer's output, without any update."""
    weight = int8.operand(None, stored, None)
    if (at_once := backend_at_once(x)) and (y := at_once.linear_at_once(x, weight, bias, (), (), 0.0)) is not None:
        return y
    checks.check_tensors(x=x, bias=bias)
    checks.check_width(x, weight.shape[1], "weight")
    dtype = checks.autocast_dtype(x) or x.dtype
    backend = backends.choose("linear", None, x.device, dtype)
    routes.on_backend(stored.integers, backend, "linear", stored.codec.name)
    return run(LinearCall[Any](x=x, weights=(weight,), biases=(bias,), dtype=dtype, out_dtype=dtype), backend)[0]


def _is_forward(x: Tensor, weight: Tensor, is_transposed: bool, bias: Tensor | None) -> bool:
    """Whether this is the product of the weight's own layer."""
    if not isinstance(weight, Int8Weight) or isinstance(x, Int8Weight) or weight.is_transposed != is_transposed:
        return False
    return bias is None or bias.shape == weight.codec.shape[:1]


def _linear(input: Tensor, weight: Any, bias: Tensor | None = None) -> Tensor:
    return product(input, weight, bias) if _is_forward(input, weight, False, bias) else NotImplemented


def _matmul(input: Tensor, other: Any, **options: object) -> Tensor:
    return product(input, other, None) if not options and _is_forward(input, other, True, None) else NotImplemented


def _addmm(input: Tensor, mat1: Tensor, mat2: Any, **options: object) -> Tensor:
    """As GPT-2's Conv1D calls it."""
    return product(mat1, mat2, input) if not options and _is_forward(mat1, mat2, True, input) else NotImplemented


def _attention(*args: object, **kwargs: object) -> tuple[Tensor, Tensor | None]:
    return attention_with(F.linear, args, kwargs)


Int8Weight.overrides |= {F.linear: _linear, F.multi_head_attention_forward: _attention}
Int8Weight.overrides |= dict.fromkeys([torch.addmm, Tensor.addmm], _addmm)
Int8Weight.overrides |= dict.fromkeys([torch.matmul, Tensor.matmul, Tensor.__matmul__, torch.mm, Tensor.mm], _matmul)
