"""Each kind of call as a step of a plan: its results, what its backward pass reads, and where its gradients go."""

from collections.abc import Collection, Sequence
from typing import Generic, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from ..backends import calls, flash, reference
from ..backends.calls import Backend, as_rows
from ..numerics import sum_dtype
from .gradients import Gradients
from .plan import Call, Slot, operands

Named = TypeVar("Named", bound=Call[Slot])
Bound = TypeVar("Bound", bound=Call[Tensor])


class Step(Generic[Named, Bound]):
    """Its results are its `outputs`, and then the `state` that only its backward pass reads."""

    outputs, state = 1, 0

    def __init__(self, call: Named, index: int) -> None:
        self.call = call
        self.results = [Slot(index, position) for position in range(self.outputs + self.state)]

    @property
    def residual(self) -> Slot | None:
        return getattr(self.call, "residual", None)

    def strided(self) -> Sequence[Slot | None]:
        """The operands that keep their strides, since a copy of them would be large. All others are made contiguous."""
        return ()

    def drawn(self) -> tuple[Sequence[Slot], Slot | None]:
        """Dropout's noise, which is not saved, and the smaller mask that is saved in its place."""
        return (), None

    def reads(self, wanted: Collection[Slot]) -> list[Slot]:
        """What the backward pass needs. An addend's value never matters to it."""
        slots = operands(self.call)
        if self.residual is not None:
            slots.remove(self.residual)
        return slots + self.results[self.outputs :]

    def forward(self, backend: Backend, call: Bound, save: bool) -> Sequence[Tensor]:
        raise NotImplementedError

    def backward(self, backend: Backend, call: Bound, results: Sequence[Tensor], grads: Gradients) -> None:
        """Called once one of its outputs has a gradient. What it does not read is a tensor of no size."""
        raise NotImplementedError

    def upstream(self, grads: Gradients) -> Tensor:
        """The gradient of the only output, which is also the residual's."""
        dy = calls.joined(grads.found.pop(self.results[0]))
        grads.add(self.residual, dy)
        return dy


class LinearStep(Step[calls.LinearCall[Slot], calls.LinearCall[Tensor]]):
    state = len(calls.LinearState._fields)

    def strided(self) -> Sequence[Slot | None]:
        return [weight for weight in self.call.weights if weight not in (self.call.x, self.call.residual)]

    def drawn(self) -> tuple[Sequence[Slot], Slot | None]:
        noise = () if self.call.adaptation is None else self.call.adaptation.noise
        return noise, self.results[1 + calls.LinearState._fields.index("keep")] if noise else None

    def reads(self, wanted: Collection[Slot]) -> list[Slot]:
        unused = [slot for slot, used in zip(self.results[1:], calls.state_in_use(self.call), strict=True) if not used]
        call, slots = self.call, [slot for slot in super().reads(wanted) if slot not in (*unused, *self.drawn()[0])]
        if not any(slot in wanted for slot in slots):
            return []
        if call.prologue.is_identity and call.adaptation is None and not any(w in wanted for w in call.weights):
            slots.remove(call.x)
        return slots

    def forward(self, backend: Backend, call: calls.LinearCall[Tensor], save: bool) -> Sequence[Tensor]:
        y, state = backend.linear(call, save)
        return y, *state

    def backward(
        self, backend: Backend, call: calls.LinearCall[Tensor], results: Sequence[Tensor], grads: Gradients
    ) -> None:
        named, dy = self.call, grads.found.pop(self.results[0])
        grads.add_pieces(named.residual, dy)
        down, cores, up = named.adaptation.update if named.adaptation else (None, (), None)
        wanted = calls.LinearGrads(
            grads.wants(named.x), grads.wants(down), any(map(grads.wants, cores)), grads.wants(up)
        )
        if any(wanted):
            found = backend.linear_backward(call, calls.LinearState(*results[1:]), dy, grads.take(named.x), wanted)
            grads.add(named.x, found.x)
            grads.add_terms(down, found.down)
            grads.add_terms(up, found.up)
            if call.adaptation is not None and found.core is not None:
                heights = [len(core) for core in call.adaptation.update.cores]
                for slot, stack in zip(cores, found.core.split(heights, 1), strict=True):
                    grads.add_terms(slot, stack)
        if any(map(grads.wants, named.weights + named.biases)):
            self._unfrozen_backward(call, calls.joined(dy), grads)

    def _unfrozen_backward(self, call: calls.LinearCall[Tensor], dy: Tensor, grads: Gradients) -> None:
        dtype = reference.working_dtype(call.dtype, dy)
        dy = as_rows(reference.apply_scaling(dy, call.scaling)).to(dtype)
        for band, weight, bias in zip(
            calls.side_by_side(call.weights), self.call.weights, self.call.biases, strict=True
        ):
            if grads.wants(weight):
                grads.add(weight, band.of(dy).T @ as_rows(reference.apply_prologue(call.x, call.prologue)[0]).to(dtype))
            if grads.wants(bias):
                grads.add(bias, band.of(dy).sum(0, dtype=sum_dtype(dtype)))


