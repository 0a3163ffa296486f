"""All that comes before a linear's GEMM, in one launch and one read of its input, in either direction."""

import triton
import triton.language as tl
from torch import Tensor

from ...numerics import ceil_div
from ..int8.rounding import Rounded, Rounding, round_band, transpose, transposing_programs
from ..launch import launch
from ..operands import row_statistics
from ..product import Frozen, Product
from ..tiles import ALL_REGISTERS, project_tiles
from .pack import Packed, pack, pack_programs
from .rank_space import append, draw_keep, mix, read_span, seed_span


@triton.jit(do_not_specialize=["M", "tokens"])
def project_kernel(
    wide: tl.tuple,
    narrow: tl.tuple,
    frozen: tl.tuple,
    z_ptr: tl.tensor,
    packed: tl.tuple,
    rounded: tl.tuple,
    addend_ptr: tl.tensor,
    seed_ptr: tl.tensor,
    M: tl.tensor,
    tokens: tl.tensor,
    LAYOUT: tl.constexpr,
    Z_STRIDE: tl.constexpr,
    ROUNDING: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    program, row_tiles = tl.program_id(0), tl.cdiv(M, TILES.m)
    if program < row_tiles:
        rows = program.to(tl.int64) * TILES.m + tl.arange(0, TILES.m)
        row_ok = rows < M
        mean, rstd = 0.0, 1.0
        if wide.norm.weight is not None:
            mean, rstd = row_statistics(wide.sources[0], rows, row_ok, wide.norm, LAYOUT.inner.width, TILES.k)
            tl.store(wide.norm.stats + 2 * rows, mean, row_ok)
            tl.store(wide.norm.stats + 2 * rows + 1, rstd, row_ok)
        if len(LAYOUT.noise_edges) > 1:
            draw_keep(narrow, rows, row_ok, LAYOUT)
            tl.debug_barrier()
        for index in tl.static_range(len(LAYOUT.inner.spans)):
            read_span(wide, narrow, z_ptr, rows, row_ok, mean, rstd, tokens, LAYOUT, index, Z_STRIDE, TILES)
        if len(LAYOUT.core_edges) > 1:
            tl.debug_barrier()
            mix(narrow, rows, row_ok, LAYOUT, TILES)
        tl.debug_barrier()
        if LAYOUT.inner.width != Z_STRIDE:
            append(narrow, z_ptr, rows, row_ok, LAYOUT, Z_STRIDE)
        if ROUNDING is not None:
            for index in tl.static_range(tl.constexpr(len(ROUNDING.bands.edges) - 1)):
                round_band(
                    wide, z_ptr, frozen.scales, rounded, rows, row_ok, mean, rstd, tokens, LAYOUT, ROUNDING, index
                )
        if seed_ptr is not None:
            for index in tl.static_range(len(LAYOUT.outer.spans)):
                seed_span(narrow, frozen.biases, addend_ptr, seed_ptr, rows, row_ok, LAYOUT, index, TILES)
    elif packed.matrix is not None:
        pack(program - row_tiles, frozen, narrow, packed, LAYOUT, Z_STRIDE)
    elif rounded.transposed is not None:
        transpose(program - row_tiles, frozen.weights, rounded.transposed, LAYOUT, ROUNDING)


def _writes_z(product: Product, is_rounded: bool) -> bool:
    """Rounding reads z twice. It applies a norm again, which costs less than a write; an activation does not."""
    if is_rounded and not product.returns_z and product.layout.activation == "none" and not product.layout.gated:
        return False
    return not product.reads_source


def project(
    product: Product,
    *,
    packed: Packed | None = None,
    rounded: Rounded | None = None,
    seed: Tensor | None = None,
    addend: Tensor | None = None,
) -> Tensor:
    """Fills the narrow arrays and a norm's statistics, and returns z.

    With `packed`, which it fills, z has the second narrow array appended. `seed` gets all but the frozen product.
    With `rounded`, which it fills too, the result is z only if the product `returns_z`.
    """
    wide, narrow, frozen, layout = product[:4]
    matrix = packed and packed.matrix
    depth = layout.inner.width if matrix is None else matrix.shape[0 if layout.backward else 1]
    writes_z = _writes_z(product, rounded is not None) or depth != layout.inner.width
    z = product.new(product.rows, depth) if writes_z else None
    if any(work is not None for work in (z, narrow, packed, rounded, seed)):
        tiles = project_tiles(product)
        copying_programs = pack_programs(layout) if packed else transposing_programs(rounded) if rounded else 0
        if not copying_programs:
            frozen = Frozen((), frozen.biases)
        launch(
            project_kernel,
            ceil_div(product.rows, tiles.m) + copying_programs,
            *(wide, narrow, frozen, z, packed or Packed(), rounded or Rounded(), addend, seed),
            *(product.rows, product.tokens),
            LAYOUT=layout,
            Z_STRIDE=depth,
            ROUNDING=rounded and Rounding.of(product),
            TILES=tiles,
            num_warps=tiles.warps,
            num_stages=tiles.stages,
            maxnreg=ALL_REGISTERS,
        )
    return wide.sources[0] if z is None else z
