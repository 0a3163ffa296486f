"""Tucker: Tensor-Train with core[b, a] = sum_t p[b, a, t] core[t], of which only p is a layer's own."""

from collections.abc import Sequence

from torch import Tensor

from ..calls.updates import Update
from ..checks import MAX_RANK
from ..reference import tucker_core
from .base import Factor, Grid, RoleFactors, stacked, xavier
from .tt import TensorTrain


class Tucker:
    rank_count, max_rank, cuts_fused_linears = 3, MAX_RANK, True

    def shared(self, ranks: Sequence[int], block: int) -> dict[str, Factor]:
        return TensorTrain().shared(ranks[1:], block) | {"core": Factor(ranks, xavier(*ranks[1:]))}

    def own(self, ranks: Sequence[int], block: int, out_features: int, in_features: int) -> dict[str, Factor]:
        grid = Grid.of(out_features, in_features, block)
        return {"p": Factor((*grid, ranks[0]), xavier(ranks[0], ranks[0]))}

    def updates(self, roles: Sequence[RoleFactors]) -> list[Update[Tensor]]:
        return [Update(roles[0]["u"], (tucker_core(roles[0]["core"], stacked(roles, "p")),), roles[0]["v"])]
