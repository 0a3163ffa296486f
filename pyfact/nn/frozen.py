"""A frozen weight: whatever can compute x W^T + b. The kernels read a dense one; any other is called as a module."""

from dataclasses import dataclass

from torch import Tensor, nn
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear

from .fact import FacTAttention, FacTLinear
from .factors import Binding

PLAIN_LINEARS = (nn.Linear, NonDynamicallyQuantizableLinear, FacTLinear)
PLAIN_ATTENTIONS = (nn.MultiheadAttention, FacTAttention)


@dataclass(eq=False)
class FrozenWeight:
    """It holds the layer and no tensor: FSDP2 and `functional_call` swap those between calls."""

    layer: nn.Module

    def __post_init__(self) -> None:
        self.prefix = "in_proj_" if isinstance(self.layer, nn.MultiheadAttention) else ""
        self.is_plain = type(self.layer) in (*PLAIN_LINEARS, *PLAIN_ATTENTIONS)
        self.binding: Binding | None = vars(self.layer).get("binding")

    def dense(self) -> tuple[Tensor, Tensor | None] | None:
        """The weight, [out, in] with any strides, and the bias. None if the layer is quantised, wrapped or the like."""
        if not self.is_plain:
            return None
        weight = getattr(self.layer, f"{self.prefix}weight")
        return (weight, getattr(self.layer, f"{self.prefix}bias")) if type(weight) in (nn.Parameter, Tensor) else None
