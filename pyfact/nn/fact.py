"""Layers that add a FacT update to a frozen weight."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..config import FacTConfig
from .factors import Binding, initialize, shared_factors, slot_factors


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
        self.slot = slot_factors(config, block, self.out_features, self.weight)
        self.binding = Binding(config, block, self.shared, [self.slot])
        initialize(self)

    def forward(self, input: Tensor) -> Tensor:
        return self.binding.linear(input, self.weight, self.bias, self.training)

    def merged_weight(self) -> Tensor:
        """The weight with which a plain `nn.Linear` gives this layer's outputs."""
        return self.binding.merged(self.weight)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, format={self.binding.config.format}, rank={self.binding.config.rank}"


class FacTAttention(nn.MultiheadAttention):
    """`nn.MultiheadAttention` reads its weights without calling a linear, so its self-attention is redone here."""

    binding: Binding | None  # for in_proj_weight

    def forward(  # type: ignore[override]
        self, query: Tensor, key: Tensor, value: Tensor, *args: object, **kwargs: object
    ) -> tuple[Tensor, None]:
        options = [name for name, given in kwargs.items() if given is not None and given is not False]
        if key is not query or value is not query or args or options or "need_weights" not in kwargs:
            raise NotImplementedError(
                "an adapted nn.MultiheadAttention serves unmasked self-attention only: "
                "call it as (x, x, x, need_weights=False)"
            )
        x = query if self.batch_first or query.dim() == 2 else query.transpose(0, 1)
        if self.binding is None:
            qkv = F.linear(x, self.in_proj_weight, self.in_proj_bias)
        else:
            qkv = self.binding.linear(x, self.in_proj_weight, self.in_proj_bias, self.training)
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
