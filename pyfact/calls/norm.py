"""A norm that no linear takes in."""

from collections.abc import Sequence
from typing import Generic, NamedTuple

import torch
from torch import Tensor

from .gradients import Gradients
from .neighbours import Norm, normalize, normalize_backward
from .operands import T, as_rows, plus
from .slots import Slot
from .step import Step


class NormCall(NamedTuple, Generic[T]):
    x: T
    norm: Norm[T]
    out_dtype: torch.dtype
    residual: T | None = None  # the step adds it to what the back end gives


class NormTwin:
    def norm(self, call: NormCall[Tensor]) -> tuple[Tensor, Tensor]:
        """The output, and each row's mean and reciprocal deviation."""
        y, stats = normalize(call.x, call.norm)
        return y.to(call.out_dtype), stats

    def norm_backward(self, call: NormCall[Tensor], stats: Tensor, dy: Tensor, addend: Tensor | None) -> Tensor:
        return plus(normalize_backward(call.x, call.norm, stats, dy), addend)


class NormStep(Step[NormCall[Slot], NormCall[Tensor], NormTwin]):
    state = 1

    def forward(self, backend: NormTwin, call: NormCall[Tensor], save: bool) -> Sequence[Tensor]:
        y, stats = backend.norm(call)
        return plus(y, call.residual), stats

    def backward(self, backend: NormTwin, call: NormCall[Tensor], results: Sequence[Tensor], grads: Gradients) -> None:
        x, weight, bias = self.call.x, self.call.norm.weight, self.call.norm.bias
        dy = self.upstream(grads).to(call.out_dtype)
        stats = results[1]
        if grads.wants(x):
            grads.add(x, backend.norm_backward(call, stats, dy, grads.take(x)))
        if grads.wants(weight):
            grads.add(weight, (as_rows(dy) * ((as_rows(call.x) - stats[:, :1]) * stats[:, 1:])).sum(0))
        if grads.wants(bias):
            grads.add(bias, as_rows(dy).sum(0, dtype=stats.dtype))
