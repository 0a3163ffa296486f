"""How transformers calls a block and its attention."""

from collections.abc import Mapping

import torch
from torch import nn

from ...compat.transformers import ATTENTION_IMPLEMENTATION, CHECKPOINT_FUNCTION

# Keywords that transformers hands down to a block, and that the block's arithmetic ignores.
INERT = (
    "cache_position",
    "interpolate_pos_encoding",
    "num_items_in_batch",
    "output_hidden_states",
    "position_ids",
    "return_dict",
    "use_cache",
)
CACHES = ("cache", "past_key_values", "layer_past")


def implementation(attention: nn.Module) -> str | None:
    return getattr(getattr(attention, "config", None), ATTENTION_IMPLEMENTATION, None)


def why_not_call(attention: nn.Module, named: str | None, unread: Mapping[str, object]) -> str | None:
    """Why fusion cannot serve this attention under its `implementation`, or these arguments that nobody has read."""
    if "output_attentions" in unread or getattr(getattr(attention, "config", None), "output_attentions", False):
        return "the attention maps are asked for"
    if named not in (None, "sdpa", "eager"):
        return f"its attention implementation is {named}"
    for name in unread:
        if name not in INERT:
            return f"it is given the argument {name}"
    return None


def is_causal(attention: nn.Module, asked: object, has_mask: bool) -> bool:
    """Only sdpa reads the flag, and only without a mask. The models give eager attention a causal mask instead."""
    flag = getattr(attention, "is_causal", False) if asked is None else asked
    return bool(flag) and not has_mask and implementation(attention) == "sdpa"


def without_caches(kwargs: Mapping[str, object]) -> dict[str, object]:
    """A checkpoint's recomputation would fill a cache twice."""
    return {name: None if name in CACHES else value for name, value in kwargs.items()}


def checkpoints_in_forward(block: nn.Module) -> bool:
    """Newer versions checkpoint inside the class's forward, which we stand in for; older ones in `__call__`."""
    asked = getattr(block, "gradient_checkpointing", False) and block.training and torch.is_grad_enabled()
    return asked and hasattr(block, CHECKPOINT_FUNCTION) and type(block).__call__ is nn.Module.__call__
