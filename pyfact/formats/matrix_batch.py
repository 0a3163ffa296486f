"""Matrix-Batch: block [b, a] of a weight gains v[b, a] u[b, a]^T, and nothing is shared."""

from collections.abc import Sequence

from torch import Tensor

from ..calls.updates import Update
from ..checks import MAX_RANK
from .base import Factor, Grid, RoleFactors, stacked, xavier


def _side_by_side(factors: Tensor) -> Tensor:
    return factors.transpose(0, 1).flatten(1)


class MatrixBatch:
    rank_count, max_rank, cuts_fused_linears = 1, MAX_RANK, True

    def shared(self, ranks: Sequence[int], block: int) -> dict[str, Factor]:
        return {}

    def own(self, ranks: Sequence[int], block: int, out_features: int, in_features: int) -> dict[str, Factor]:
        grid = Grid.of(out_features, in_features, block)
        shape = (*grid, block, ranks[0])
        return {"u": Factor(shape, xavier(block, ranks[0])), "v": Factor(shape, "zeros")}

    def updates(self, roles: Sequence[RoleFactors]) -> list[Update[Tensor]]:
        """In one row or one column of blocks, the rank spaces simply lie side by side."""
        u, v = stacked(roles, "u"), stacked(roles, "v")
        if u.shape[1] == 1:
            return [Update(_side_by_side(u[:, 0]), (), v[:, 0])]
        return [Update(u[row], (), _side_by_side(v[row])) for row in range(u.shape[0])]
