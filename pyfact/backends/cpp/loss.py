"""A head's cross-entropy on the rows that have a label. Each slice of the weight is packed once for all of them."""

import torch
from torch import Tensor

from ...calls.loss import LOWEST, LossCall, Scores, Tally, check_labels, rows_of, scores_from, slices
from ...numerics import ceil_div
from .extension import kernels, matrix, maybe
from .gemm import Multiplier, Term

TALLEST = 2048  # rows at a time; the GEMM packs its weight again after so many
TILE = 2**21  # logits at a time, which stay in the last cache between the two products
PADDING = 32  # or the rows of a strip would all fall into the same sets of the cache


class CppLoss(Multiplier):
    def loss(self, call: LossCall[Tensor], save: bool) -> Scores:
        check_labels(call, on_host=True)
        loss, entropy, margin = by_row = [torch.zeros_like(call.labels, dtype=torch.float32) for _ in range(3)]
        scores = Scores(loss, entropy, margin, loss.new_zeros(call.x.shape if save else (0,)))
        (kept,) = (call.labels != call.ignore_index).nonzero(as_tuple=True)
        for rows in kept.chunk(ceil_div(len(kept), TALLEST)) if len(kept) else ():
            chunk = call._replace(x=call.x[rows].to(call.dtype), labels=call.labels[rows])
            for whole, part in zip(scores if save else by_row, self._score(chunk, save), strict=False):
                whole.index_copy_(0, rows, part)
        return scores

    def _score(self, call: LossCall[Tensor], save: bool) -> Scores:
        rows = len(call.x)
        labels = call.labels.tolist()
        bands = slices(len(call.weight), TILE // rows)
        back = torch.bfloat16 if call.dtype == torch.bfloat16 else torch.float32  # fp16 would underflow
        tile = call.x.new_empty((rows, bands[0].width + PADDING), dtype=torch.float32)
        share_tile = tile if back == tile.dtype else torch.empty_like(tile, dtype=back)
        tallies = tile.new_tensor([LOWEST, 0, 0, 0]).repeat(rows, 1)
        pull = None
        for band in bands:
            weight = call.weight[band.start : band.end]
            y = self.gemm(tile[:, : band.width], [Term(call.x, weight.T)], call.dtype, bias=rows_of(call.bias, band))
            shares = share_tile[:, : band.width] if save else None
            sums = matrix(tallies), maybe(shares), maybe(pull)
            kernels.tally_slice(self.machine, matrix(y), band.start, labels, call.scale, call.cap, *sums)
            if shares is not None:
                pull = self.gemm(tile.new_empty(call.x.shape), [Term(shares, weight)], back, residual=pull)
        return scores_from(call, Tally(*tallies.unbind(1)), pull)
