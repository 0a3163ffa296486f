"""From a format's updates to calls of the executor, for a linear on its own and for those in a fused block."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..backends.calls import Adaptation, Band, LinearCall, Update, blocks_of, rows_in
from ..executor import Value, run
from ..numerics import ceil_div
from ..reference import draw_noise


class Strength(NamedTuple):
    scale: float
    dropout: float  # 0 outside training


def noise_for(update: Update[Tensor], bands: Sequence[Band], rows: int) -> Tensor:
    """One draw for each linear, so that a seed drops the same entries with and without fusion."""
    block, rank = update.up.shape[-2:]
    width = sum([ceil_div(band.width, block) for band in bands]) * rank
    return draw_noise((rows, width), update.up.device)


def adaptation(
    update: Update[Tensor], bands: Sequence[Band], strength: Strength, noise: Sequence[Tensor]
) -> Adaptation[Value]:
    operands: Update[Value] = Update(*update)
    return Adaptation(operands, tuple(bands), strength.scale / (1 - strength.dropout), tuple(noise), strength.dropout)


def factored_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    updates: Sequence[Update[Tensor]],
    *,
    bands: Sequence[Band],
    strength: Strength,
    dtype: torch.dtype,
    backend: str,
) -> Tensor:
    """The caller has checked the arguments."""
    noise = [noise_for(updates[0], bands, rows_in(x))] if strength.dropout else []

    # The compiler cannot evaluate a generic annotation, so these are quoted.
    def linear(rows: Tensor, offsets: Tensor | None, adapted: "Adaptation[Value] | None") -> Tensor:
        return run(LinearCall(x, (rows,), (offsets,), dtype, dtype, adapted), backend)[0]

    if len(updates) == 1:
        return linear(weight, bias, adaptation(updates[0], bands, strength, noise))

    def part(start: int, end: int, adapted: "Adaptation[Value] | None") -> "list[Tensor]":
        return [linear(weight[start:end], None if bias is None else bias[start:end], adapted)] if start < end else []

    parts, done = [], 0
    for index, (start, width) in enumerate(blocks_of(bands, updates[0].up.shape[-2])):
        own = [draw.chunk(len(updates), 1)[index] for draw in noise]
        parts += part(done, start, None)
        parts += part(start, start + width, adaptation(updates[index], [Band(0, width)], strength, own))
        done = start + width
    return torch.cat(parts + part(done, weight.shape[0], None), -1)
