"""Parameter-free frame-aware attention."""

from collections.abc import Collection, Sequence
from typing import Generic, NamedTuple

import torch
from torch import Tensor

from .. import reference as formulas
from .gradients import Gradients
from .operands import T
from .slots import Slot
from .step import Step


class PfaCall(NamedTuple, Generic[T]):
    frames: T
    text: T
    keys: T | None  # None scores each frame's own CLS token
    mask: T | None
    temperature: float
    mean: bool


class PfaGrads(NamedTuple, Generic[T]):
    frames: T
    text: T
    keys: T


def _frame_keys(call: PfaCall[Tensor]) -> Tensor:
    return call.frames[:, :, 0] if call.keys is None else call.keys


class PfaTwin:
    def pfa(self, call: PfaCall[Tensor]) -> tuple[Tensor, Tensor]:
        """The weighted frames, and the weights."""
        weights = formulas.frame_weights(_frame_keys(call), call.text, call.mask, call.temperature, call.mean)
        return formulas.weigh_frames(call.frames, weights, call.mask), weights

    def pfa_backward(
        self, call: PfaCall[Tensor], weights: Tensor, dout: Tensor, dweights: Tensor, wanted: PfaGrads[bool]
    ) -> PfaGrads[Tensor | None]:
        keys = _frame_keys(call).to(weights.dtype)
        dweights = dweights + (dout[:, :, 1:].to(weights.dtype) * call.frames[:, :, 1:]).sum((2, 3))
        if call.mask is not None:
            keys, dweights = keys.where(call.mask[..., None], 0), dweights.where(call.mask, 0)
        expected = (weights * dweights).sum(1, keepdim=True) / weights.sum(1, keepdim=True).clamp(min=0.5)
        dscores = (weights * (dweights - expected) / call.temperature)[..., None]
        dkeys = dscores * call.text[:, None]
        dframes = formulas.weigh_frames(dout, weights, call.mask) if wanted.frames else None
        if dframes is not None and call.keys is None:
            dframes[:, :, 0] += dkeys
        return PfaGrads(dframes, (dscores * keys).sum(1) if wanted.text else None, dkeys if wanted.keys else None)


class PfaStep(Step[PfaCall[Slot], PfaCall[Tensor], PfaTwin]):
    outputs = 2

    def reads(self, wanted: Collection[Slot]) -> list[Slot]:
        return [*super().reads(wanted), self.results[1]]

    def forward(self, backend: PfaTwin, call: PfaCall[Tensor], save: bool) -> Sequence[Tensor]:
        return backend.pfa(call)

    def backward(self, backend: PfaTwin, call: PfaCall[Tensor], results: Sequence[Tensor], grads: Gradients) -> None:
        (dout, dweights), weights = map(grads.take, self.results), results[1]
        dout = torch.zeros_like(call.frames) if dout is None else dout
        dweights = torch.zeros_like(weights) if dweights is None else dweights
        slots = PfaGrads(self.call.frames, self.call.text, self.call.keys)
        found = backend.pfa_backward(call, weights, dout, dweights, PfaGrads(*map(grads.wants, slots)))
        for slot, grad in zip(slots, found, strict=True):
            grads.add(slot, grad)
