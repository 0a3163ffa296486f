"""LoRA: a weight of any shape gains b a, and nothing is shared."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..calls.updates import Update
from ..checks import MAX_LORA_RANK
from .base import Factor, RoleFactors, stacked


class Lora:
    rank_count, max_rank, cuts_fused_linears = 1, MAX_LORA_RANK, False

    def shared(self, ranks: Sequence[int], block: int) -> dict[str, Factor]:
        return {}

    def own(self, ranks: Sequence[int], block: int, out_features: int, in_features: int) -> dict[str, Factor]:
        """They start as PEFT's do."""
        return {
            "a": Factor((ranks[0], in_features), in_features**-0.5),
            "b": Factor((out_features, ranks[0]), "zeros"),
        }

    def updates(self, roles: Sequence[RoleFactors]) -> list[Update[Tensor]]:
        """The rank spaces of pairs of one shape lie side by side."""
        if len(roles) > 1 and all([role["b"].shape == roles[0]["b"].shape for role in roles]):
            return [Update(stacked(roles, "a").T, (), torch.stack([role["b"] for role in roles]))]
        return [Update(role["a"].T, (), role["b"]) for role in roles]
