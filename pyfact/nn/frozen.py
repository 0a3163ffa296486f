"""A frozen weight: whatever can compute x W^T + b. The kernels read a dense one; any other is called as a module."""

from dataclasses import dataclass

from torch import Tensor, nn
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear

from .fact import FacTAttention, FacTLinear
from .factors import Binding, tensor_of

PLAIN_LINEARS = (nn.Linear, NonDynamicallyQuantizableLinear, FacTLinear)
PLAIN_ATTENTIONS = (nn.MultiheadAttention, FacTAttention)


@dataclass(eq=False)
class FrozenWeight:
    """It holds the layer and no tensor: FSDP2 and `functional_call` swap those between calls."""

    layer: nn.Module

    def __post_init__(self) -> None:
        prefix = "in_proj_" if isinstance(self.layer, nn.MultiheadAttention) else ""
        self.weight_name, self.bias_name = f"{prefix}weight", f"{prefix}bias"
        self.is_plain = type(self.layer) in (*PLAIN_LINEARS, *PLAIN_ATTENTIONS)
        self.binding: Binding | None = vars(self.layer).get("binding")

    def dense(self) -> tuple[Tensor, Tensor | None] | None:
        """The weight, [out, in] with any strides, and the bias. None if the layer is quantised, wrapped or the like."""
        if not self.is_plain:
            return None
        weight = tensor_of(self.layer, self.weight_name)
        return (weight, tensor_of(self.layer, self.bias_name)) if type(weight) in (nn.Parameter, Tensor) else None
