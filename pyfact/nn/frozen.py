"""A frozen weight: whatever can compute x W^T + b. The kernels read a dense one; any other is called as a module."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear

from . import quantised
from .binding import Binding
from .fact import FacTAttention, FacTLinear, FacTReadLinear
from .factors import tensor_of
from .forwards import has_foreign_forward, is_ours

PLAIN_LINEARS = (nn.Linear, NonDynamicallyQuantizableLinear, FacTLinear, FacTReadLinear)
PLAIN_ATTENTIONS = (nn.MultiheadAttention, FacTAttention)


def is_conv1d(layer: nn.Module) -> bool:
    return any(cls.__name__ == "Conv1D" and cls.__module__.startswith("transformers.") for cls in type(layer).__mro__)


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
    weight = layer._parameters.get("weight")
    if weight is None or quantised.bits_of(weight) or weight.dim() != 2:
        return settings["out_features"], settings["in_features"]
    return weight.shape[0], weight.shape[1]


def stored_weight(layer: nn.Module) -> Tensor:
    """Of an attention whose q, k and v are separate parameters, that of q."""
    if not isinstance(layer, nn.MultiheadAttention):
        return tensor_of(layer, "weight")
    return tensor_of(layer, "in_proj_weight" if layer._qkv_same_embed_dim else "q_proj_weight")


def weight_of(layer: nn.Module) -> Tensor:
    """As [out, in]. That of a dense layer is a view, which can be written to."""
    weight = quantised.dequantised(layer, stored_weight(layer))
    return weight.T if is_conv1d(layer) else weight


def like_weight(layer: nn.Module) -> Tensor:
    """An empty tensor on the device where the layer computes, of the dtype that factors must at least have."""
    weight = next(layer.parameters())
    offloaded_from = getattr(vars(layer).get("_hf_hook"), "execution_device", None) if weight.is_meta else None
    dtype = torch.float64 if weight.dtype == torch.float64 else torch.float32
    return torch.empty(0, dtype=dtype, device=weight.device if offloaded_from is None else offloaded_from)


def _is_of_plain_class(layer: nn.Module) -> bool:
    return type(layer) in (*PLAIN_LINEARS, *PLAIN_ATTENTIONS) or (is_conv1d(layer) and type(layer).__name__ == "Conv1D")


def is_plain(layer: nn.Module) -> bool:
    """Whether a call of the layer is no more than its product, with our update if it has one."""
    return _is_of_plain_class(layer) and ("forward" not in vars(layer) or is_ours(vars(layer)["forward"]))


@dataclass(eq=False)
class FrozenWeight:
    """It holds the layer and no tensor: FSDP2 and `functional_call` swap those between calls."""

    layer: nn.Module

    def __post_init__(self) -> None:
        prefix = "in_proj_" if isinstance(self.layer, nn.MultiheadAttention) else ""
        self.weight_name, self.bias_name = f"{prefix}weight", f"{prefix}bias"
        # Whether accelerate's wrapper may be passed by is for the block's watch to say, on each call.
        self.is_plain = _is_of_plain_class(self.layer) and not has_foreign_forward(self.layer)
        self.is_transposed = is_conv1d(self.layer)
        self.binding: Binding | None = vars(self.layer).get("binding")

    def dense(self) -> tuple[Tensor, Tensor | None] | None:
        """The weight, [out, in] with any strides, and the bias. None if the layer is quantised, wrapped or the like."""
        if not self.is_plain:
            return None
        weight = tensor_of(self.layer, self.weight_name)
        if type(weight) not in (nn.Parameter, Tensor):
            return None
        return weight.T if self.is_transposed else weight, tensor_of(self.layer, self.bias_name)
