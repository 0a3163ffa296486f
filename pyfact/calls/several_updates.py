"""Several updates as the one that a kernel takes, and its gradients as theirs.

The ways down lie side by side, and the ways up are the blocks of one factor. Zeros fill what is narrower or lower.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from .updates import Update


def _as_matrix(down: Tensor, in_width: int) -> Tensor:
    """A factor with a block for each part of the input is a block-diagonal matrix."""
    if down.dim() == 2:
        return down
    blocks, block, rank = down.shape
    diagonal = down.permute(1, 2, 0).diag_embed()  # [block, rank, blocks, blocks]
    return diagonal.permute(2, 0, 3, 1).reshape(blocks * block, blocks * rank)[:in_width]


def _padded(matrix: Tensor, height: int, width: int) -> Tensor:
    if matrix.shape == (height, width):
        return matrix
    return F.pad(matrix, (0, width - matrix.shape[1], 0, height - matrix.shape[0]))


def as_one(updates: Sequence[Update[Tensor]], in_width: int) -> Update[Tensor]:
    height = max([update.up.shape[0] for update in updates])
    rank = max([update.up.shape[1] for update in updates])
    downs = [_padded(_as_matrix(update.down, in_width), in_width, rank) for update in updates]
    ups = [_padded(update.up, height, rank) for update in updates]
    return Update(down=torch.cat(downs, 1), cores=(), up=torch.stack(ups))


def down_terms(stack: Tensor, updates: Sequence[Update[Tensor]]) -> list[Tensor]:
    """Each update's share of a stack of terms for the joined way down."""
    shares = []
    for update, columns in zip(updates, stack.chunk(len(updates), -1), strict=True):
        own = columns[..., : update.up.shape[1]]
        if update.down.dim() == 3:
            blocks, block, rank = update.down.shape
            grid = F.pad(own, (0, 0, 0, blocks * block - own.shape[1])).reshape(-1, blocks, block, blocks, rank)
            own = grid.diagonal(dim1=1, dim2=3).permute(0, 3, 1, 2)
        shares.append(own.contiguous())
    return shares


def up_terms(stack: Tensor, updates: Sequence[Update[Tensor]]) -> list[Tensor]:
    shapes = [update.up.shape for update in updates]
    return [stack[:, index, :height, :rank].contiguous() for index, (height, rank) in enumerate(shapes)]
