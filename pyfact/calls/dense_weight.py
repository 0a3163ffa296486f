"""A dense weight with its FacT update added."""

from collections.abc import Sequence
from typing import Generic, NamedTuple

import torch.nn.functional as F
from torch import Tensor

from .. import reference as formulas
from .gradients import Gradients
from .operands import T
from .slots import Slot
from .step import Step


class DenseWeightCall(NamedTuple, Generic[T]):
    """Block [b, a] of the result is that of the weight, plus scale * v core[b, a]^T u^T."""

    weight: T
    u: T
    core: T
    v: T
    scale: float


class DenseWeightTwin:
    def dense_weight(self, call: DenseWeightCall[Tensor]) -> Tensor:
        return formulas.tt_weight(call.weight, call.u, call.core, call.v, scale=call.scale)


class DenseWeightStep(Step[DenseWeightCall[Slot], DenseWeightCall[Tensor], DenseWeightTwin]):
    @property
    def residual(self) -> Slot | None:
        return self.call.weight

    def forward(self, backend: DenseWeightTwin, call: DenseWeightCall[Tensor], save: bool) -> Sequence[Tensor]:
        return [backend.dense_weight(call)]

    def backward(
        self, backend: DenseWeightTwin, call: DenseWeightCall[Tensor], results: Sequence[Tensor], grads: Gradients
    ) -> None:
        (_, u, core, v, scale), grad = call, self.upstream(grads)
        block = u.shape[0]
        padded = F.pad(grad.to(u.dtype) * scale, (0, -grad.shape[1] % block, 0, -grad.shape[0] % block))
        blocks = padded.reshape(core.shape[0], block, core.shape[1], block).transpose(1, 2)
        if grads.wants(self.call.u):
            grads.add(self.call.u, (blocks.mT @ v @ core.mT).sum((0, 1)))
        if grads.wants(self.call.core):
            grads.add(self.call.core, (blocks @ u).mT @ v)
        if grads.wants(self.call.v):
            grads.add(self.call.v, (blocks @ u @ core).sum((0, 1)))
