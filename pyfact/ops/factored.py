"""From a format's updates to a linear call, for a linear on its own and for those in a fused block."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..calls.linear import LinearCall
from ..calls.operands import Band, blocks_of, rows_in
from ..calls.updates import Adaptation, Update
from ..reference import draw_noise
from ..weights import Weight


class Strength(NamedTuple):
    scale: float
    dropout: float  # 0 outside training


def bands_of_each(updates: Sequence[Update[Tensor]], bands: Sequence[Band]) -> list[Sequence[Band]]:
    """One update covers all the bands. Several take one block each, in order."""
    if len(updates) == 1:
        return [bands]
    shares: list[Sequence[Band]] = []
    rest = list(bands)
    for update in updates:
        (start, width), block = rest.pop(0), update.up.shape[-2]
        shares.append([Band(start, min(width, block))])
        if width > block:
            rest.insert(0, Band(start + block, width - block))
    return shares


def noise_for(updates: Sequence[Update[Tensor]], bands: Sequence[Band], layer: Band, rows: int) -> Tensor:
    """Dropout's noise for the layer that gives these columns of a call's output.

    The draw is the one that the layer would make alone, so a seed drops the same entries with and without fusion.
    """
    ranks = [
        update.up.shape[-1]
        for update, share in zip(updates, bands_of_each(updates, bands), strict=True)
        for block in blocks_of(share, update.up.shape[-2])
        if layer.start <= block.start < layer.start + layer.width
    ]
    own_rank = max(ranks)
    call_rank = max([update.up.shape[-1] for update in updates])
    noise = draw_noise((rows, len(ranks) * own_rank), updates[0].up.device)
    if own_rank == call_rank:
        return noise
    return F.pad(noise.view(rows, len(ranks), own_rank), (0, call_rank - own_rank)).flatten(1)


def adaptation(
    updates: Sequence[Update[Tensor]], bands: Sequence[Band], strength: Strength, noise: Sequence[Tensor]
) -> Adaptation[Any]:
    if len(updates) > 1:
        bands = [share[0] for share in bands_of_each(updates, bands)]
    return Adaptation(
        updates=tuple(updates),
        bands=tuple(bands),
        scale=strength.scale / (1 - strength.dropout),
        noise=tuple(noise),
        dropout=strength.dropout,
    )


def lone_call(
    x: Tensor,
    weight: Weight[Tensor],
    bias: Tensor | None,
    updates: Sequence[Update[Tensor]],
    *,
    bands: Sequence[Band],
    strength: Strength,
    dtype: torch.dtype,
    product: Tensor | None = None,
) -> LinearCall[Any]:
    """An adapted linear without neighbours. `product` is what a called weight's layer gave for x."""
    noise = [noise_for(updates, bands, Band(0, weight.shape[0]), rows_in(x))] if strength.dropout else ()
    return LinearCall(
        x=x,
        weights=(weight,),
        biases=(bias,),
        dtype=dtype,
        out_dtype=dtype,
        adaptation=adaptation(updates, bands, strength, noise),
        residual=product,
    )
