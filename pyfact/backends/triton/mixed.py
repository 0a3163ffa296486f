"""A mixed batch's calls as launches of the gathered kernels. Their number does not depend on the mix."""

import functools

import torch
from torch import Tensor

from ...kernels import gathered as kernels
from ...kernels.product import Scaling
from ...kernels.tiles import is_aligned
from ..bank import ALIGNMENT, Gathered

UNSCALED = Scaling()


@functools.cache
def _on_device(sites: tuple[tuple[int, int], ...], device: torch.device) -> Tensor:
    return torch.tensor(sites, dtype=torch.int32, device=device)


def _runs(gathered: Gathered, rows: int) -> kernels.Runs:
    mix, sites = gathered
    per_share, aligned = mix.rows_per_share(rows), mix.aligned and is_aligned(*[column for _, column in sites])
    listed = _on_device(sites, mix.directory.device)
    return kernels.Runs(mix.directory, listed, per_share, mix.longest * per_share, ALIGNMENT if aligned else 1)


def head(out: Tensor, x: Tensor, gathered: Gathered) -> None:
    kernels.shrink(out, x, _runs(gathered, len(x)), gathered.most_downs, out.dtype)


def add(
    y: Tensor, x: Tensor, gathered: Gathered, dtype: torch.dtype, scaling: Scaling = UNSCALED, tokens: int = 1
) -> None:
    runs, t = _runs(gathered, len(x)), x.new_empty((len(x), len(gathered.sites) * max(gathered.depth, 1)), dtype=dtype)
    kernels.shrink(t, x, runs, gathered.most_downs, dtype)
    kernels.expand(y, t, runs, scaling, tokens)
