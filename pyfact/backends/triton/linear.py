"""A linear as the kernels' `Product`."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ...calls import neighbours
from ...calls.linear import LinearCall, LinearGrads, LinearState
from ...calls.operands import as_rows, joined
from ...kernels import tuning
from ...kernels.int8.gemm import int8_gemm
from ...kernels.int8.rounding import Rounded
from ...kernels.linear.epilogue import epilogue
from ...kernels.linear.few_rows import few_rows
from ...kernels.linear.gradients import Wanted, gradients
from ...kernels.linear.project import project
from ...kernels.linear.prologue_backward import Through
from ...kernels.primitives import dot_precision
from ...kernels.product import Frozen, Layout, Narrow, Norm, Product, Scaling, Side, Wide, edges
from ...kernels.tiles import FEW_ROWS, Tiles, gemm_candidates
from ...weights import rotated
from .multiply import multiply

# Our GEMM's tiles for a product with an update, or None if cuBLAS is to run it.
Strategy = Callable[[Product], Tiles | None]


def norm_of(norm: neighbours.Norm[Tensor] | None, stats: Tensor) -> Norm:
    return Norm() if norm is None else Norm(norm.weight, norm.bias, stats, float(norm.eps), float(norm.rms) or None)


def scaling_of(scaling: neighbours.Scaling[Tensor] | None) -> Scaling:
    return Scaling() if scaling is None else Scaling(float(scaling.factor), *scaling[1:])


def _tokens(activations: Tensor) -> int:
    return activations.shape[1:-1].numel()


def _layout(call: LinearCall[Tensor], sources: Sequence[Tensor], backward: bool) -> Layout:
    adapted = call.adaptation
    down, cores, up = adapted.update if adapted else (None, (), None)
    bands = adapted.bands if adapted else ()
    noise = adapted.noise if adapted else ()
    heights = [weight.shape[0] for weight in call.weights]
    width = call.weights[0].shape[1]
    widths = [source.shape[1] for source in sources]
    x_side = Side.of([width], [(0, width)] if bands else [], down)
    y_side = Side.of(widths if backward else heights, bands, up)
    return Layout(
        inner=y_side if backward else x_side,
        outer=x_side if backward else y_side,
        backward=backward,
        activation="none" if backward else call.prologue.activation,
        gated=call.prologue.gated and not backward,
        source_strides=tuple(widths),
        weight_edges=edges(heights),
        weight_strides=tuple(matrix.stride() for matrix in call.matrices),
        core_edges=edges([core.numel() for core in cores]),
        noise_edges=edges([] if backward else [draw.shape[1] for draw in noise]),
        precision=dot_precision(call.dtype),
    )


def _frozen(call: LinearCall[Tensor], biases: tuple[Tensor | None, ...]) -> Frozen:
    if not rotated.is_rotated(call.weights[0]):
        return Frozen(tuple(call.matrices), biases)
    scales = tuple(weight.scales[0] for weight in call.weights)
    return Frozen(tuple(matrix.contiguous() for matrix in call.matrices), biases, scales)


def forward_product(call: LinearCall[Tensor], state: LinearState) -> Product:
    x = as_rows(call.x)
    narrow = None
    if (adaptation := call.adaptation) is not None:
        down, cores, up = adaptation.update
        narrow = Narrow(
            inner_factor=down,
            cores=cores,
            outer_factor=up,
            first=state.t if cores else state.h,
            second=state.h,
            keep=state.keep if adaptation.noise else None,
            noise=adaptation.noise,
            dropout=float(adaptation.dropout),
            scale=float(adaptation.scale),
        )
    return Product(
        wide=Wide((x,), norm_of(call.prologue.norm, state.stats)),
        narrow=narrow,
        frozen=_frozen(call, call.biases),
        layout=_layout(call, [x], backward=False),
        dtype=call.dtype,
        tokens=_tokens(call.x),
    )


def _splits_a_block(call: LinearCall[Tensor], pieces: Sequence[Tensor]) -> bool:
    if call.adaptation is None:
        return False
    block, cuts = call.adaptation.update.up.shape[-2], edges([piece.shape[-1] for piece in pieces])
    return any(
        start < cut < start + width and (cut - start) % block for start, width in call.adaptation.bands for cut in cuts
    )


def _backward_product(call: LinearCall[Tensor], state: LinearState, dy: Sequence[Tensor]) -> Product:
    sources = tuple(map(as_rows, [joined(dy)] if _splits_a_block(call, dy) else dy))
    narrow = None
    if (adaptation := call.adaptation) is not None:
        down, cores, up = adaptation.update
        g = torch.empty_like(state.h)
        narrow = Narrow(
            inner_factor=up,
            cores=cores,
            outer_factor=down,
            first=g,
            second=torch.empty_like(state.t) if cores else g,
            keep=state.keep if adaptation.noise else None,
            noise=(),
            dropout=0.0,
            scale=float(adaptation.scale),
        )
    return Product(
        wide=Wide(sources, Norm(), scaling_of(call.scaling)),
        narrow=narrow,
        frozen=_frozen(call, (None,) * len(call.weights)),
        layout=_layout(call, sources, backward=True),
        dtype=call.dtype,
        tokens=_tokens(dy[0]),
    )


def multiplied(
    product: Product, strategy: Strategy, scaling: Scaling, addend: Tensor | None, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """z, and scaling * product + addend in `dtype`."""
    addend = None if addend is None else as_rows(addend)
    if product.frozen.scales:
        rounded = Rounded.allocate(product)
        z = project(product, rounded=rounded)
        out = z.new_empty((product.rows, product.layout.outer.width), dtype=dtype)
        int8_gemm(out, product, rounded, scaling, addend)
        return z, out
    tiles = None if product.narrow is None else strategy(product)
    if scaling.factor is None and dtype == product.dtype:
        return multiply(product, addend, tiles)
    z, out = multiply(product, None, tiles)
    return z, epilogue(out.new_empty(out.shape, dtype=dtype), out, scaling, addend, product.tokens)


def forward(call: LinearCall[Tensor], save: bool, strategy: Strategy) -> tuple[Tensor, LinearState]:
    state, scaling = LinearState.allocate(call), scaling_of(call.scaling)
    product = forward_product(call, state)._replace(returns_z=False)
    keeps_nothing = product.narrow is not None and not (save or product.narrow.noise)
    is_dense = product.frozen.weights and not product.frozen.scales
    if keeps_nothing and is_dense and 0 < product.rows <= FEW_ROWS:
        y = call.x.new_empty((*call.x.shape[:-1], product.layout.outer.width), dtype=call.out_dtype)
        few_rows(y, product, scaling, call.residual)
        return y, state
    y = multiplied(product, strategy, scaling, call.residual, call.out_dtype)[1]
    return y.view(*call.x.shape[:-1], y.shape[1]), state


def backward(
    call: LinearCall[Tensor],
    state: LinearState,
    dy: Sequence[Tensor],
    addend: Tensor | None,
    wanted: LinearGrads[bool],
    strategy: Strategy,
) -> LinearGrads[Tensor | None]:
    product, prologue, dz = _backward_product(call, state, dy), call.prologue, None
    if wanted.x:
        direct = addend if prologue.is_identity else None
        dtype = call.dtype if direct is None else torch.promote_types(direct.dtype, call.dtype)
        scaled_dy, dz = multiplied(product, strategy, Scaling(), direct, dtype)
    else:
        scaled_dy = project(product)
    dx, terms = dz, LinearGrads[Tensor | None](None, None, None, None)
    if not prologue.is_identity or any(wanted[1:]):
        x = as_rows(call.x)
        through = Through(x, norm_of(prologue.norm, state.stats), None, None, None)
        if dz is not None and not prologue.is_identity:
            dx = torch.empty_like(x) if prologue.gated or x.dtype != dz.dtype else dz
            through = through._replace(dz=dz, addend=addend, dx=dx)
        terms = _factor_terms(call, state, product, through, scaled_dy, wanted)
    return terms._replace(x=None if dx is None else dx.view(*dy[0].shape[:-1], dx.shape[1]))


def _factor_terms(
    call: LinearCall[Tensor],
    state: LinearState,
    product: Product,
    through: Through,
    dy: Tensor,
    wanted: LinearGrads[bool],
) -> LinearGrads[Tensor | None]:
    """The same launch writes `through.dx`."""
    narrow, layout, (_, activation, gated) = product.narrow, product.layout, call.prologue
    if narrow is None:
        gradients(through, activation, gated)
        return LinearGrads(None, None, None, None)
    sums = (
        Wanted(None, narrow.second, layout.outer) if wanted.down else None,
        Wanted(dy, state.h, layout.inner) if wanted.up else None,
        Wanted(state.t, narrow.first, None) if wanted.core else None,
    )
    down, up, core = gradients(through, activation, gated, sums, layout.inner.rank)
    return LinearGrads(
        None,
        down if down is None or layout.outer.factor_stride else down.flatten(0, 1),
        None if core is None else core.unflatten(2, (layout.outer.blocks, layout.outer.rank)),
        up if up is None or layout.inner.factor_stride else up.flatten(0, 1),
    )


class TritonLinear:
    def __init__(self, variant: str) -> None:
        self.variant = variant

    def fused_tiles(self, product: Product) -> Tiles | None:
        if self.variant == "cublas":
            return None
        table = tuning.stored_table(tuning.table_name(product.wide.sources[0].device))
        stored, (inner, outer) = tuning.look_up(table, tuning.Shape.of_product(product)), product.layout[:2]
        if stored is None and self.variant == "fused":
            return gemm_candidates(product.dtype, (inner.width, outer.width, outer.block))[0]
        return stored

    def linear(self, call: LinearCall[Tensor], save: bool) -> tuple[Tensor, LinearState]:
        return forward(call, save, self.fused_tiles)

    def linear_backward(
        self,
        call: LinearCall[Tensor],
        state: LinearState,
        dy: Sequence[Tensor],
        addend: Tensor | None,
        wanted: LinearGrads[bool],
    ) -> LinearGrads[Tensor | None]:
        return backward(call, state, dy, addend, wanted, self.fused_tiles)
