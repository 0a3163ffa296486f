"""A head's cross-entropy as cuBLAS's two products and one launch for each slice of the vocabulary.

The host does not know which labels are ignored, so their rows are multiplied. The kernels pass over them.
"""

import torch
from torch import Tensor

from ...calls.loss import LossCall, Scores, check_labels, rows_of, slices
from ...calls.operands import Band, blocks_of
from ...kernels.launch import launch
from ...kernels.loss import scores_kernel, tally_slice_kernel

TALLEST = 8192  # rows at a time
TILE = 2**25  # logits at a time
FEWEST_SLICES = 4  # each costs the host three launches


def _add_product(total: Tensor, a: Tensor, b: Tensor) -> None:
    """Into fp32, whatever the operands' dtype. Only CUDA has that product, and the interpreter runs on a CPU."""
    if total.is_cuda and a.dtype != total.dtype:
        torch.addmm(total, a, b, out_dtype=total.dtype, out=total)
    else:
        total.addmm_(a.float(), b.float())


def _tally(call: LossCall[Tensor], tallies: Tensor, pull: Tensor | None) -> None:
    rows, width = call.x.shape
    bands = slices(len(call.weight), TILE // rows, FEWEST_SLICES)
    tile = call.x.new_empty((rows, bands[0].width))
    for band in bands:
        weight = call.weight[band.start : band.end].to(call.dtype)
        y = tile[:, : band.width]
        if (bias := rows_of(call.bias, band)) is None:
            torch.mm(call.x, weight.T, out=y)
        else:
            torch.addmm(bias.to(call.dtype), call.x, weight.T, out=y)
        settings = call.ignore_index, call.scale, call.cap
        launch(tally_slice_kernel, rows, y, call.labels, tallies, pull, *band, y.stride(0), *settings, WIDTH=width)
        if pull is not None:
            _add_product(pull, y, weight)


class TritonLoss:
    def loss(self, call: LossCall[Tensor], save: bool) -> Scores:
        check_labels(call, on_host=False)
        rows, width = call.x.shape
        x = call.x.to(call.dtype)
        tallies = x.new_zeros((rows, 4), dtype=torch.float32)
        pull = torch.zeros_like(x, dtype=torch.float32) if save else None
        for chunk in blocks_of([Band(0, rows)], TALLEST):
            part = call._replace(x=x[chunk.start : chunk.end], labels=call.labels[chunk.start : chunk.end])
            _tally(part, tallies[chunk.start : chunk.end], rows_of(pull, chunk))
        loss, entropy, margin = (tallies.new_empty(rows) for _ in range(3))
        launch(
            scores_kernel,
            rows,
            tallies,
            call.labels,
            call.weight,
            loss,
            entropy,
            margin,
            pull,
            len(call.weight),
            call.weight.stride(),
            call.ignore_index,
            call.scale,
            call.cap,
            WIDTH=width,
        )
        return Scores(loss, entropy, margin, tallies.new_empty(0) if pull is None else pull)
