"""What a format must say, and what follows from its `Update`."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

import torch.nn.functional as F
from torch import Tensor

from ..calls.operands import joined
from ..calls.updates import Update
from ..numerics import ceil_div, sum_dtype

RoleFactors = Mapping[str, Tensor]  # the shared ones, and its own


class Factor(NamedTuple):
    shape: Sequence[int]
    start: float | str  # "zeros" or "ones" fills; a number is the bound of a uniform draw


class Grid(NamedTuple):
    """How many blocks of d x d a weight is cut into."""

    rows: int
    columns: int

    @staticmethod
    def of(out_features: int, in_features: int, block: int) -> "Grid":
        return Grid(ceil_div(out_features, block), ceil_div(in_features, block))


def xavier(fan_in: int, fan_out: int) -> float:
    return math.sqrt(6 / (fan_in + fan_out))


class Format(Protocol):
    rank_count: int
    max_rank: int
    cuts_fused_linears: bool  # whether q, k and v in one weight each get factors of their own

    def shared(self, ranks: Sequence[int], block: int) -> dict[str, Factor]:
        """What all layers of one width share."""

    def own(self, ranks: Sequence[int], block: int, out_features: int, in_features: int) -> dict[str, Factor]:
        """What one role of one layer has to itself."""

    def updates(self, roles: Sequence[RoleFactors]) -> list[Update[Tensor]]:
        """One update for the roles' grids, stacked, or, where there is none, one for each of their rows."""


def stacked(roles: Sequence[RoleFactors], name: str) -> Tensor:
    return joined([role[name] for role in roles], 0)


def block_diagonal(blocks: Sequence[Tensor]) -> Tensor:
    """torch's own takes the members of a `vmap` one by one."""
    if len(blocks) == 1:
        return blocks[0]
    widths = [block.shape[1] for block in blocks]
    return joined([F.pad(block, (sum(widths[:i]), sum(widths[i + 1 :]))) for i, block in enumerate(blocks)], 0)


def _diagonal(factor: Tensor, blocks: int) -> Tensor:
    return block_diagonal([factor] * blocks if factor.dim() == 2 else factor.unbind())


def as_pair(updates: Sequence[Update[Tensor]], out_features: int, in_features: int) -> tuple[Tensor, Tensor]:
    """(B, A) in at least fp32, whose product is the update of a weight, as in LoRA."""
    lefts, rights = [], []
    for down, cores, up in updates:
        dtype = sum_dtype(down.dtype)
        left = _diagonal(up.to(dtype), ceil_div(out_features, up.shape[-2]) // len(updates))
        right = _diagonal(down.to(dtype), ceil_div(in_features, down.shape[-2])).T
        if cores:
            middle = joined(cores, 0).to(dtype).permute(0, 3, 1, 2).flatten(2).flatten(0, 1)
            left, right = (left, middle @ right) if middle.shape[0] < middle.shape[1] else (left @ middle, right)
        lefts.append(left)
        rights.append(right)
    return block_diagonal(lefts)[:out_features], joined(rights, 0)[:, :in_features]
