"""A wide array into rank space, and through the core: (t, h) from x going forward, (g, dt) from dy going back."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..numerics import ceil_div
from .primitives import cast, dot, dot_precision, gelu, normalize
from .tiles import ALL_REGISTERS, project_tiles


class Factored(NamedTuple):
    """The arrays of one layer's update: z = prologue(x), t_a = z_a down_a and h = scale * keep * (t core).

    A factor is [d, rank] or [blocks, d, rank]. Without a core, t is not kept. h has the dtype of the products.
    """

    x: Tensor
    down: Tensor
    core: Tensor | None
    up: Tensor
    keep: Tensor | None
    scale: float
    prologue: str  # "none", "gelu" or "layer_norm"
    norm_weight: Tensor | None
    norm_bias: Tensor | None
    eps: float
    t: Tensor
    h: Tensor
    stats: Tensor

    @property
    def block(self) -> int:
        return self.down.shape[-2]


@triton.jit
def _row_statistics(
    row_ptrs: tl.tensor,
    row_ok: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    total = tl.zeros((BLOCK_M, BLOCK_K), tl.float32)
    for k0 in range(0, WIDTH, BLOCK_K):
        cols = k0 + tl.arange(0, BLOCK_K)[None, :]
        total += tl.load(row_ptrs[:, None] + cols, row_ok[:, None] & (cols < WIDTH), 0.0).to(tl.float32)
    mean = tl.sum(total, 1) / WIDTH
    total = tl.zeros((BLOCK_M, BLOCK_K), tl.float32)
    for k0 in range(0, WIDTH, BLOCK_K):
        cols = k0 + tl.arange(0, BLOCK_K)[None, :]
        x = tl.load(row_ptrs[:, None] + cols, row_ok[:, None] & (cols < WIDTH), 0.0).to(tl.float32)
        centred = tl.where(cols < WIDTH, x - mean[:, None], 0.0)
        total += centred * centred
    return mean, 1.0 / tl.sqrt_rn(tl.sum(total, 1) / WIDTH + eps)


@triton.jit
def _scale_and_drop(acc: tl.tensor, keep_ptr: tl.tensor, at: tl.tensor, ok: tl.tensor, scale: tl.tensor) -> tl.tensor:
    acc *= scale
    if keep_ptr is not None:
        acc *= tl.load(keep_ptr + at, ok, 0).to(tl.float32)
    return acc


@triton.jit(do_not_specialize=["M"])
def project_kernel(
    wide_ptr: tl.tensor,
    factor_ptr: tl.tensor,
    core_ptr: tl.tensor,
    keep_ptr: tl.tensor,
    gamma_ptr: tl.tensor,
    beta_ptr: tl.tensor,
    stats_ptr: tl.tensor,
    z_ptr: tl.tensor,
    first_ptr: tl.tensor,
    second_ptr: tl.tensor,
    M: tl.tensor,
    scale: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    D: tl.constexpr,
    BLOCKS: tl.constexpr,
    RANK: tl.constexpr,
    FACTOR_STRIDE: tl.constexpr,
    SECOND_WIDTH: tl.constexpr,
    CORE_COLUMNS: tl.constexpr,
    PROLOGUE: tl.constexpr,
    BACKWARD: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_R: tl.constexpr,
) -> None:
    DTYPE: tl.constexpr = first_ptr.dtype.element_ty
    FIRST_WIDTH: tl.constexpr = BLOCKS * RANK
    row0 = tl.program_id(0).to(tl.int64) * BLOCK_M
    rows = tl.arange(0, BLOCK_M)
    row_ok = row0 + rows < M
    if PROLOGUE == "layer_norm":
        mean, rstd = _row_statistics(wide_ptr + row0 * WIDTH + rows * WIDTH, row_ok, eps, WIDTH, BLOCK_M, BLOCK_K)
        tl.store(stats_ptr + 2 * (row0 + rows), mean, row_ok)
        tl.store(stats_ptr + 2 * (row0 + rows) + 1, rstd, row_ok)

    # first_a = prologue(x)_a factor_a
    for block in range(BLOCKS):
        x_ptr = wide_ptr + block * D + row0 * WIDTH
        for r0 in range(0, RANK, BLOCK_R):
            ranks = r0 + tl.arange(0, BLOCK_R)
            acc = tl.zeros((BLOCK_M, BLOCK_R), tl.float32)
            for k0 in range(0, D, BLOCK_K):
                cols = k0 + tl.arange(0, BLOCK_K)
                col_ok = (cols < D) & (block * D + cols < WIDTH)
                x_at, x_ok = rows[:, None] * WIDTH + cols[None, :], row_ok[:, None] & col_ok[None, :]
                z = tl.load(x_ptr + x_at, x_ok, 0.0)
                if PROLOGUE != "none":
                    if PROLOGUE == "gelu":
                        z = cast(gelu(z.to(tl.float32)), DTYPE)
                    else:
                        at = block * D + cols
                        z = cast(normalize(z.to(tl.float32), mean, rstd, gamma_ptr + at, beta_ptr + at, col_ok), DTYPE)
                    tl.store(z_ptr + row0 * WIDTH + block * D + x_at, z, x_ok & (r0 == 0))
                factor_at = block * FACTOR_STRIDE + cols[:, None] * RANK + ranks[None, :]
                factor = tl.load(factor_ptr + factor_at, col_ok[:, None] & (ranks < RANK)[None, :], 0.0)
                acc = dot(z, cast(factor, DTYPE), acc, PRECISION)
            first_at = row0 * FIRST_WIDTH + (rows[:, None] * FIRST_WIDTH + block * RANK + ranks[None, :])
            first_ok = row_ok[:, None] & (ranks < RANK)[None, :]
            if BACKWARD or core_ptr is None:
                acc = _scale_and_drop(acc, keep_ptr, first_at, first_ok, scale)
            tl.store(first_ptr + first_at, cast(acc, DTYPE), first_ok)

    # second = first core. The rows come back from cache, which frees the register use from the rank.
    if core_ptr is not None:
        tl.debug_barrier()
        for q0 in range(0, SECOND_WIDTH, BLOCK_R):
            q = q0 + tl.arange(0, BLOCK_R)[None, :]
            mixed = tl.zeros((BLOCK_M, BLOCK_R), tl.float32)
            for p0 in tl.range(0, FIRST_WIDTH, BLOCK_R, num_stages=1):
                p = p0 + tl.arange(0, BLOCK_R)
                first_ptrs = first_ptr + row0 * FIRST_WIDTH + (rows[:, None] * FIRST_WIDTH + p[None, :])
                first = tl.load(first_ptrs, row_ok[:, None] & (p < FIRST_WIDTH)[None, :], 0.0)
                if BACKWARD:
                    core_at = (p[:, None] // CORE_COLUMNS * SECOND_WIDTH + q) * CORE_COLUMNS + p[:, None] % CORE_COLUMNS
                else:
                    core_at = (q // CORE_COLUMNS * FIRST_WIDTH + p[:, None]) * CORE_COLUMNS + q % CORE_COLUMNS
                core = tl.load(core_ptr + core_at, (p < FIRST_WIDTH)[:, None] & (q < SECOND_WIDTH), 0.0)
                mixed = dot(first, cast(core, DTYPE), mixed, PRECISION)
            second_at = row0 * SECOND_WIDTH + (rows[:, None] * SECOND_WIDTH + q)
            second_ok = row_ok[:, None] & (q < SECOND_WIDTH)
            if not BACKWARD:
                mixed = _scale_and_drop(mixed, keep_ptr, second_at, second_ok, scale)
            tl.store(second_ptr + second_at, cast(mixed, DTYPE), second_ok)


def _launch(layer: Factored, wide: Tensor, first: Tensor, second: Tensor, z: Tensor | None, backward: bool) -> None:
    factor, (rows, width), dtype = layer.up if backward else layer.down, wide.shape, layer.h.dtype
    prologue, rank = "none" if backward else layer.prologue, factor.shape[-1]
    norm = (layer.norm_weight, layer.norm_bias, layer.stats) if prologue == "layer_norm" else (None, None, None)
    tiles = project_tiles(dtype, prologue, rank, width, layer.block)
    project_kernel[(ceil_div(rows, tiles.m),)](
        wide,
        factor,
        layer.core,
        layer.keep,
        *norm,
        z,
        first,
        None if layer.core is None else second,
        rows,
        layer.scale,
        layer.eps,
        WIDTH=width,
        D=layer.block,
        BLOCKS=ceil_div(width, layer.block),
        RANK=rank,
        FACTOR_STRIDE=layer.block * rank * (factor.dim() == 3),
        SECOND_WIDTH=second.shape[1],
        CORE_COLUMNS=layer.up.shape[-1],
        PROLOGUE=prologue,
        BACKWARD=backward,
        PRECISION=dot_precision(dtype),
        BLOCK_M=tiles.m,
        BLOCK_K=tiles.k,
        BLOCK_R=tiles.n,
        num_warps=tiles.warps,
        num_stages=tiles.stages,
        maxnreg=ALL_REGISTERS,
    )


def project_input(layer: Factored) -> Tensor:
    """Fills t, h and the norm's statistics, and returns z."""
    z = None if layer.prologue == "none" else layer.h.new_empty(layer.x.shape)
    _launch(layer, layer.x, layer.h if layer.core is None else layer.t, layer.h, z, backward=False)
    return layer.x if z is None else z


def project_gradient(layer: Factored, dy: Tensor) -> tuple[Tensor, Tensor]:
    """Returns g = scale * dropout(dy V) and dt = g core^T."""
    g = dy.new_empty(layer.h.shape)
    dt = g if layer.core is None else dy.new_empty(layer.t.shape)
    _launch(layer, dy, g, dt, None, backward=True)
    return g, dt