class NormStep(Step[calls.NormCall[Slot], calls.NormCall[Tensor]]):
    state = 1

    def forward(self, backend: Backend, call: calls.NormCall[Tensor], save: bool) -> Sequence[Tensor]:
        return backend.norm(call)

    def backward(
        self, backend: Backend, call: calls.NormCall[Tensor], results: Sequence[Tensor], grads: Gradients
    ) -> None:
        (x, (weight, bias, _, _), _), dy, stats = self.call, self.upstream(grads), results[1]
        if grads.wants(x):
            grads.add(x, backend.norm_backward(call, stats, dy, grads.take(x)))
        if grads.wants(weight):
            grads.add(weight, (as_rows(dy) * ((as_rows(call.x) - stats[:, :1]) * stats[:, 1:])).sum(0))
        if grads.wants(bias):
            grads.add(bias, as_rows(dy).sum(0, dtype=stats.dtype))


class AdapterStep(Step[calls.AdapterCall[Slot], calls.AdapterCall[Tensor]]):
    state = len(calls.AdapterState._fields)

    def forward(self, backend: Backend, call: calls.AdapterCall[Tensor], save: bool) -> Sequence[Tensor]:
        y, state = backend.adapter(call, save)
        return y, *state

    def backward(
        self, backend: Backend, call: calls.AdapterCall[Tensor], results: Sequence[Tensor], grads: Gradients
    ) -> None:
        named, dy = self.call, self.upstream(grads)
        slots = calls.AdapterGrads[Sequence[Slot | None]](
            [named.x], [named.down], named.ups, [named.down_bias], [named.up_bias]
        )
        wanted = calls.AdapterGrads(*(any(map(grads.wants, group)) for group in slots))
        if any(wanted):
            found = backend.adapter_backward(call, calls.AdapterState(*results[1:]), dy, grads.take(named.x), wanted)
            for group, grad in zip(slots, found, strict=True):
                for slot in group:
                    grads.add(slot, grad)


class AttentionStep(Step[calls.AttentionCall[Slot], calls.AttentionCall[Tensor]]):
    def strided(self) -> Sequence[Slot | None]:
        return [self.call.mask]

    def forward(self, backend: Backend, call: calls.AttentionCall[Tensor], save: bool) -> Sequence[Tensor]:
        return [backend.attention(call)]

    def backward(
        self, backend: Backend, call: calls.AttentionCall[Tensor], results: Sequence[Tensor], grads: Gradients
    ) -> None:
        for slot, grad in zip(self.call.sources, backend.attention_backward(call, self.upstream(grads)), strict=True):
            grads.add(slot, grad)


class FlashStep(Step[calls.FlashCall[Slot], calls.FlashCall[Tensor]]):
    state = len(flash.FlashState._fields)

    def reads(self, wanted: Collection[Slot]) -> list[Slot]:
        return [*super().reads(wanted), self.results[0]]

    def forward(self, backend: Backend, call: calls.FlashCall[Tensor], save: bool) -> Sequence[Tensor]:
        out, state = flash.forward(call)
        return out, *state

    def backward(
        self, backend: Backend, call: calls.FlashCall[Tensor], results: Sequence[Tensor], grads: Gradients
    ) -> None:
        found = flash.backward(call, results[0], flash.FlashState(*results[1:]), self.upstream(grads))
        pieces = [found] if len(call.sources) == 1 else [[grad] for grad in found]
        for slot, own in zip(self.call.sources, pieces, strict=True):
            grads.add_pieces(slot, own)


class PfaStep(Step[calls.PfaCall[Slot], calls.PfaCall[Tensor]]):
    outputs = 2

    def reads(self, wanted: Collection[Slot]) -> list[Slot]:
        return [*super().reads(wanted), self.results[1]]

    def forward(self, backend: Backend, call: calls.PfaCall[Tensor], save: bool) -> Sequence[Tensor]:
        return backend.pfa(call)

    def backward(
        self, backend: Backend, call: calls.PfaCall[Tensor], results: Sequence[Tensor], grads: Gradients
    ) -> None:
        (dout, dweights), weights = map(grads.take, self.results), results[1]
        dout = torch.zeros_like(call.frames) if dout is None else dout
        dweights = torch.zeros_like(weights) if dweights is None else dweights
        slots = calls.PfaGrads(self.call.frames, self.call.text, self.call.keys)
        found = backend.pfa_backward(call, weights, dout, dweights, calls.PfaGrads(*map(grads.wants, slots)))
        for slot, grad in zip(slots, found, strict=True):
            grads.add(slot, grad)


class DenseWeightStep(Step[calls.DenseWeightCall[Slot], calls.DenseWeightCall[Tensor]]):
    @property
    def residual(self) -> Slot | None:
        return self.call.weight

    def forward(self, backend: Backend, call: calls.DenseWeightCall[Tensor], save: bool) -> Sequence[Tensor]:
        return [backend.dense_weight(call)]

    def backward(
        self, backend: Backend, call: calls.DenseWeightCall[Tensor], results: Sequence[Tensor], grads: Gradients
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


STEPS: dict[type, type[Step]] = {
    calls.LinearCall: LinearStep,
    calls.NormCall: NormStep,
    calls.AdapterCall: AdapterStep,
    calls.AttentionCall: AttentionStep,
    calls.FlashCall: FlashStep,
    calls.PfaCall: PfaStep,
    calls.DenseWeightCall: DenseWeightStep,
}
