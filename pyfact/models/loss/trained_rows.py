"""The fused loss of a head in which some rows train.

The op scores the frozen rows, with the others muted by their bias. The few trained logits then join its softmax.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...calls.loss import LossCall, logits_and_slope
from ...executor import run
from ...nn.overlaid import WithRows
from ...numerics import sum_dtype, without_autocast
from ...ops.loss import score_rows

_MUTE = 3e4  # fp16 holds it


def _on_frozen_rows(call: LossCall[Any], ids: Tensor) -> LossCall[Any]:
    """A frozen row stands in for a label that trains."""
    weight = call.weight
    bias = weight.new_zeros(len(weight)) if call.bias is None else call.bias
    is_taken = (torch.arange(len(weight), device=weight.device) == call.ignore_index).index_fill_(0, ids, True)
    trains = (call.labels[:, None] == ids).any(1) & (call.labels != call.ignore_index)
    return call._replace(
        bias=bias.index_fill(0, ids, -math.copysign(_MUTE, call.scale * (call.cap or 1))),
        labels=call.labels.where(~trains, is_taken.int().argmin()),
    )


def _logits(call: LossCall[Tensor], table: WithRows, picked: Tensor) -> tuple[Tensor, Tensor]:
    """Of each row of x: the logit of its `picked` frozen row, and those of all the trained rows."""

    def rounded(operand: Tensor) -> Tensor:
        return operand.to(call.dtype).to(sum_dtype(call.dtype))

    x = rounded(call.x)
    with without_autocast(x.device):
        frozen = (x * rounded(call.weight[picked])).sum(1)
        trained = F.linear(x, rounded(table.rows))
    if call.bias is not None:
        frozen = frozen + call.bias[picked]
        trained = trained + call.bias[table.ids]
    return logits_and_slope(call, frozen)[0], logits_and_slope(call, trained)[0]


def score_with(table: WithRows | None, call: LossCall[Any], backend: str) -> tuple[Tensor, Tensor, Tensor]:
    """As `score_rows`, for a head that has this table's rows in place of its own."""
    if table is None:
        return score_rows(call, backend)
    frozen = _on_frozen_rows(call, table.ids)
    frozen_loss, frozen_entropy, margin = run(frozen, backend, outputs=3)
    is_kept = call.labels != call.ignore_index
    is_label = call.labels[:, None] == table.ids
    trains = is_label.any(1)
    picked, trained = _logits(call, table, frozen.labels.where(is_kept, 0))
    target = (trained * is_label).sum(1).where(trains, picked)

    log_sum = (frozen_loss + picked)[:, None]  # of the op's softmax; what follows is in proportion to that sum
    floor = abs(call.cap or 0.0)  # a soft cap lifts each muted logit to minus this
    muted = len(table.ids) * (-floor - log_sum).exp() if floor else torch.zeros_like(log_sum)
    muted = muted * is_kept[:, None]
    growth = torch.cat([torch.log1p(-muted), trained - log_sum], 1).logsumexp(1, keepdim=True)
    loss = frozen_loss + growth[:, 0] + (picked - target)

    with torch.no_grad():
        frozen_mean = (log_sum - frozen_entropy[:, None] + muted * floor) * (-growth).exp()
        trained_mean = ((trained - log_sum - growth).exp() * trained).sum(1, keepdim=True)
        entropy = (log_sum + growth - frozen_mean - trained_mean)[:, 0]
        beats_frozen = (target > picked - margin.clamp(max=0)).where(trains, margin > 0)
        beats_trained = target > trained.masked_fill(is_label, -torch.inf).amax(1)
    return loss.where(is_kept, 0), entropy.where(is_kept, 0), beats_frozen & beats_trained & is_kept
