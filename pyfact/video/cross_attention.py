"""BLIP's cross-attention with a mask that counts, and with frame weights folded in."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..nn.fact import attend

if TYPE_CHECKING:
    from transformers.models.blip.modeling_blip_text import BlipTextModel, BlipTextSelfAttention


@dataclass(eq=False)
class Context:
    """Travels in place of the mask, which stock BLIP hands down to its cross-attention and then ignores."""

    bias: Tensor | None  # additive, [batch or 1, 1, 1, tokens]
    token_weights: Tensor | None = None  # [captions, tokens]; the attended states are then one unweighted clip


def mask_bias(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """[batch, tokens] as an additive mask. It is finite, so that a row with no real token gives no NaN."""
    return torch.zeros_like(mask, dtype=dtype).masked_fill(~mask.bool(), torch.finfo(dtype).min)[:, None, None]


def _folded(
    attention: "BlipTextSelfAttention", q: Tensor, states: Tensor, context: Context, weights: Tensor, dropout: float
) -> Tensor:
    """softmax(a_j q.K0_j / sqrt(dh)) (a_j V0_j) + bv, with K0 and V0 projected once for all captions."""
    # A row of zeros yields the bias of each projection, whatever adapters it carries.
    padded, heads = F.pad(states[0], (0, 0, 0, 1)), attention.num_attention_heads
    keys, values = attention.key(padded), attention.value(padded)
    value_bias = values[-1].view(heads, -1)
    keys, values = ((t[:-1] - t[-1]).unflatten(1, (heads, -1)) for t in (keys, values))
    q, weights = q.unflatten(2, (heads, -1)) * attention.attention_head_size**-0.5, weights[:, None].to(q.dtype)
    mixed = []
    for head in range(heads):  # one head at a time keeps the scores small
        scores = (q[:, :, head] @ keys[:, head].T).mul_(weights)
        if context.bias is not None:
            scores += context.bias[0]
        shares = F.dropout(scores.softmax(-1).to(q.dtype), dropout)
        offset = shares.sum(-1, keepdim=True) * value_bias[head] if dropout else value_bias[head]
        mixed.append((shares * weights) @ values[:, head] + offset)
    return torch.cat(mixed, -1)


@dataclass(eq=False)
class _CrossAttention:
    """Stands in for the attention's forward. A call without a `Context` goes to the stock code."""

    attention: "BlipTextSelfAttention"

    def forward(self, hidden_states: Tensor, *args: object, **kwargs: object) -> tuple[Tensor, Tensor | None]:
        attention = self.attention
        contexts = [value for value in kwargs.values() if isinstance(value, Context)]
        if not contexts:
            return type(attention).forward(attention, hidden_states, *args, **kwargs)
        context, states, q = contexts[0], kwargs["encoder_hidden_states"], attention.query(hidden_states)
        assert isinstance(states, Tensor)
        dropout = attention.dropout.p if attention.training else 0.0
        if context.token_weights is not None:
            return _folded(attention, q, states, context, context.token_weights, dropout), None
        k, v = attention.key(states), attention.value(states)
        bias = None if context.bias is None else context.bias.clamp(min=torch.finfo(q.dtype).min / 2).to(q.dtype)
        return attend(q, k, v, heads=attention.num_attention_heads, dropout=dropout, mask=bias), None


def accept_contexts(text_model: "BlipTextModel") -> None:
    for layer in text_model.encoder.layer:
        attention = layer.crossattention.self
        vars(attention).setdefault("forward", _CrossAttention(attention).forward)


def run_layers(
    text_model: "BlipTextModel", input_ids: Tensor, allowed: Tensor, states: Tensor, context: Context
) -> Tensor:
    """BLIP's text layers over attended states. `allowed` is [batch, 1 or tokens, tokens], for self-attention."""
    hidden = text_model.embeddings(input_ids=input_ids)
    bias = mask_bias(allowed.flatten(1), hidden.dtype).view(allowed.shape)[:, None]
    for layer in text_model.encoder.layer:
        hidden = layer(hidden, states, attention_mask=bias, encoder_attention_mask=context)
    return hidden


@contextmanager
def masks_honoured(text_model: "BlipTextModel") -> Iterator[None]:
    """Makes the stock cross-attention, with its cache, apply its mask. Not for a pass that will be recomputed."""

    def pass_mask(_: nn.Module, args: object, kwargs: dict[str, object]) -> tuple[object, dict[str, object]]:
        return args, {"encoder_attention_mask": kwargs.get("attention_mask"), **kwargs}

    attentions = [layer.crossattention.self for layer in text_model.encoder.layer]
    hooks = [attention.register_forward_pre_hook(pass_mask, with_kwargs=True) for attention in attentions]
    try:
        yield
    finally:
        for hook in hooks:
            hook.remove()
