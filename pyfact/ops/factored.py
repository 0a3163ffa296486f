"""From a format's updates to calls of the executor, for a linear on its own and for those in a fused block."""

from collections.abc import Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor

from ..calls.linear import LinearCall
from ..calls.operands import Band, rows_in, working_dtype
from ..calls.updates import Adaptation, Update, with_update
from ..executor import Value, run
from ..numerics import ceil_div
from ..reference import draw_noise


class Strength(NamedTuple):
    scale: float
    dropout: float  # 0 outside training


def _rank_width(update: Update[Tensor], bands: Sequence[Band]) -> int:
    block, rank = update.up.shape[-2:]
    return sum([ceil_div(band.width, block) for band in bands]) * rank


def noise_for(update: Update[Tensor], bands: Sequence[Band], rows: int) -> Tensor:
    """One draw for each linear, so that a seed drops the same entries with and without fusion."""
    return draw_noise((rows, _rank_width(update, bands)), update.up.device)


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


def _noise_of_each(
    updates: Sequence[Update[Tensor]], shares: Sequence[Sequence[Band]], x: Tensor, strength: Strength
) -> list[Sequence[Tensor]]:
    if not strength.dropout:
        return [() for _ in updates]
    widths = [_rank_width(update, share) for update, share in zip(updates, shares, strict=True)]
    return [[draw] for draw in draw_noise((rows_in(x), sum(widths)), x.device).split(widths, 1)]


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
    shares = bands_of_each(updates, bands)
    noise = _noise_of_each(updates, shares, x, strength)

    # The compiler cannot evaluate a generic annotation, so these are quoted.
    def linear(rows: Tensor, offsets: Tensor | None, adapted: "Adaptation[Value] | None") -> Tensor:
        return run(LinearCall(x, (rows,), (offsets,), dtype, dtype, adapted), backend)[0]

    if len(updates) == 1:
        return linear(weight, bias, adaptation(updates[0], bands, strength, noise[0]))

    def part(start: int, end: int, adapted: "Adaptation[Value] | None") -> "list[Tensor]":
        return [linear(weight[start:end], None if bias is None else bias[start:end], adapted)] if start < end else []

    parts, done = [], 0
    for update, ((start, width),), own in zip(updates, shares, noise, strict=True):
        parts += part(done, start, None)
        parts += part(start, start + width, adaptation(update, [Band(0, width)], strength, own))
        done = start + width
    return torch.cat(parts + part(done, weight.shape[0], None), -1)


def plus_updates(
    y: Tensor, x: Tensor, updates: Sequence[Update[Tensor]], bands: Sequence[Band], strength: Strength
) -> Tensor:
    """For a frozen weight that the kernels cannot read: y is what it gave for x. This runs in plain PyTorch."""
    shares, z = bands_of_each(updates, bands), x.to(working_dtype(y.dtype, x))
    total = y
    for update, share, noise in zip(updates, shares, _noise_of_each(updates, shares, x, strength), strict=True):
        total = with_update(total, z, cast("Adaptation[Tensor]", adaptation(update, share, strength, noise)))[0]
    return total.to(y.dtype)
