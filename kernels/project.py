"""A wide array into rank space, and through the core: (t, h) from x going forward, (g, dt) from dy going back."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from .calls import FactCall, FactState, ceil_div
from .primitives import block_start, cast, dot, dot_precision, gelu, normalize
from .tiles import ALL_REGISTERS, project_tiles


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
    x0_ptr: tl.tensor,
    x1_ptr: tl.tensor,
    x2_ptr: tl.tensor,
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
    STRIDE: tl.constexpr,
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
        mean, rstd = _row_statistics(x0_ptr + row0 * STRIDE + rows * STRIDE, row_ok, eps, WIDTH, BLOCK_M, BLOCK_K)
        tl.store(stats_ptr + 2 * (row0 + rows), mean, row_ok)
        tl.store(stats_ptr + 2 * (row0 + rows) + 1, rstd, row_ok)

    # first_a = prologue(x)_a factor_a
    for block in range(BLOCKS):
        x_ptr = block_start(x0_ptr, x1_ptr, x2_ptr, block, D) + row0 * STRIDE
        for r0 in range(0, RANK, BLOCK_R):
            ranks = r0 + tl.arange(0, BLOCK_R)
            acc = tl.zeros((BLOCK_M, BLOCK_R), tl.float32)
            for k0 in range(0, D, BLOCK_K):
                cols = k0 + tl.arange(0, BLOCK_K)
                col_ok = (cols < D) & (block * D + cols < WIDTH)
                x_at, x_ok = rows[:, None] * STRIDE + cols[None, :], row_ok[:, None] & col_ok[None, :]
                z = tl.load(x_ptr + x_at, x_ok, 0.0)
                if PROLOGUE != "none":
                    if PROLOGUE == "gelu":
                        z = cast(gelu(z.to(tl.float32)), DTYPE)
                    else:
                        at = block * D + cols
                        z = cast(normalize(z.to(tl.float32), mean, rstd, gamma_ptr + at, beta_ptr + at, col_ok), DTYPE)
                    tl.store(z_ptr + row0 * STRIDE + block * D + x_at, z, x_ok & (r0 == 0))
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


def three(parts: Sequence[Tensor]) -> list[Tensor | None]:
    return [*parts, None, None][:3]


def _launch(
    call: FactCall,
    parts: Sequence[Tensor],
    first: Tensor,
    second: Tensor,
    *,
    backward: bool,
    z: Tensor | None = None,
    stats: Tensor | None = None,
) -> None:
    factor, (rows, stride) = call.up if backward else call.down, parts[0].shape
    prologue, rank = "none" if backward else call.prologue, factor.shape[-1]
    norm = (call.norm_weight, call.norm_bias, stats) if prologue == "layer_norm" else (None, None, None)
    tiles = project_tiles(call.dtype, prologue, rank, stride, call.block)
    project_kernel[(ceil_div(rows, tiles.m),)](
        *three(parts),
        factor,
        call.core,
        call.keep,
        *norm,
        z,
        first,
        None if call.core is None else second,
        rows,
        call.scale,
        call.eps,
        WIDTH=stride * len(parts),
        STRIDE=stride,
        D=call.block,
        BLOCKS=call.out_blocks if backward else call.in_blocks,
        RANK=rank,
        FACTOR_STRIDE=call.block * rank * (factor.dim() == 3),
        SECOND_WIDTH=second.shape[1],
        CORE_COLUMNS=call.up.shape[-1],
        PROLOGUE=prologue,
        BACKWARD=backward,
        PRECISION=dot_precision(call.dtype),
        BLOCK_M=tiles.m,
        BLOCK_K=tiles.k,
        BLOCK_R=tiles.n,
        num_warps=tiles.warps,
        num_stages=tiles.stages,
        maxnreg=ALL_REGISTERS,
    )


def project_input(call: FactCall) -> tuple[Tensor, FactState]:
    """Returns the prologue's output z, and the rank-space activations."""
    state = call.new_state()
    z = None if call.prologue == "none" else call.new_rows(call.x.shape[1])
    _launch(call, [call.x], state.h if call.core is None else state.t, state.h, backward=False, z=z, stats=state.stats)
    return call.x if z is None else z, state


def project_gradient(call: FactCall, dys: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Returns g = scale * dropout(dy V) and dt = g core^T."""
    g = call.new_rows(call.out_blocks * call.up.shape[-1])
    dt = g if call.core is None else call.new_rows(call.in_blocks * call.down.shape[-1])
    _launch(call, dys, g, dt, backward=True)
    return g, dt
