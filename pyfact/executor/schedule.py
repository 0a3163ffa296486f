"""A plan made ready to run in both directions: which slots need gradients, which are saved, and when each is freed."""

import functools
from collections.abc import Sequence

from torch import Tensor

from ..calls import STEPS, Backend
from ..calls.gradients import Gradients
from ..calls.slots import INPUT, Slot, operands, with_operands
from .plan import Plan, from_text


class Schedule:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.steps = [STEPS[type(call)](call, index) for index, call in enumerate(plan.steps)]
        self.inputs = [Slot(INPUT, position) for position in range(len(plan.trained))]
        self.wanted = {slot for slot, trained in zip(self.inputs, plan.trained, strict=True) if trained}
        read: dict[Slot, None] = {}
        for step in self.steps:
            if self.wanted.intersection(operands(step.call)):
                self.wanted.update(step.results[: step.outputs])
                read |= dict.fromkeys(step.reads(self.wanted))

        # An input that is only added to the result has the result's gradient, and its value is never needed again.
        uses = [slot for step in self.steps for slot in operands(step.call)]
        last = self.steps[-1]
        adds_input = last.residual in self.inputs and uses.count(last.residual) == 1
        self.added_input = last.residual if adds_input else None
        # Second derivatives run the whole plan again, so they need all the other inputs, or the masks of those drawn.
        self.masks = {mask: noise for noise, mask in (step.drawn() for step in self.steps) if mask in read}
        unsaved = {self.added_input, *(slot for noise in self.masks.values() for slot in noise)}
        self.saved = [slot for slot in self.inputs if slot not in unsaved] + [s for s in read if s.step != INPUT]
        self.returned = [*plan.outputs, *(slot for slot in read if slot.step != INPUT and slot not in plan.outputs)]
        self.graded = [slot for slot in self.inputs if slot in self.wanted and slot != self.added_input]

        last_use = {slot: index for index, step in enumerate(self.steps) for slot in step.results + operands(step.call)}
        self.freed = [
            [slot for slot, use in last_use.items() if use == index and slot not in self.returned]
            for index in range(len(self.steps))
        ]
        self.strided = {slot for step in self.steps for slot in step.strided()}

    def bind(self, slots: Sequence[Slot], tensors: Sequence[Tensor]) -> dict[Slot, Tensor]:
        return {s: t if s in self.strided else t.contiguous() for s, t in zip(slots, tensors, strict=True)}

    def forward(self, backend: Backend, inputs: Sequence[Tensor]) -> list[Tensor]:
        """The outputs, and then what else the backward pass reads."""
        values = self.bind(self.inputs, inputs)
        for step, freed in zip(self.steps, self.freed, strict=True):
            call = with_operands(step.call, values.__getitem__)
            results = step.forward(backend, call, step.results[0] in self.wanted)
            values.update(zip(step.results, (result.contiguous() for result in results), strict=True))
            del call, results
            for slot in freed:
                del values[slot]
        return [values[slot] for slot in self.returned]

    def backward(self, backend: Backend, arguments: Sequence[Tensor]) -> list[Tensor]:
        """The gradient of each input in `graded`, from what was saved and then each output's gradient or None."""
        saved, upstream = arguments[: len(self.saved)], arguments[len(self.saved) :]
        values, grads, unread = self.bind(self.saved, saved), Gradients(self.wanted), saved[0].new_empty(0)
        for slot, grad in zip(self.plan.outputs, upstream, strict=True):
            grads.add(slot, None if grad is None else grad.contiguous())
        for step in reversed(self.steps):
            if any(slot in grads.found for slot in step.results):
                call = with_operands(step.call, lambda slot: values.get(slot, unread))
                step.backward(backend, call, [values.get(slot, unread) for slot in step.results], grads)
        grads.sum_terms(backend)
        found = [(grads.take(slot), values[slot]) for slot in self.graded]
        return [
            like.new_zeros(like.shape) if grad is None else grad.to(like.dtype).contiguous() for grad, like in found
        ]


@functools.lru_cache(1024)
def schedule_for(text: str) -> Schedule:
    return Schedule(from_text(text))
