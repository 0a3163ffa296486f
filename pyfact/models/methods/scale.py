"""The scale that a new adapter takes if its config names none.

Adam moves each factor by about the learning rate, whatever the backbone. Pretrained weights differ tenfold in size, so
one rate suits them all only if the update grows with them.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence

import torch
from torch import nn

from ...config import Config, FacTConfig
from ...formats.starts import FORMATS_WITH_INITS
from ...nn.frozen import stored_weight, weight_of
from ..state.placement import Placement
from ..state.tensors import whole

# The scale is 1 at this rank, and for a weight of this size, which is about that of a new `nn.Linear`.
UNIT_RANK = 8
UNIT_SIZE = 1 / 3
WIDEST = 768  # that the rule was measured on; beyond it, width alone does not raise the scale


def _size(layer: nn.Module, width: int) -> float:
    """About how much the layer magnifies an input of the model's width."""
    return whole(weight_of(layer)).float().abs().mean().item() * math.sqrt(min(width, WIDEST))


def _sizes(model: nn.Module, placements: Sequence[Placement]) -> Iterator[float]:
    """The middle block stands for a tower, since dequantising all of them would take time."""
    towers: dict[str, dict[int, dict[nn.Module, int]]] = {}
    for placement in placements:
        layer = model.get_submodule(placement.path)
        if placement.parameter is None and not stored_weight(layer).is_meta:
            towers.setdefault(placement.tower, {}).setdefault(placement.layer, {})[layer] = placement.block
    for blocks in towers.values():
        middle = list(blocks.values())[len(blocks) // 2]
        yield from itertools.starmap(_size, middle.items())


@torch.no_grad()
def _weight_gain(model: nn.Module, placements: Sequence[Placement]) -> int:
    """The smallest weights decide, as they break first. A whole number is the same for a cast or quantised copy."""
    sizes = list(_sizes(model, placements))
    if not any(sizes) and torch.distributed.is_initialized() and torch.distributed.get_world_size() > 1:
        raise ValueError(
            "the default scale follows the backbone's weights, which this process does not hold, so the processes "
            "could disagree on it: give FacTConfig a scale"
        )
    smallest = min((size for size in sizes if 0 < size < math.inf), default=0.0)
    return max(1, math.floor(smallest / UNIT_SIZE))


def with_scale(config: Config, model: nn.Module, placements: Sequence[Placement]) -> Config:
    if not isinstance(config, FacTConfig) or config.scale is not None:
        return config
    if config.format not in FORMATS_WITH_INITS or config.init == "authors":
        return dataclasses.replace(config, scale=1.0)
    rank_gain = math.sqrt(UNIT_RANK / config.ranks[-1])
    return dataclasses.replace(config, scale=round(_weight_gain(model, placements) * rank_gain, 2))
