"""All factor gradients of a node in one launch, each summed from its terms in a fixed order."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..numerics import ceil_div
from .launch import launch
from .operands import load_tile
from .product import edges

TERMS, COLUMNS = tl.constexpr(16), tl.constexpr(128)


class Sums(NamedTuple):
    """For each total its size, its programs and its stacks; for each stack, the distance between its terms."""

    sizes: tuple[int, ...]
    program_edges: tuple[int, ...]
    stack_edges: tuple[int, ...]
    strides: tuple[int, ...]


@triton.jit
def sum_terms_kernel(stacks: tl.tuple, odd_counts: tl.tuple, totals: tl.tuple, SUMS: tl.constexpr) -> None:
    program = tl.program_id(0)
    for i in tl.static_range(len(totals)):
        if (program >= SUMS.program_edges[i]) & (program < SUMS.program_edges[i + 1]):
            cols = (program - SUMS.program_edges[i]) * COLUMNS + tl.arange(0, COLUMNS)
            total = tl.zeros((TERMS, COLUMNS), tl.float32)
            for j in tl.static_range(tl.constexpr(SUMS.stack_edges[i]), tl.constexpr(SUMS.stack_edges[i + 1])):
                for n0 in range(0, odd_counts[j] // 2, TERMS):
                    terms = n0 + tl.arange(0, TERMS).to(tl.int64)
                    ok = (terms < odd_counts[j] // 2)[:, None] & (cols < SUMS.sizes[i])[None, :]
                    total += load_tile(stacks[j], terms, cols, ok, SUMS.strides[j])
            tl.store(totals[i] + cols, tl.sum(total, 0), cols < SUMS.sizes[i])


def sum_terms(groups: Sequence[Sequence[Tensor]]) -> list[Tensor]:
    """Each group's stacks, summed over their first axis and with each other. Each term is contiguous."""
    totals = [group[0].new_empty(group[0].shape[1:], dtype=torch.float32) for group in groups]
    stacks, sizes = tuple(stack for group in groups for stack in group), tuple(total.numel() for total in totals)
    programs = edges([ceil_div(size, COLUMNS.value) for size in sizes])
    # Triton would compile again for a number in a tuple that is 1 or a multiple of 16.
    odd_counts = tuple(2 * len(stack) + 1 for stack in stacks)
    sums = Sums(sizes, programs, edges([len(group) for group in groups]), tuple(stack.stride(0) for stack in stacks))
    launch(sum_terms_kernel, programs[-1], stacks, odd_counts, tuple(totals), SUMS=sums)
    return totals
