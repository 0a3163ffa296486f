"""A frozen linear with its update and its neighbours."""

from collections.abc import Collection, Sequence
from typing import Generic, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..numerics import ceil_div, sum_dtype
from .gradients import Gradients
from .neighbours import Prologue, Scaling, apply_prologue, apply_scaling, prologue_backward
from .operands import T, as_rows, in_dtype, joined, plus, rows_in, side_by_side, working_dtype
from .slots import Slot
from .step import Step
from .updates import (
    Adaptation,
    add_expanded,
    core_matrix,
    in_and_out_blocks,
    outer,
    project,
    scale_and_drop,
    with_update,
)


class LinearCall(NamedTuple, Generic[T]):
    """y = residual + scaling * (z weights^T + biases + the update), with z = prologue(x).

    The weights' outputs lie side by side in y. The prologue's norm is frozen.
    """

    x: T
    weights: tuple[T, ...]
    biases: tuple[T | None, ...]
    dtype: torch.dtype
    out_dtype: torch.dtype
    adaptation: Adaptation[T] | None = None
    prologue: Prologue[T] = Prologue()
    scaling: Scaling[T] | None = None
    residual: T | None = None


class LinearState(NamedTuple):
    """What a linear leaves for its backward pass. None of it is wider than the rank space, and any may have width 0."""

    t: Tensor
    h: Tensor
    keep: Tensor  # dropout's mask on h
    stats: Tensor  # LayerNorm's mean and reciprocal deviation

    @staticmethod
    def allocate(call: LinearCall[Tensor]) -> "LinearState":
        rows, (t_width, h_width) = rows_in(call.x), narrow_widths(call)
        has_t, _, has_keep, has_stats = state_in_use(call)
        return LinearState(
            call.x.new_empty((rows, t_width if has_t else 0), dtype=call.dtype),
            call.x.new_empty((rows, h_width), dtype=call.dtype),
            call.x.new_empty((rows, h_width if has_keep else 0), dtype=torch.bool),
            call.x.new_empty((rows, 2 * has_stats), dtype=sum_dtype(call.dtype)),
        )


def state_in_use(call: LinearCall[T]) -> tuple[bool, ...]:
    """For each field of `LinearState`. The backward pass gets the others with no size."""
    adapted, has_stats = call.adaptation, call.prologue.norm is not None
    return (
        (len(adapted.update.cores) > 0, True, len(adapted.noise) > 0, has_stats)
        if adapted
        else (False, False, False, has_stats)
    )


def narrow_widths(call: LinearCall[Tensor]) -> tuple[int, int]:
    """Those of t and h."""
    if call.adaptation is None:
        return 0, 0
    down, _, up = call.adaptation.update
    out_blocks = sum([ceil_div(band.width, up.shape[-2]) for band in call.adaptation.bands])
    return ceil_div(call.weights[0].shape[1], down.shape[-2]) * down.shape[-1], out_blocks * up.shape[-1]


class LinearGrads(NamedTuple, Generic[T]):
    """As bools, those that are wanted; as tensors, the answer.

    A factor's is a stack of terms, for `Backend.sum_terms`. The core's is that of all its pieces.
    """

    x: T
    down: T
    core: T
    up: T


def frozen_product(call: LinearCall[Tensor], dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor | None]:
    """z and z weights^T + biases as rows, and a norm's statistics."""
    z, stats = apply_prologue(call.x, call.prologue)
    z, layers = as_rows(z).to(dtype), zip(call.weights, call.biases, strict=True)
    return z, joined([F.linear(z, weight.to(dtype), in_dtype(bias, dtype)) for weight, bias in layers]), stats


def finished(call: LinearCall[Tensor], y: Tensor) -> Tensor:
    y = plus(apply_scaling(y.view(*call.x.shape[:-1], y.shape[1]), call.scaling), call.residual)
    return y.to(call.out_dtype)


