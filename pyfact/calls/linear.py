"""A frozen linear with its update and its neighbours."""

from collections.abc import Callable, Collection, Sequence
from typing import Generic, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..numerics import ceil_div, sum_dtype
from ..weights import Weight, called, decoded, rotated
from . import several_updates
from .gradients import Gradients
from .neighbours import Prologue, Scaling, apply_prologue, apply_scaling, prologue_backward
from .operands import Band, T, as_rows, in_dtype, joined, plus, rows_in, side_by_side, summed, working_dtype
from .slots import Slot
from .step import Step
from .updates import (
    Adaptation,
    Update,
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
    weights: tuple[Weight[T], ...]
    biases: tuple[T | None, ...]
    dtype: torch.dtype
    out_dtype: torch.dtype
    adaptation: Adaptation[T] | None = None
    prologue: Prologue[T] = Prologue()
    scaling: Scaling[T] | None = None
    residual: T | None = None

    @property
    def matrices(self) -> list[T]:
        """The weights' values. A called weight has none, and is always a call's only one."""
        return [weight.values for weight in self.weights if weight.values is not None]


def readable(call: LinearCall[Tensor], codecs: Collection[str], multiplies: bool = True) -> LinearCall[Tensor]:
    """The call for a back end with these codecs: other weights are dequantised, and several updates become one.

    It is given weights of one codec. A pass that multiplies none gets unwritten matrices, of which only the shapes
    count.
    """
    if any([weight.codec is not None for weight in call.weights]):
        if len({weight.codec and weight.codec.name for weight in call.weights}) > 1:
            codecs = ()
        call = call._replace(weights=tuple([_readable(weight, call, codecs, multiplies) for weight in call.weights]))
    if call.adaptation is not None and len(call.adaptation.updates) > 1:
        update = several_updates.as_one(call.adaptation.updates, call.weights[0].shape[1])
        call = call._replace(adaptation=call.adaptation._replace(updates=(update,)))
    return call


def _readable(
    weight: Weight[Tensor], call: LinearCall[Tensor], codecs: Collection[str], multiplies: bool
) -> Weight[Tensor]:
    if weight.codec is None or weight.codec.name in codecs:
        return weight
    return Weight(decoded(weight, call.dtype) if multiplies else call.x.new_empty(weight.shape, dtype=call.dtype))


class LinearState(NamedTuple):
    """What a linear leaves for its backward pass. None of it is wider than the rank space, and any may have width 0."""

    t: Tensor
    h: Tensor
    keep: Tensor  # dropout's mask on h
    stats: Tensor  # LayerNorm's mean and reciprocal deviation

    @staticmethod
    def allocate(call: LinearCall[Tensor]) -> "LinearState":
        rows = rows_in(call.x)
        t_width, h_width = narrow_widths(call)
        has_t, _, has_keep, has_stats = state_in_use(call)
        return LinearState(
            call.x.new_empty((rows, t_width if has_t else 0), dtype=call.dtype),
            call.x.new_empty((rows, h_width), dtype=call.dtype),
            call.x.new_empty((rows, h_width if has_keep else 0), dtype=torch.bool),
            call.x.new_empty((rows, 2 * has_stats), dtype=sum_dtype(call.dtype)),
        )


def state_in_use(call: LinearCall[T]) -> tuple[bool, ...]:
    """For each field of `LinearState`. The backward pass gets the others with no size."""
    adaptation = call.adaptation
    has_stats = call.prologue.norm is not None
    if adaptation is None:
        return False, False, False, has_stats
    return len(adaptation.updates[0].cores) > 0, True, len(adaptation.noise) > 0, has_stats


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


def _as_operand(rows: Tensor, call: LinearCall[Tensor], dtype: torch.dtype) -> Tensor:
    """Rounding to int8 magnifies any difference, so it starts from the call's dtype, whatever `dtype` is."""
    return (rows.to(call.dtype) if rotated.is_rotated(call.weights[0]) else rows).to(dtype)


def frozen_product(call: LinearCall[Tensor], dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor | None]:
    """z and z weights^T + biases as rows, and a norm's statistics."""
    z, stats = apply_prologue(call.x, call.prologue)
    z = _as_operand(as_rows(z), call, dtype)
    if not call.matrices:
        return z, z.new_zeros((z.shape[0], call.weights[0].shape[0])), stats
    layers = zip(call.weights, call.biases, strict=True)
    return z, joined([_linear(z, weight, in_dtype(bias, dtype)) for weight, bias in layers]), stats


def _linear(z: Tensor, weight: Weight[Tensor], bias: Tensor | None) -> Tensor:
    assert weight.values is not None
    if rotated.is_rotated(weight):
        return plus(rotated.product(z, weight), bias)
    return F.linear(z, weight.values.to(z.dtype), bias)


def _frozen_backward(call: LinearCall[Tensor], dy: Tensor) -> Tensor:
    """dy weights. In int8, each weight's band of dy is rounded with row scales of its own."""
    if not call.matrices:
        return dy.new_zeros((dy.shape[0], call.weights[0].shape[1]))
    bands = [band.of(dy) for band in side_by_side(call.weights)]
    if rotated.is_rotated(call.weights[0]):
        return summed(list(map(rotated.backward_product, bands, call.weights)))
    dz = bands[0] @ call.matrices[0].to(dy.dtype)
    for band, matrix in zip(bands[1:], call.matrices[1:], strict=True):
        dz.addmm_(band, matrix.to(dy.dtype))
    return dz


def finished(call: LinearCall[Tensor], y: Tensor) -> Tensor:
    y = plus(apply_scaling(y.view(*call.x.shape[:-1], y.shape[1]), call.scaling), call.residual)
    return y.to(call.out_dtype)


class Prepared(NamedTuple):
    """`linear_at_once` as a function of x alone. It holds for as long as the tensors that it reads stay in place."""

    call: Callable[[Tensor], Tensor]
    reads: Sequence[Tensor]


class LinearTwin:
    codecs = frozenset({called.CODEC, rotated.CODEC})  # the weights that it takes as they are stored
    rows_at_once = 0

    def linear_at_once(
        self,
        x: Tensor,
        weight: Weight[Tensor] | None,
        addend: Tensor | None,
        updates: Sequence[Update[Tensor]],
        shares: Sequence[Sequence[Band]],
        scale: float,
    ) -> Tensor | None:
        """x weight^T + addend, with any updates on their shares of the bands, or None to leave that to a node.

        It serves up to `rows_at_once` rows without gradients, such as a decoded token, for which even a record takes
        too long. The operands are unchecked. Without a weight, the addend is a layer's output and may be overwritten.
        """
        return None

    def prepared_at_once(
        self, weight: Weight[Tensor], bias: Tensor | None, update: Update[Tensor], bands: Sequence[Band], scale: float
    ) -> Prepared | None:
        """For a weight in int8, and an x of its width and of the result's dtype."""
        return None

    def linear(self, call: LinearCall[Tensor], save: bool) -> tuple[Tensor, LinearState]:
        t, h, keep, no_stats = LinearState.allocate(call)
        z, y, stats = frozen_product(call, working_dtype(call.dtype, call.x))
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
        dtype = working_dtype(call.dtype, dy[0])
        rows = _as_operand(as_rows(apply_scaling(joined(dy), call.scaling)), call, dtype)
        dz = _frozen_backward(call, rows) if wanted.x else None
        dx = ddown = dcore = dup = None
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
            dx = plus(
                prologue_backward(call.x, call.prologue, state.stats, dz.view(*dy[0].shape[:-1], dz.shape[1])), addend
            )
        return LinearGrads(x=dx, down=ddown, core=dcore, up=dup)


class LinearStep(Step[LinearCall[Slot], LinearCall[Tensor], LinearTwin]):
    """A quantised weight is saved as it is stored. Its matrix lasts for one call of the back end."""

    state = len(LinearState._fields)

    def __init__(self, call: LinearCall[Slot], index: int) -> None:
        super().__init__(call, index)
        updates = call.adaptation.updates if call.adaptation else ()
        self.downs = [update.down for update in updates]
        self.cores = [core for update in updates for core in update.cores]
        self.ups = [update.up for update in updates]
        self.frozen = [*call.matrices, *call.biases]

    def strided(self) -> Sequence[Slot | None]:
        return [matrix for matrix in self.call.matrices if matrix not in (self.call.x, self.call.residual)]

    def drawn(self) -> tuple[Sequence[Slot], Slot | None]:
        noise = () if self.call.adaptation is None else self.call.adaptation.noise
        return noise, self.results[1 + LinearState._fields.index("keep")] if noise else None

    def reads(self, wanted: Collection[Slot]) -> list[Slot]:
        call = self.call
        unused = [slot for slot, used in zip(self.results[1:], state_in_use(call), strict=True) if not used]
        slots = [slot for slot in super().reads(wanted) if slot not in (*unused, *self.drawn()[0])]
        if not any(slot in wanted for slot in slots):
            return []
        if call.prologue.is_identity and call.adaptation is None and not any(m in wanted for m in call.matrices):
            slots.remove(call.x)
        return slots

    def forward(self, backend: LinearTwin, call: LinearCall[Tensor], save: bool) -> Sequence[Tensor]:
        y, state = backend.linear(readable(call, backend.codecs), save)
        return y, *state

    def backward(
        self, backend: LinearTwin, call: LinearCall[Tensor], results: Sequence[Tensor], grads: Gradients
    ) -> None:
        dy = grads.found.pop(self.results[0])
        grads.add_pieces(self.call.residual, dy)
        wanted = LinearGrads(
            x=grads.wants(self.call.x),
            down=any(map(grads.wants, self.downs)),
            core=any(map(grads.wants, self.cores)),
            up=any(map(grads.wants, self.ups)),
        )
        if any(wanted):
            given = readable(call, backend.codecs, multiplies=wanted.x)
            found = backend.linear_backward(given, LinearState(*results[1:]), dy, grads.take(self.call.x), wanted)
            grads.add(self.call.x, found.x)
            if call.adaptation is not None:
                self._share_out(found, call.adaptation.updates, grads)
        if any(map(grads.wants, self.frozen)):
            self._unfrozen_backward(call, joined(dy), grads)

    def _share_out(
        self, found: LinearGrads[Tensor | None], updates: Sequence[Update[Tensor]], grads: Gradients
    ) -> None:
        """Gives each factor its terms."""
        shares: list[tuple[Slot, Tensor]] = []
        is_one = len(updates) == 1
        if found.down is not None:
            stacks = [found.down] if is_one else several_updates.down_terms(found.down, updates)
            shares += zip(self.downs, stacks, strict=True)
        if found.up is not None:
            stacks = [found.up] if is_one else several_updates.up_terms(found.up, updates)
            shares += zip(self.ups, stacks, strict=True)
        if found.core is not None:
            heights = [core.shape[0] for core in updates[0].cores]
            shares += zip(self.cores, found.core.split(heights, 1), strict=True)
        for slot, stack in shares:
            grads.add_terms(slot, stack)

    def _unfrozen_backward(self, call: LinearCall[Tensor], dy: Tensor, grads: Gradients) -> None:
        dtype = working_dtype(call.dtype, dy)
        dy = as_rows(apply_scaling(dy, call.scaling)).to(dtype)
        for band, weight, bias in zip(side_by_side(call.weights), self.call.weights, self.call.biases, strict=True):
            if grads.wants(weight.values):
                z = as_rows(apply_prologue(call.x, call.prologue)[0]).to(dtype)
                grads.add(weight.values, band.of(dy).T @ z)
            if grads.wants(bias):
                grads.add(bias, band.of(dy).sum(0, dtype=sum_dtype(dtype)))
