"""A frozen weight: whatever can compute x W^T + b. One that is no operand of the kernels is called as a module."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear

from .. import weights
from ..compat.accelerate import DEVICE_HOOK
from ..compat.bitsandbytes import is_its_linear
from ..compat.forwards import has_foreign_forward, is_ours
from ..compat.modules import has_one_projection, parameter_table
from ..compat.transformers import is_conv1d
from ..weights import Weight, bitsandbytes, int8, rotated
from .binding import OPAQUE, TAPPED, Binding
from .fact import FacTAttention, FacTLinear, FacTReadLinear
from .factors import tensor_of

PLAIN_LINEARS = (nn.Linear, NonDynamicallyQuantizableLinear, FacTLinear, FacTReadLinear)
PLAIN_ATTENTIONS = (nn.MultiheadAttention, FacTAttention)


def is_linear(layer: nn.Module) -> bool:
    """An `nn.MultiheadAttention` counts as its input projection."""
    return isinstance(layer, nn.Linear | nn.MultiheadAttention) or is_conv1d(layer)


def shape_of(layer: nn.Module) -> tuple[int, int]:
    """[out, in], however the weight is stored."""
    if isinstance(layer, nn.MultiheadAttention):
        return 3 * layer.embed_dim, layer.embed_dim
    settings = vars(layer)
    if is_conv1d(layer):
        return settings["nf"], settings["nx"]
    weight = parameter_table(layer).get("weight")
    if weight is None or weights.bits_of(weight) or weight.dim() != 2:
        return settings["out_features"], settings["in_features"]
    return weight.shape[0], weight.shape[1]


def stored_weight(layer: nn.Module) -> Tensor:
    """Of an attention whose q, k and v are separate parameters, that of q."""
    if not isinstance(layer, nn.MultiheadAttention):
        return tensor_of(layer, "weight")
    return tensor_of(layer, "in_proj_weight" if has_one_projection(layer) else "q_proj_weight")


def weight_of(layer: nn.Module) -> Tensor:
    """As [out, in]. That of a dense layer is a view, which can be written to."""
    weight = weights.dequantised(layer, stored_weight(layer))
    return weight.T if is_conv1d(layer) else weight


def like_weight(layer: nn.Module) -> Tensor:
    """An empty tensor on the device where the layer computes, of the dtype that factors must at least have."""
    weight = next(layer.parameters())
    offloaded_from = getattr(vars(layer).get(DEVICE_HOOK), "execution_device", None) if weight.is_meta else None
    dtype = torch.float64 if weight.dtype == torch.float64 else torch.float32
    return torch.empty(0, dtype=dtype, device=weight.device if offloaded_from is None else offloaded_from)


def _is_of_plain_class(layer: nn.Module) -> bool:
    return type(layer) in (*PLAIN_LINEARS, *PLAIN_ATTENTIONS) or (is_conv1d(layer) and type(layer).__name__ == "Conv1D")


def is_plain(layer: nn.Module) -> bool:
    """Whether a call of the layer is no more than its product, with our update if it has one."""
    return _is_of_plain_class(layer) and ("forward" not in vars(layer) or is_ours(vars(layer)["forward"]))


def is_plain_bitsandbytes(layer: nn.Module) -> bool:
    return is_its_linear(layer) and not has_foreign_forward(layer)


@dataclass(eq=False)
class FrozenWeight:
    """It holds the layer and no tensor: FSDP2 and `functional_call` swap those between calls."""

    layer: nn.Module

    def __post_init__(self) -> None:
        prefix = "in_proj_" if isinstance(self.layer, nn.MultiheadAttention) else ""
        self.weight_name = f"{prefix}weight"
        self.bias_name = f"{prefix}bias"
        self.is_bitsandbytes = is_its_linear(self.layer)
        # Whether accelerate's wrapper may be passed by is for the block's watch to say, on each call.
        self.is_plain = (self.is_bitsandbytes or _is_of_plain_class(self.layer)) and not has_foreign_forward(self.layer)
        self.is_transposed = is_conv1d(self.layer)
        self.binding: Binding | None = vars(self.layer).get("binding")

    def operand(self, dtype: torch.dtype | None = None, lead: Sequence[int] | None = None) -> Weight[Tensor] | str:
        """The weight for a product in `dtype` on an input of `lead` and then its width, or why to call the layer."""
        if not self.is_plain:
            return OPAQUE
        stored = tensor_of(self.layer, self.weight_name)
        weight = weights.operand(self.layer, stored, dtype, lead, bitsandbytes if self.is_bitsandbytes else None)
        if not self.is_transposed or isinstance(weight, str) or int8.holds(stored):
            return weight
        return Weight(stored.T) if weight.codec is None else "its quantised weight is stored as [in, out]"

    def matrix(self) -> Tensor | None:
        """The [out, in] weight, if the kernels read it as it lies."""
        weight = self.operand()
        return None if isinstance(weight, str) or weight.codec is not None else weight.values

    def bias(self) -> Tensor | None:
        return tensor_of(self.layer, self.bias_name)

    def called(self, x: Tensor) -> Tensor:
        """The layer's own product. An attention has no call for its input projection alone."""
        if not isinstance(self.layer, nn.MultiheadAttention):
            return self.layer(x)
        weight = tensor_of(self.layer, self.weight_name)
        if self.binding is None:
            return F.linear(x, weight, self.bias())
        return self.binding.linear(x, weight, self.bias(), self.layer.training)


def operands_of(layers: Sequence[FrozenWeight], dtype: torch.dtype, lead: Sequence[int]) -> list[Weight[Any]] | str:
    """The weights of one call for layers that read one input, or why each of them must be called."""
    found = []
    strengths = []
    for layer in layers:
        weight = layer.operand(dtype, lead)
        if isinstance(weight, str):
            return weight if len(layers) == 1 else f"it or a linear on the same input must be called: {weight}"
        found.append(weight)
        if layer.binding is not None:
            if layer.binding.why_called:
                return layer.binding.why_called
            if layer.binding.is_tapped:
                return TAPPED
            strengths.append(layer.binding.strength(layer.layer.training))
    if len({rotated.is_rotated(weight) for weight in found}) > 1:
        return "only some of the linears on its input are in int8"
    if any([each.scale != strengths[0].scale or each.dropout != strengths[0].dropout for each in strengths[1:]]):
        return "the adapted linears on its input differ in their scale or dropout"
    return found