class LinearTwin:
    def linear(self, call: LinearCall[Tensor], save: bool) -> tuple[Tensor, LinearState]:
        dtype, (t, h, keep, no_stats) = working_dtype(call.dtype, call.x), LinearState.allocate(call)
        z, y, stats = frozen_product(call, dtype)
        if call.adaptation is not None:
            y, t, h, keep = with_update(y, z, call.adaptation)
        state = LinearState(t.to(call.dtype), h.to(call.dtype), keep, no_stats if stats is None else stats)
        return finished(call, y), state

    def linear_backward(
        self,
        call: LinearCall[Tensor],
        state: LinearState,
        dy: Sequence[Tensor],
        addend: Tensor | None,
        wanted: LinearGrads[bool],
    ) -> LinearGrads[Tensor | None]:
        """dy comes in pieces that lie side by side. A frozen linear without a prologue gets an x of no size."""
        dtype, lead = working_dtype(call.dtype, dy[0]), dy[0].shape[:-1]
        rows = as_rows(apply_scaling(joined(dy), call.scaling)).to(dtype)
        dz = dx = ddown = dcore = dup = None
        for band, weight in zip(side_by_side(call.weights), call.weights if wanted.x else (), strict=False):
            dz = band.of(rows) @ weight.to(dtype) if dz is None else dz.addmm_(band.of(rows), weight.to(dtype))
        if call.adaptation is not None:
            down, cores, up = call.adaptation.update
            ins, outs = in_and_out_blocks(call.adaptation, call.weights[0].shape[1])
            g = scale_and_drop(project(rows, outs, up), call.adaptation, state.keep)
            dt = g @ core_matrix(cores, dtype).T if cores else g
            if dz is not None:
                add_expanded(dz, ins, dt, down)
            if wanted.down:
                ddown = outer(as_rows(apply_prologue(call.x, call.prologue)[0]).to(dtype), ins, dt, down)
            if wanted.core:
                in_blocks, r1, r2 = cores[0].shape[1:]
                dcore = (state.t.to(dtype).T @ g).view(in_blocks, r1, len(outs), r2).permute(2, 0, 1, 3)[None]
            dup = outer(rows, outs, state.h.to(dtype), up) if wanted.up else None
        if dz is not None:
            dx = plus(prologue_backward(call.x, call.prologue, state.stats, dz.view(*lead, dz.shape[1])), addend)
        return LinearGrads(dx, ddown, dcore, dup)


class LinearStep(Step[LinearCall[Slot], LinearCall[Tensor], LinearTwin]):
    state = len(LinearState._fields)

    def strided(self) -> Sequence[Slot | None]:
        return [weight for weight in self.call.weights if weight not in (self.call.x, self.call.residual)]

    def drawn(self) -> tuple[Sequence[Slot], Slot | None]:
        noise = () if self.call.adaptation is None else self.call.adaptation.noise
        return noise, self.results[1 + LinearState._fields.index("keep")] if noise else None

    def reads(self, wanted: Collection[Slot]) -> list[Slot]:
        unused = [slot for slot, used in zip(self.results[1:], state_in_use(self.call), strict=True) if not used]
        call, slots = self.call, [slot for slot in super().reads(wanted) if slot not in (*unused, *self.drawn()[0])]
        if not any(slot in wanted for slot in slots):
            return []
        if call.prologue.is_identity and call.adaptation is None and not any(w in wanted for w in call.weights):
            slots.remove(call.x)
        return slots

    def forward(self, backend: LinearTwin, call: LinearCall[Tensor], save: bool) -> Sequence[Tensor]:
        y, state = backend.linear(call, save)
        return y, *state

    def backward(
        self, backend: LinearTwin, call: LinearCall[Tensor], results: Sequence[Tensor], grads: Gradients
    ) -> None:
        named, dy = self.call, grads.found.pop(self.results[0])
        grads.add_pieces(named.residual, dy)
        down, cores, up = named.adaptation.update if named.adaptation else (None, (), None)
        wanted = LinearGrads(grads.wants(named.x), grads.wants(down), any(map(grads.wants, cores)), grads.wants(up))
        if any(wanted):
            found = backend.linear_backward(call, LinearState(*results[1:]), dy, grads.take(named.x), wanted)
            grads.add(named.x, found.x)
            grads.add_terms(down, found.down)
            grads.add_terms(up, found.up)
            if call.adaptation is not None and found.core is not None:
                heights = [len(core) for core in call.adaptation.update.cores]
                for slot, stack in zip(cores, found.core.split(heights, 1), strict=True):
                    grads.add_terms(slot, stack)
        if any(map(grads.wants, named.weights + named.biases)):
            self._unfrozen_backward(call, joined(dy), grads)

    def _unfrozen_backward(self, call: LinearCall[Tensor], dy: Tensor, grads: Gradients) -> None:
        dtype = working_dtype(call.dtype, dy)
        dy = as_rows(apply_scaling(dy, call.scaling)).to(dtype)
        for band, weight, bias in zip(side_by_side(call.weights), self.call.weights, self.call.biases, strict=True):
            if grads.wants(weight):
                grads.add(weight, band.of(dy).T @ as_rows(apply_prologue(call.x, call.prologue)[0]).to(dtype))
            if grads.wants(bias):
                grads.add(bias, band.of(dy).sum(0, dtype=sum_dtype(dtype)))
