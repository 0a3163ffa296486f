"""A frozen head and its cross-entropy, on a slice of the vocabulary at a time, so that the logits never exist whole."""

from collections.abc import Collection, Sequence
from typing import Generic, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..compat.torch import assert_on_device, is_fake
from ..numerics import ceil_div, sum_dtype
from .gradients import Gradients
from .operands import Band, T, blocks_of, in_dtype, working_dtype
from .slots import Slot
from .step import Step

LOWEST = -1e30  # stands for the largest of no logits, since two infinities have no difference
SLICE_UNIT = 128


class LossCall(NamedTuple, Generic[T]):
    """With y = x weightᵀ + bias, the logits are scale y, or cap tanh(scale y). Only x gets a gradient."""

    x: T  # [rows, width]
    weight: T
    bias: T | None
    labels: T  # [rows], in int64
    ignore_index: int
    scale: float
    cap: float | None
    dtype: torch.dtype


class Scores(NamedTuple):
    """Of each row, in at least fp32. All are zero where the label is ignored."""

    loss: Tensor
    entropy: Tensor
    margin: Tensor  # the label's logit less the largest other
    dx: Tensor  # the gradient of the row's own loss, which is the state


class Tally(NamedTuple):
    """What the slices so far have shown of each row. The sums leave out the label, so a sure one cancels nothing."""

    top: Tensor  # the largest logit
    total: Tensor  # of exp(logit - top)
    moment: Tensor  # of exp(logit - top) logit
    picked: Tensor  # the label's y


def slices(vocabulary: int, widest: int, fewest: int = 8) -> list[Band]:
    count = max(ceil_div(vocabulary, widest), fewest)
    return blocks_of([Band(0, vocabulary)], ceil_div(vocabulary, count * SLICE_UNIT) * SLICE_UNIT)


def rows_of(stored: Tensor | None, band: Band) -> Tensor | None:
    return None if stored is None else stored[band.start : band.end]


def check_labels(call: LossCall[Tensor], on_host: bool) -> None:
    vocabulary = len(call.weight)
    is_valid = (call.labels.clamp(0, vocabulary - 1) == call.labels) | (call.labels == call.ignore_index)
    rule = f"a label must be from 0 to {vocabulary - 1}, or {call.ignore_index} to be ignored"
    if not on_host:
        assert_on_device(is_valid.all(), rule)
    elif not is_valid.all():
        raise IndexError(f"{call.labels[~is_valid][0]} is out of bounds: {rule}")


def logits_and_slope(call: LossCall[Tensor], y: Tensor) -> tuple[Tensor, Tensor | float]:
    if call.cap is None:
        return call.scale * y, call.scale
    squashed = torch.tanh(call.scale * y)
    return call.cap * squashed, call.cap * call.scale * (1 - squashed * squashed)


def scores_from(call: LossCall[Tensor], tally: Tally, pull: Tensor | None) -> Scores:
    """For rows that all have a label. `pull` is the sum of exp(logit - top) times the logit's gradient."""
    logit, slope = logits_and_slope(call, tally.picked)
    total = tally.total.masked_fill(tally.total == 0, 1)  # top is then LOWEST
    odds = tally.top - logit + total.log()  # against the label, as a logarithm
    loss = -F.logsigmoid(-odds)
    others = odds.sigmoid()  # their probability
    entropy = loss + others * (logit - tally.moment / total)
    if pull is None:
        return Scores(loss, entropy, logit - tally.top, loss.new_empty(0))
    dx = (pull * (others / total)[:, None]).addcmul_(call.weight[call.labels], (others * slope)[:, None], value=-1)
    return Scores(loss, entropy, logit - tally.top, dx)


class LossTwin:
    def loss(self, call: LossCall[Tensor], save: bool) -> Scores:
        check_labels(call, on_host=call.x.is_cpu and not is_fake(call.x))
        is_kept = call.labels != call.ignore_index
        labels = call.labels.where(is_kept, 0)
        wide = sum_dtype(call.dtype)
        working = working_dtype(call.dtype, call.x)
        back = wide if working == torch.float16 else working  # small probabilities would underflow
        x = call.x.to(working)
        zeros = x.new_zeros(x.shape[0], dtype=wide)
        tally = Tally(top=zeros + LOWEST, total=zeros, moment=zeros, picked=zeros)
        pull = torch.zeros_like(x, dtype=wide)
        for band in slices(len(call.weight), 4096):
            weight = call.weight[band.start : band.end]
            y = F.linear(x, weight.to(working), in_dtype(rows_of(call.bias, band), working)).to(wide)
            is_label = torch.arange(band.start, band.end, device=x.device) == labels[:, None]
            logits, slope = logits_and_slope(call, y)
            logits = logits.masked_fill(is_label, -torch.inf)
            top = torch.maximum(tally.top, logits.detach().amax(1))
            fade = (tally.top - top).exp()
            shares = (logits - top[:, None]).exp()
            tally = Tally(
                top=top,
                total=tally.total * fade + shares.sum(1),
                moment=tally.moment * fade + (shares * logits.clamp(min=LOWEST)).sum(1),
                picked=tally.picked + y.where(is_label, 0).sum(1),
            )
            if save:
                pull = pull * fade[:, None] + (shares * slope).to(back) @ weight.to(back)
        *by_row, dx = scores_from(call._replace(labels=labels), tally, pull if save else None)
        loss, entropy, margin = (each.where(is_kept, 0) for each in by_row)
        return Scores(loss, entropy, margin, dx.where(is_kept[:, None], 0) if save else dx)


class LossStep(Step[LossCall[Slot], LossCall[Tensor], LossTwin]):
    """Only the first output is differentiated. The state stays in fp32 until it has met a loss scale."""

    outputs = 3
    state = 1

    def strided(self) -> Sequence[Slot | None]:
        return (self.call.weight,)

    def reads(self, wanted: Collection[Slot]) -> list[Slot]:
        return self.results[self.outputs :]

    def forward(self, backend: LossTwin, call: LossCall[Tensor], save: bool) -> Sequence[Tensor]:
        return backend.loss(call, save)

    def backward(self, backend: LossTwin, call: LossCall[Tensor], results: Sequence[Tensor], grads: Gradients) -> None:
        if (dloss := grads.take(self.results[0])) is not None:
            grads.add(self.call.x, results[-1] * dloss[:, None])
