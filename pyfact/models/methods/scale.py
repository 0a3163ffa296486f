"""The scale that a new adapter takes if its config names none.

Adam moves each factor by about the learning rate, whatever the backbone. Pretrained weights differ tenfold in size, so
one rate suits them all only if the update grows with them.
"""

import dataclasses
import math
from collections.abc import Sequence

import torch
from torch import nn

from ...compat.forwards import has_foreign_forward
from ...config import Config, FacTConfig
from ...nn.frozen import stored_weight, weight_of
from ..discovery.family import Block
from ..state.tensors import whole
from .adaptable import why_not_adaptable

# The scale is 1 up to this rank, and for a weight of this size, which is about that of a new `nn.Linear`.
UNIT_RANK = 8
UNIT_SIZE = 1 / 3
WIDEST = 768  # that the rule was measured on; beyond it, width alone does not raise the scale


def _is_its_product(layer: nn.Module) -> bool:
    """What any other layer stores need not be what it multiplies by."""
    return why_not_adaptable(layer, None) is None and not has_foreign_forward(layer)


def _size(layer: nn.Module, width: int) -> float:
    """About how much the layer magnifies an input of the model's width. It is zero if the weight is elsewhere."""
    if stored_weight(layer).is_meta:
        return 0.0
    return whole(weight_of(layer)).float().abs().mean().item() * math.sqrt(min(width, WIDEST))


def _middle_blocks(blocks: Sequence[Block]) -> list[Block]:
    """One stands for its tower, since dequantising all of them would take time."""
    towers: dict[str, list[Block]] = {}
    for block in blocks:
        towers.setdefault(block.tower, []).append(block)
    in_memory = [
        [own for own in tower if not stored_weight(own.first_layer).is_meta] or tower for tower in towers.values()
    ]
    return [tower[len(tower) // 2] for tower in in_memory]


@torch.no_grad()
def weight_gain(blocks: Sequence[Block]) -> int:
    """The smallest weights decide, as they break first. A whole number is the same for a cast or quantised copy."""
    layers = {block.module.get_submodule(own.path): block for block in _middle_blocks(blocks) for own in block.linears}
    sizes = [_size(layer, block.width) for layer, block in layers.items() if _is_its_product(layer)]
    if sizes and not any(sizes) and torch.distributed.is_initialized() and torch.distributed.get_world_size() > 1:
        raise ValueError(
            "the default scale follows the backbone's weights, which this process does not hold, so the processes "
            "could disagree on it: give FacTConfig a scale"
        )
    smallest = min((size for size in sizes if 0 < size < math.inf), default=0.0)
    return max(1, math.floor(smallest / UNIT_SIZE))


def with_scale(config: Config, blocks: Sequence[Block]) -> Config:
    if not isinstance(config, FacTConfig) or config.scale is not None:
        return config
    adapted = [block for block in blocks if config.towers is None or block.tower in config.towers]
    rank_gain = min(1.0, math.sqrt(UNIT_RANK / config.ranks[-1]))
    return dataclasses.replace(config, scale=round(weight_gain(adapted) * rank_gain, 2))
