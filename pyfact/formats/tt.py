"""Tensor-Train: block [b, a] of a weight gains v core[b, a]^T u^T."""

from collections.abc import Sequence

from torch import Tensor

from ..calls.updates import Update
from ..checks import MAX_RANK
from .base import Factor, Grid, RoleFactors, xavier


class TensorTrain:
    rank_count, max_rank, cuts_fused_linears = 2, MAX_RANK, True

    def shared(self, ranks: Sequence[int], block: int) -> dict[str, Factor]:
        r1, r2 = ranks
        return {"u": Factor((block, r1), xavier(block, r1)), "v": Factor((block, r2), "zeros")}

    def own(self, ranks: Sequence[int], block: int, out_features: int, in_features: int) -> dict[str, Factor]:
        grid = Grid.of(out_features, in_features, block)
        return {"core": Factor((*grid, *ranks), xavier(*ranks))}

    def updates(self, roles: Sequence[RoleFactors]) -> list[Update[Tensor]]:
        return [Update(roles[0]["u"], tuple([role["core"] for role in roles]), roles[0]["v"])]
