"""A mixed batch's calls as launches of the gathered kernels. Their number does not depend on the mix."""

import functools

import torch
from torch import Tensor

from ...calls.bank import ALIGNMENT, Gathered
from ...calls.linear import LinearCall, LinearState
from ...kernels import gathered as kernels
from ...kernels.product import Scaling
from ...kernels.tiles import is_aligned
from .linear import TritonLinear, forward_product, multiplied, scaling_of

UNSCALED = Scaling()


@functools.cache
def _on_device(sites: tuple[tuple[int, int], ...], device: torch.device) -> Tensor:
    return torch.tensor(sites, dtype=torch.int32, device=device)


def _runs(gathered: Gathered, rows: int) -> kernels.Runs:
    mix, sites = gathered
    per_share, aligned = mix.rows_per_share(rows), mix.aligned and is_aligned(*[column for _, column in sites])
    listed = _on_device(sites, mix.directory.device)
    return kernels.Runs(mix.directory, listed, per_share, mix.longest * per_share, ALIGNMENT if aligned else 1)


def _add(
    y: Tensor, x: Tensor, gathered: Gathered, dtype: torch.dtype, scaling: Scaling = UNSCALED, tokens: int = 1
) -> None:
    runs, t = _runs(gathered, len(x)), x.new_empty((len(x), len(gathered.sites) * max(gathered.depth, 1)), dtype=dtype)
    kernels.shrink(t, x, runs, gathered.most_downs, dtype)
    kernels.expand(y, t, runs, scaling, tokens)


class TritonGathered(TritonLinear):
    def gathered_linear(self, call: LinearCall[Tensor], gathered: Gathered) -> Tensor:
        product, scaling = forward_product(call, LinearState.allocate(call)), scaling_of(call.scaling)
        z, y = multiplied(product, self.fused_tiles, scaling, call.residual, call.out_dtype)
        _add(y, z, gathered, call.dtype, scaling, product.tokens)
        return y.view(*call.x.shape[:-1], y.shape[1])

    def add_gathered(self, y: Tensor, x: Tensor, gathered: Gathered, dtype: torch.dtype) -> None:
        _add(y, x, gathered, dtype)

    def gathered_head(self, out: Tensor, x: Tensor, gathered: Gathered) -> None:
        kernels.shrink(out, x, _runs(gathered, len(x)), gathered.most_downs, out.dtype)
