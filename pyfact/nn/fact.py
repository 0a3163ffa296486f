"""Layers that add a FacT update to a frozen weight."""

import threading

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..compat.modules import has_one_projection, parameter_table
from ..compat.torch import is_in_backward
from ..config import FacTConfig
from ..weights import int8
from .binding import Binding, shared_factors, slot_factors
from .dora import DoraBinding, binding_class
from .factors import tensor_of
from .starts import draw
from .updated_weight import UpdatedWeight


class FacTLinear(nn.Linear):
    """An `nn.Linear` with a frozen weight and a trainable FacT update, which starts at zero.

    Built directly, it owns its factors (`shared` and `slot`) and cuts its weight into blocks of `block`, by default
    the smaller of its widths. `pyfact.apply` instead turns a model's linears into layers that share theirs.
    """

    binding: Binding

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        config: FacTConfig | None = None,
        block: int | None = None,
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)
        self.requires_grad_(False)
        self._own_factors(config or FacTConfig(), block)

    @classmethod
    def from_linear(
        cls, linear: nn.Linear, config: FacTConfig | None = None, *, block: int | None = None
    ) -> "FacTLinear":
        """A layer on the weight and bias of `linear`, which it shares and freezes."""
        layer = cls(linear.in_features, linear.out_features, False, "meta", config=config, block=block)
        layer.weight, layer.bias = linear.requires_grad_(False).weight, linear.bias
        layer._own_factors(layer.binding.config, block)
        return layer.train(linear.training)

    def _own_factors(self, config: FacTConfig, block: int | None) -> None:
        block = min(self.weight.shape) if block is None else block
        if block < 1:
            raise ValueError(f"block must be at least 1, got {block}")
        self.shared = shared_factors(config, block, self.weight)
        self.slot = slot_factors(config, block, (self.out_features, self.in_features), self.weight)
        self.binding = binding_class(config)(config, block, self.shared, [self.slot], (self.out_features,))
        draw(self, config)
        if isinstance(self.binding, DoraBinding):
            self.binding.start(self.weight)

    def forward(self, input: Tensor) -> Tensor:
        return self.binding.linear(input, tensor_of(self, "weight"), tensor_of(self, "bias"), self.training)

    def merged_weight(self) -> Tensor:
        """The weight with which a plain `nn.Linear` gives this layer's outputs."""
        return self.binding.merged(tensor_of(self, "weight"))

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, format={self.binding.config.format}, rank={self.binding.config.rank}"


class _Readers(threading.local):
    def __init__(self) -> None:
        self.running = 0


_readers = _Readers()


def start_reading(*_: object) -> None:
    """A pre-hook, for a module that reads a child's weight."""
    _readers.running += 1


def stop_reading(*_: object) -> None:
    _readers.running = max(_readers.running - 1, 0)


def _weight_as_read(layer: nn.Module, name: str) -> Tensor:
    weight, binding = parameter_table(layer)[name], layer.__dict__["binding"]
    # A checkpoint's recomputation, during the backward pass, may start inside the hooks.
    is_read = _readers.running or (not torch.compiler.is_compiling() and is_in_backward())
    if weight is None or weight.is_meta or binding is None:  # accelerate reads a weight before it brings it in
        return weight  # type: ignore[return-value]
    if not (is_read and binding.switch.on):
        return weight
    return UpdatedWeight.of(weight, binding) if int8.holds(weight) else binding.merged(weight)


class FacTReadLinear(FacTLinear):
    """For a parent that may use `weight` and not call the layer. While that parent runs, `weight` has the update."""

    weight = property(lambda self: _weight_as_read(self, "weight"))  # type: ignore[assignment]


class FacTAttention(nn.MultiheadAttention):
    """Plain self-attention runs on the kernels. Any other call is torch's own, and reads updated weights."""

    binding: Binding | None  # for in_proj_weight
    in_proj_weight = property(lambda self: _weight_as_read(self, "in_proj_weight"))  # type: ignore[assignment]

    def forward(  # type: ignore[override]
        self, query: Tensor, key: Tensor, value: Tensor, *args: object, **kwargs: object
    ) -> tuple[Tensor, Tensor | None]:
        options = [name for name, given in kwargs.items() if given is not None and given is not False]
        is_self = key is query and value is query and has_one_projection(self)
        if (
            not is_self
            or args
            or options
            or "need_weights" not in kwargs
            or self.bias_k is not None
            or self.add_zero_attn
        ):
            start_reading()
            try:
                return nn.MultiheadAttention.forward(self, query, key, value, *args, **kwargs)  # type: ignore[arg-type]
            finally:
                stop_reading()
        x, weight = (
            query if self.batch_first or query.dim() == 2 else query.transpose(0, 1),
            tensor_of(self, "in_proj_weight"),
        )
        if self.binding is None:
            qkv = F.linear(x, weight, self.in_proj_bias)
        else:
            qkv = self.binding.linear(x, weight, self.in_proj_bias, self.training)
        y = self.out_proj(attend(*qkv.chunk(3, -1), heads=self.num_heads, dropout=self.dropout * self.training))
        return y if self.batch_first or query.dim() == 2 else y.transpose(0, 1), None


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    heads: int,
    dropout: float = 0.0,
    scale: float | None = None,
    mask: Tensor | None = None,
    causal: bool = False,
) -> Tensor:
    """Multi-head attention on [..., tokens, width] tensors."""
    q, k, v = (t.unflatten(-1, (heads, -1)).transpose(-3, -2) for t in (q, k, v))
    out = F.scaled_dot_product_attention(q, k, v, attn_mask=mask, dropout_p=dropout, scale=scale, is_causal=causal)
    return out.transpose(-3, -2).flatten(-2)
