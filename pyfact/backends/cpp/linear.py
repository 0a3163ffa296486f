"""A linear: one pass into rank space, and one GEMM whose sum takes the update too."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...calls.linear import LinearCall, LinearGrads, LinearState, Prepared, narrow_widths
from ...calls.operands import Band, as_rows, buffer_if, joined, side_by_side
from ...calls.updates import Update
from ...weights import Weight, rotated
from . import extension as c
from .extension import kernels, matrix, maybe
from .frozen import Product, backward_product, forward_product
from .gemm import Multiplier, with_a_unit_stride
from .neighbours import prologue_of, scaling_of


class WideFactors(NamedTuple):
    down: Tensor
    core: Tensor | None
    up: Tensor


def _in_fp32(call: LinearCall[Tensor]) -> WideFactors | None:
    if call.adaptation is None:
        return None
    down, cores, up = call.adaptation.update
    return WideFactors(down.float(), joined(cores, 0).float() if cores else None, up.float())


def _update(call: LinearCall[Tensor], factors: WideFactors | None, state: LinearState) -> c.Update | None:
    if call.adaptation is None or factors is None:
        return None
    down = c.Side(matrix(factors.down), factors.down.shape[-2], [Band(0, call.weights[0].shape[1])])
    up = c.Side(matrix(factors.up), factors.up.shape[-2], call.adaptation.bands)
    return c.Update(
        down=down,
        up=up,
        core=maybe(factors.core),
        keep=matrix(state.keep) if call.adaptation.noise else None,
        scale=call.adaptation.scale,
        t=None if factors.core is None else matrix(state.t),
        h=matrix(state.h),
    )


def _joined_bias(call: LinearCall[Tensor]) -> Tensor | None:
    if len(call.biases) == 1 or all(bias is None for bias in call.biases):
        return call.biases[0]
    layers = zip(call.weights, call.biases, strict=True)
    return torch.cat([call.x.new_zeros(weight.shape[0]) if bias is None else bias for weight, bias in layers])


def _laid_out(update: Update[Tensor], width: int) -> tuple[Tensor, Tensor | None, Tensor]:
    """Down, core and up, as `linear_at_once` reads them."""
    down, cores, up = update
    down = with_a_unit_stride(down) if not cores and down.shape[:-1] == (width,) else down.contiguous()
    return down, joined(cores, 0).contiguous() if cores else None, up.contiguous()


def _described(
    factors: tuple[Tensor, Tensor | None, Tensor], width: int, bands: Sequence[Band], scale: float
) -> tuple[object, ...]:
    down, core, up = factors
    return (matrix(down), down.shape[-2], ((0, width),)), maybe(core), (matrix(up), up.shape[-2], bands), scale


class CppLinear(Multiplier):
    rows_at_once = 32  # up to here, describing a call to the executor takes longer than fusing it saves

    def linear(self, call: LinearCall[Tensor], save: bool) -> tuple[Tensor, LinearState]:
        state = LinearState.allocate(call)
        factors = _in_fp32(call)
        if call.adaptation is not None and call.adaptation.noise:
            torch.ge(joined(call.adaptation.noise), call.adaptation.dropout, out=state.keep)
        update = _update(call, factors, state)
        product, out = forward_product(call)
        if update or out.z or out.rounding:
            kernels.input_forward(self.machine, prologue_of(call.x, call.prologue, state.stats), update, out)
        return self._output(call, product, low_rank=(update.h, update.up) if update else None), state

    def _output(
        self,
        call: LinearCall[Tensor],
        product: Product,
        *,
        low_rank: tuple[c.Matrix, c.Side] | None = None,
        gathered: c.Gathered | None = None,
    ) -> Tensor:
        width = side_by_side(call.weights)[-1].end
        return self.gemm(
            call.x.new_empty((*call.x.shape[:-1], width), dtype=call.out_dtype),
            product.terms,
            call.dtype,
            low_rank=low_rank,
            gathered=gathered,
            bias=_joined_bias(call),
            scaling=scaling_of(call.scaling),
            residual=call.residual,
        )

    def linear_backward(
        self,
        call: LinearCall[Tensor],
        state: LinearState,
        dy: Sequence[Tensor],
        addend: Tensor | None,
        wanted: LinearGrads[bool],
    ) -> LinearGrads[Tensor | None]:
        prologue = call.prologue
        factors = _in_fp32(call)
        update = _update(call, factors, state)
        rows = as_rows(joined(dy))
        ddown, dcore, dup = map(buffer_if, wanted[1:], factors or (None, None, None))
        dt = rows.new_empty((len(rows), narrow_widths(call)[0]), dtype=call.dtype)
        scaled = None if call.scaling is None and rows.dtype == call.dtype else torch.empty_like(rows, dtype=call.dtype)
        product, roundings = Product(()), list[c.Rounding]()
        if wanted.x:
            product, roundings = backward_product(call, rows if scaled is None else scaled)
        if update or roundings or scaled is not None:
            kernels.output_backward(
                *(self.machine, scaling_of(call.scaling), update),
                dy=matrix(rows),
                scaled=maybe(scaled),
                dt=matrix(dt),
                dcore=maybe(dcore),
                dup=maybe(dup),
                roundings=roundings,
            )
        dz = dx = None
        if wanted.x:
            joins = prologue.is_identity and addend is not None  # then the GEMM's epilogue adds it
            shape = (*dy[0].shape[:-1], call.weights[0].shape[1])
            dz = dx = self.gemm(
                rows.new_empty(shape, dtype=addend.dtype if joins and addend is not None else call.dtype),
                product.terms,
                call.dtype,
                low_rank=(matrix(dt), update.down) if update else None,
                residual=addend if joins else None,
            )
            if prologue.gated or (not prologue.is_identity and call.x.dtype != dz.dtype):
                dx = torch.empty_like(call.x)
        through = None if prologue.is_identity else dx
        if through is not None or ddown is not None:
            kernels.input_backward(
                *(self.machine, prologue_of(call.x, prologue, state.stats), update),
                dz=maybe(dz),
                dt=matrix(dt),
                addend=maybe(addend),
                dx=maybe(through),
                ddown=maybe(ddown),
            )
        return LinearGrads(dx, *(None if grad is None else grad[None] for grad in (ddown, dcore, dup)))

    def linear_at_once(
        self,
        x: Tensor,
        weight: Weight[Tensor] | None,
        addend: Tensor | None,
        updates: Sequence[Update[Tensor]],
        shares: Sequence[Sequence[Band]],
        scale: float,
    ) -> Tensor | None:
        """One C++ call for each update. The first may take the frozen product too."""
        if updates and updates[0].up.dtype != torch.float32:
            return None
        x = x.contiguous()
        taken = 0
        if weight is None:
            assert addend is not None
            y = addend.contiguous()
        elif self._multiplies_few_rows(x, weight):
            y = x.new_empty((*x.shape[:-1], weight.shape[0]))
            self._at_once(y, x, updates[:1], shares, scale, weight, addend)
            taken = 1
        elif weight.codec is None and weight.values is not None:
            y = F.linear(x, weight.values, addend)
        else:
            return None
        for index in range(taken, len(updates)):
            self._at_once(y, x, updates[index : index + 1], shares[index:], scale)
        return y

    def prepared_at_once(
        self, weight: Weight[Tensor], bias: Tensor | None, update: Update[Tensor], bands: Sequence[Band], scale: float
    ) -> Prepared | None:
        if update.up.dtype != torch.float32 or weight.values is None:
            return None
        height, width = weight.shape
        factors = _laid_out(update, width)
        frozen = with_a_unit_stride(weight.values), weight.scales[0], bias
        operands = _described(factors, width, bands, scale), *map(maybe, frozen)

        def call(x: Tensor) -> Tensor:
            x = x.contiguous()
            y = x.new_empty((*x.shape[:-1], height))
            kernels.linear_at_once((self.level, torch.get_num_threads()), matrix(y), matrix(x), *operands)
            return y

        return Prepared(call, [tensor for tensor in (*factors, *frozen) if tensor is not None])

    def _multiplies_few_rows(self, x: Tensor, weight: Weight[Tensor]) -> bool:
        if x.shape[-1] != weight.shape[1] or weight.values is None or torch.is_autocast_enabled("cpu"):
            return False
        if weight.codec is not None:
            return weight.codec.name == rotated.CODEC
        return x.dtype == weight.values.dtype and self.own_gemm[x.dtype] and self.own_gemm_on_few_rows

    def _at_once(
        self,
        y: Tensor,
        x: Tensor,
        updates: Sequence[Update[Tensor]],
        shares: Sequence[Sequence[Band]],
        scale: float,
        weight: Weight[Tensor] | None = None,
        bias: Tensor | None = None,
    ) -> None:
        """y = one update on x, or none, plus x weight^T + bias or, without a weight, y as it was.

        It runs for each linear of each decoded token, so it builds no record.
        """
        factors = values = scales = None
        if updates:
            laid_out = _laid_out(updates[0], x.shape[-1])
            factors = _described(laid_out, x.shape[-1], shares[0], scale)
        if weight is not None and weight.values is not None:
            values = with_a_unit_stride(weight.values)
            scales = weight.scales[0] if weight.scales else None
        machine = self.level, torch.get_num_threads()
        kernels.linear_at_once(machine, matrix(y), matrix(x), factors, maybe(values), maybe(scales), maybe(bias))
