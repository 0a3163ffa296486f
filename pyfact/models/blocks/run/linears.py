"""A block's linears as calls, each with the neighbours that it can take in."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ....calls.linear import LinearCall
from ....calls.neighbours import Prologue, Scaling
from ....calls.operands import joined, side_by_side
from ....calls.updates import Adaptation
from ....executor import Value
from ....nn.frozen import FrozenWeight, operands_of
from ....ops.factored import adaptation, noise_for
from ....weights import Weight
from ..parts import Part
from .flow import Before, Flow, Run, dropout_mask, is_trained, norm_of


def _why_not_in_epilogue(after: Sequence[Part]) -> str | None:
    """It takes at most one frozen LayerScale and one dropout, and any drop-paths."""
    gains = [part.gain for part in after if part.gain_name]
    dropouts = [part for part in after if part.is_dropout]
    if not all([part.gain_name is not None or 0 < part.rate < 1 for part in after]):
        return "the kernels do not know every module that follows its linear"
    if len(gains) > 1 or len(dropouts) > 1:
        return "its linear is followed by more than one LayerScale or dropout"
    return "the LayerScale after its linear trains" if is_trained(*gains) else None


class LinearRun(Run):
    def _prologue(self, before: Before) -> Prologue[Value] | None:
        """None if the linear cannot take it in."""
        if before.norm is not None:
            norm = norm_of(before.norm)
            if norm is None or is_trained(norm.weight, norm.bias):
                return None
            self._note("linear", before.norm.module)
            return Prologue(norm, "none", False)
        if before.activation is None:
            return Prologue(None, "none", before.gated)
        activation = before.activation.activation
        if activation is None:
            return None
        self._note("linear", before.activation.module)
        return Prologue(None, activation, before.gated)

    def _linear(
        self,
        layers: Sequence[FrozenWeight],
        x: Flow,
        before: Before,
        after: Sequence[Part] = (),
        residual: Flow | None = None,
        draw_order: Sequence[int] = (),
    ) -> Flow:
        """residual + after(the layers' outputs on before(x), side by side)"""
        order = draw_order or range(len(layers))
        weights = operands_of(layers, self.dtype, x.lead)
        if isinstance(weights, str):
            y = self._called(layers, self._apply(before, x), order, weights)
            return self._join(y, after, residual, "its linear is called as a module")
        prologue = self._prologue(before)
        if prologue is None:
            x = self._apply(before, x)
            prologue = Prologue(None, "none", False)
        adapted = self._adaptation(layers, weights, x, order)
        why_apart = _why_not_in_epilogue(after)
        scaling, dtype = self._scaling(() if why_apart else after, (*x.lead, weights[0].shape[0]))
        addend = None if why_apart else residual
        if addend is not None:
            dtype = torch.promote_types(dtype, addend.dtype)
        call: LinearCall[Value] = LinearCall(
            x=x.value,
            weights=tuple(weights),
            biases=tuple([layer.bias() for layer in layers]),
            dtype=self.dtype,
            out_dtype=dtype,
            adaptation=adapted,
            prologue=prologue,
            scaling=scaling,
            residual=None if addend is None else addend.value,
        )
        for layer, weight in zip(layers, weights, strict=True) if self.is_explained else ():
            self._note("linear", layer.layer, codec=weight.codec and weight.codec.name)
        y = Flow(self._add_linear(call, layers), dtype, x.lead)
        return self._join(y, after, residual, why_apart) if why_apart else y

    def _called(self, layers: Sequence[FrozenWeight], z: Flow, order: Sequence[int], reason: str) -> Flow:
        """The layers as modules. An adapted one notes its own route."""
        self._note_outside(reason, *[layer.layer for layer in layers if layer.binding is None])
        given = self._tensor(z)
        outputs = {index: self.program.outside(layers[index].called, given) for index in order}
        y = joined([outputs[index] for index in range(len(layers))])
        return Flow(y, y.dtype, z.lead)

    def _adaptation(
        self, layers: Sequence[FrozenWeight], weights: Sequence[Weight[Any]], x: Flow, order: Sequence[int]
    ) -> Adaptation[Value] | None:
        bindings = {index: layer.binding for index, layer in enumerate(layers) if layer.binding is not None}
        if not bindings:
            return None
        first = min(bindings)
        slots = [slot for binding in bindings.values() for slot in binding.adapted]
        updates = bindings[first].updates(slots, self.device)
        strength = bindings[first].strength(layers[first].layer.training)
        columns = side_by_side(weights)
        bands = [band for index, binding in bindings.items() for band in binding.bands(columns[index].start)]
        if not strength.dropout:
            return adaptation(updates, bands, strength, ())
        rows = math.prod(x.lead)
        drawn = {index: noise_for(updates, bands, columns[index], rows) for index in order if index in bindings}
        return adaptation(updates, bands, strength, [self._cut_rows(drawn[index], x.lead) for index in bindings])

    def _cut_rows(self, noise: Tensor, lead: Sequence[int]) -> Tensor:
        return self._cut(noise.view(*lead, noise.shape[1])).flatten(0, -2) if self.is_cut else noise

    def _add_linear(self, call: LinearCall[Value], layers: Sequence[FrozenWeight]) -> Value:
        return self.program.add(call)

    def _scaling(self, after: Sequence[Part], shape: Sequence[int]) -> tuple[Scaling[Value] | None, torch.dtype]:
        """These parts only multiply, so their factors can be drawn before the product exists."""
        factor = 1.0
        dtype = self.dtype
        gain = keep = None
        sample_gain: Tensor | None = None
        for part in after:
            self._note("linear", part.module)
            if part.gain is not None:
                gain = part.gain
                dtype = part.result_dtype(dtype, gain.dtype, self.device)
            elif part.is_dropout:
                factor = 1 / (1 - part.rate)
                keep = self._cut(dropout_mask(shape, part.rate, self.device, dtype))
            else:
                ones = torch.ones((shape[0], 1, 1), dtype=dtype, device=self.device)
                drawn = self.program.outside(part.module, ones).flatten()
                drawn = drawn.to(torch.promote_types(dtype, torch.float32))
                sample_gain = drawn if sample_gain is None else sample_gain * drawn
        return Scaling(factor, gain, keep, sample_gain) if after else None, dtype
