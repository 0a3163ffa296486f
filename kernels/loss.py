"""The passes between and after the products of a head's cross-entropy: a running softmax over slices of the vocabulary.

A row's tally is its largest logit `top`, the sums of exp(logit - top) and of that times the logit, and its label's y.
The first three leave the label out. Each program takes one row.
"""

import triton
import triton.language as tl

from ..calls.loss import LOWEST as LOWEST_LOGIT
from .primitives import cast

LOWEST = tl.constexpr(LOWEST_LOGIT)
TILE = tl.constexpr(1024)
# No share is above 1. Lifted by this, fp16 holds all that it could hold of them under any loss scale.
LIFT = tl.constexpr(2.0**15)


@triton.jit
def _logits_and_bend(y: tl.tensor, scale: tl.tensor, cap: tl.tensor) -> tl.tensor:
    """The bend is the soft cap's share of the logit's slope."""
    logits = y * scale
    bend = 1.0
    if cap is not None:
        small = tl.exp(-2.0 * tl.abs(logits))
        size = (1.0 - small) / (1.0 + small)
        logits = cap * tl.where(logits < 0, -size, size)
        bend = 1.0 - size * size
    return logits, bend


@triton.jit(do_not_specialize=["start", "ignore_index"])
def tally_slice_kernel(
    y_ptr: tl.tensor,
    labels_ptr: tl.tensor,
    tallies_ptr: tl.tensor,
    pull_ptr: tl.tensor,
    start: tl.tensor,
    columns: tl.tensor,
    stride: tl.tensor,
    ignore_index: tl.tensor,
    scale: tl.tensor,
    cap: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    """With `pull`, y is replaced by its shares, and the earlier shares' product with the weight fades as top rises."""
    row = tl.program_id(0).to(tl.int64)
    label = tl.load(labels_ptr + row)
    if label != ignore_index:
        y_ptr += row * stride
        tallies_ptr += row * 4
        own = (label - start).to(tl.int32)
        has_label = (own >= 0) & (own < columns)
        picked = tl.load(y_ptr + own, has_label, 0.0).to(tl.float32)
        earlier_total = tl.load(tallies_ptr + 1)
        earlier_moment = tl.load(tallies_ptr + 2)
        earlier_top = tl.where(earlier_total == 0, LOWEST, tl.load(tallies_ptr))

        tops = tl.zeros((TILE,), tl.float32) + earlier_top
        for first in range(0, columns, TILE):
            cols = first + tl.arange(0, TILE)
            logits, _ = _logits_and_bend(tl.load(y_ptr + cols, cols < columns, 0.0).to(tl.float32), scale, cap)
            tops = tl.maximum(tops, tl.where((cols < columns) & (cols != own), logits, LOWEST))
        top = tl.max(tops)
        tl.debug_barrier()  # every thread has read the label's y and the tally before any writes them

        totals = tl.zeros((TILE,), tl.float32)
        moments = tl.zeros((TILE,), tl.float32)
        for first in range(0, columns, TILE):
            cols = first + tl.arange(0, TILE)
            logits, bend = _logits_and_bend(tl.load(y_ptr + cols, cols < columns, 0.0).to(tl.float32), scale, cap)
            shares = tl.exp(tl.where((cols < columns) & (cols != own), logits - top, float("-inf")))
            totals += shares
            moments += shares * tl.maximum(logits, LOWEST)
            if pull_ptr is not None:
                tl.store(y_ptr + cols, cast(shares * bend * LIFT, y_ptr.dtype.element_ty), cols < columns)

        fade = tl.exp(earlier_top - top)
        tl.store(tallies_ptr, top)
        tl.store(tallies_ptr + 1, earlier_total * fade + tl.sum(totals))
        tl.store(tallies_ptr + 2, earlier_moment * fade + tl.sum(moments))
        tl.store(tallies_ptr + 3, picked, has_label)
        if pull_ptr is not None:
            faded = tl.where(top == earlier_top, 0, WIDTH)
            for first in range(0, faded, TILE):
                cols = first + tl.arange(0, TILE)
                pull = tl.load(pull_ptr + row * WIDTH + cols, cols < WIDTH)
                tl.store(pull_ptr + row * WIDTH + cols, pull * fade, cols < WIDTH)


@triton.jit(do_not_specialize=["vocabulary", "ignore_index"])
def scores_kernel(
    tallies_ptr: tl.tensor,
    labels_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    loss_ptr: tl.tensor,
    entropy_ptr: tl.tensor,
    margin_ptr: tl.tensor,
    pull_ptr: tl.tensor,
    vocabulary: tl.tensor,
    weight_strides: tl.tuple,
    ignore_index: tl.tensor,
    scale: tl.tensor,
    cap: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    """`pull` becomes dx."""
    row = tl.program_id(0).to(tl.int64)
    label = tl.load(labels_ptr + row)
    is_kept = (label != ignore_index) & (label >= 0) & (label < vocabulary)
    top = tl.load(tallies_ptr + row * 4)
    total = tl.load(tallies_ptr + row * 4 + 1)
    total = tl.where(total == 0, 1.0, total)
    moment = tl.load(tallies_ptr + row * 4 + 2)
    logit, bend = _logits_and_bend(tl.load(tallies_ptr + row * 4 + 3), scale, cap)

    # loss = log(1 + exp(odds)), where the odds are against the label
    odds = top - logit + tl.log(total)
    small = tl.exp(-tl.abs(odds))
    series = small * (1.0 - small * (0.5 - small * (1.0 / 3 - small * 0.25)))
    loss = tl.where(odds < 0, 0.0, odds) + tl.where(small < 0.03, series, tl.log(1.0 + small))
    others = tl.where(odds < 0, small, 1.0) / (1.0 + small)  # their probability
    tl.store(loss_ptr + row, tl.where(is_kept, loss, 0.0))
    tl.store(entropy_ptr + row, tl.where(is_kept, loss + others * (logit - moment / total), 0.0))
    tl.store(margin_ptr + row, tl.where(is_kept, logit - top, 0.0))

    if pull_ptr is not None:
        gain = others * scale
        if cap is not None:
            gain *= cap
        for first in range(0, WIDTH, TILE):
            cols = first + tl.arange(0, TILE)
            is_read = (cols < WIDTH) & is_kept
            pull = tl.load(pull_ptr + row * WIDTH + cols, is_read, 0.0)
            own = tl.load(weight_ptr + label * weight_strides[0] + cols.to(tl.int64) * weight_strides[1], is_read, 0.0)
            dx = gain * (pull / (total * LIFT) - bend * own.to(tl.float32))
            tl.store(pull_ptr + row * WIDTH + cols, tl.where(is_kept, dx, 0.0), cols < WIDTH)
