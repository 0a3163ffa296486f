"""The low-rank term of a linear, and its arithmetic in plain torch."""

from collections.abc import Sequence
from typing import Generic, NamedTuple

import torch
from torch import Tensor

from ..numerics import sum_dtype
from .operands import Band, T, blocks_of, joined


class Update(NamedTuple, Generic[T]):
    """Any format, in the one form that the kernels take: t_a = z_a down_a, h = t core, and block b gains h_b up_b^T.

    A factor is [d, rank] if all blocks share it, else [blocks, d, rank]. The two may differ in d.
    The core is [B, A, r1, r2], given in pieces along B; with none it is the identity.
    """

    down: T
    cores: tuple[T, ...]
    up: T


class Adaptation(NamedTuple, Generic[T]):
    """Updates on some bands of a linear's output. No band spans two weights.

    One update covers all the bands. Several have no cores and one band each, which is a single block. Each of those
    takes as many columns of h as the widest. A back end is given them as one.
    Dropout keeps the entries of h whose noise is at least `dropout`, and `scale` makes up for it.
    """

    updates: tuple[Update[T], ...]
    bands: tuple[Band, ...]
    scale: float
    noise: tuple[T, ...] = ()  # fp32 draws that lie side by side as [rows, h's width]; the backward pass has none
    dropout: float = 0.0

    @property
    def update(self) -> Update[T]:
        (only,) = self.updates
        return only


def _factors(factor: Tensor, blocks: Sequence[Band], dtype: torch.dtype) -> list[Tensor]:
    factor = factor.to(dtype)
    return [(factor if factor.dim() == 2 else factor[index])[: block.width] for index, block in enumerate(blocks)]


def project(wide: Tensor, blocks: Sequence[Band], factor: Tensor) -> Tensor:
    return torch.cat([b.of(wide) @ f for b, f in zip(blocks, _factors(factor, blocks, wide.dtype), strict=True)], -1)


def add_expanded(wide: Tensor, blocks: Sequence[Band], narrow: Tensor, factor: Tensor) -> None:
    for block, slot, f in zip(blocks, narrow.chunk(len(blocks), 1), _factors(factor, blocks, wide.dtype), strict=True):
        block.of(wide).addmm_(slot, f.T)


def outer(wide: Tensor, blocks: Sequence[Band], narrow: Tensor, like: Tensor) -> Tensor:
    total = like.new_zeros(like.shape, dtype=sum_dtype(wide.dtype))
    for index, (block, slot) in enumerate(zip(blocks, narrow.chunk(len(blocks), 1), strict=True)):
        (total if like.dim() == 2 else total[index])[: block.width] += block.of(wide).T @ slot
    return total[None]


def core_matrix(cores: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    return joined(cores, 0).permute(1, 2, 0, 3).flatten(2).flatten(0, 1).to(dtype)


def in_and_out_blocks(adaptation: Adaptation[Tensor], in_width: int) -> tuple[list[Band], list[Band]]:
    down, _, up = adaptation.update
    return blocks_of([Band(0, in_width)], down.shape[-2]), blocks_of(adaptation.bands, up.shape[-2])


def scale_and_drop(narrow: Tensor, adaptation: Adaptation[Tensor], keep: Tensor) -> Tensor:
    return narrow * adaptation.scale * keep if adaptation.noise else narrow * adaptation.scale


def with_update(y: Tensor, z: Tensor, adaptation: Adaptation[Tensor]) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """y plus the update on z, and t, h and dropout's mask. It writes nothing in place, so any transform traces it."""
    down, cores, up = adaptation.update
    noise = adaptation.noise
    ins, outs = in_and_out_blocks(adaptation, z.shape[-1])
    h, t = project(z, ins, down), z.new_empty((*z.shape[:-1], 0))
    keep = (
        joined(noise).view(*z.shape[:-1], sum([n.shape[1] for n in noise])) >= adaptation.dropout if noise else t.bool()
    )
    if cores:
        t, h = h, h @ core_matrix(cores, z.dtype)
    h, pieces, done = scale_and_drop(h, adaptation, keep), [], 0
    for block, slot, factor in zip(outs, h.chunk(len(outs), -1), _factors(up, outs, z.dtype), strict=True):
        if done < block.start:
            pieces.append(y[..., done : block.start])
        pieces.append(block.of(y) + slot @ factor.T)
        done = block.start + block.width
    return joined([*pieces, y[..., done:]] if done < y.shape[-1] else pieces), t, h, keep
