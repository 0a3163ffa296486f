"""One GEMM whose accumulator also takes a low-rank product, with the bias, activation and residual as its epilogue."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..numerics import ceil_div
from .launch import launch
from .primitives import activate, activate_backward, cast, dot, dot_precision
from .tiles import Tiles, gemm_candidates, gemm_register_limit, is_aligned, without_spills


class LowRank(NamedTuple):
    """Adds narrow_b factor_b^T to block b of the output. `narrow` may be a slice of columns."""

    narrow: Tensor
    factor: Tensor


@triton.jit(do_not_specialize=["M"])
def gemm_kernel(
    a_ptr: tl.tensor,
    b_ptr: tl.tensor,
    narrow_ptr: tl.tensor,
    factor_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    addend_ptr: tl.tensor,
    pre_ptr: tl.tensor,
    out_ptr: tl.tensor,
    M: tl.tensor,
    scale: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    A_STRIDE: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    B_STRIDE_K: tl.constexpr,
    B_STRIDE_N: tl.constexpr,
    D: tl.constexpr,
    RANK: tl.constexpr,
    NARROW_STRIDE: tl.constexpr,
    FACTOR_STRIDE: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BACKWARD: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_R: tl.constexpr,
) -> None:
    DTYPE: tl.constexpr = out_ptr.dtype.element_ty
    # A tile never straddles two blocks. Neighbouring programs share their rows, and the weight stays in L2.
    PER_BLOCK: tl.constexpr = (D + BLOCK_N - 1) // BLOCK_N
    PER_ROW: tl.constexpr = (N + D - 1) // D * PER_BLOCK
    tile = tl.program_id(0) % PER_ROW
    row0 = (tl.program_id(0) // PER_ROW).to(tl.int64) * BLOCK_M
    block, within = tile // PER_BLOCK, tile % PER_BLOCK * BLOCK_N
    col0 = block * D + within
    rows, cols = tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_N)
    row_ok = row0 + rows < M
    if N % D == 0 and D % BLOCK_N == 0:
        col_ok = tl.full((BLOCK_N,), True, tl.int1)
    else:
        col_ok = (within + cols < D) & (col0 + cols < N)

    # The low-rank product comes first: after the loop, Triton 3.6 serialises the wgmma instructions.
    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    if narrow_ptr is not None:
        narrow_ptr += row0 * NARROW_STRIDE + block * RANK
        factor_ptr += block * FACTOR_STRIDE + within * RANK
        for r0 in tl.range(0, RANK, BLOCK_R, num_stages=1):
            ranks = r0 + tl.arange(0, BLOCK_R)
            narrow_at = rows[:, None] * NARROW_STRIDE + ranks[None, :]
            narrow = tl.load(narrow_ptr + narrow_at, row_ok[:, None] & (ranks < RANK)[None, :], 0.0)
            factor_at = cols[None, :] * RANK + ranks[:, None]
            factor = tl.load(factor_ptr + factor_at, col_ok[None, :] & (ranks < RANK)[:, None], 0.0)
            acc = dot(narrow, cast(factor, DTYPE), acc, PRECISION)

    a_ptr += row0 * A_STRIDE
    b_ptr += col0.to(tl.int64) * B_STRIDE_N
    inner = tl.arange(0, BLOCK_K)
    for k0 in range(0, K, BLOCK_K):
        a_ok, b_ok = row_ok[:, None], col_ok[None, :]
        if K % BLOCK_K != 0:
            a_ok, b_ok = a_ok & (k0 + inner < K)[None, :], b_ok & (k0 + inner < K)[:, None]
        a = tl.load(a_ptr + (rows[:, None] * A_STRIDE + inner[None, :]), a_ok, 0.0)
        b = tl.load(b_ptr + (inner[:, None] * B_STRIDE_K + cols[None, :] * B_STRIDE_N), b_ok, 0.0)
        acc = dot(a, b, acc, PRECISION)
        a_ptr += BLOCK_K
        b_ptr += BLOCK_K * B_STRIDE_K

    start, at, ok = (
        row0 * OUT_STRIDE + col0,
        rows[:, None] * OUT_STRIDE + cols[None, :],
        row_ok[:, None] & col_ok[None, :],
    )
    if bias_ptr is not None:
        acc += tl.load(bias_ptr + col0 + cols, col_ok, 0.0).to(tl.float32)[None, :]
    acc *= scale
    if ACTIVATION != "none":
        if BACKWARD:
            acc = activate_backward(acc, tl.load(pre_ptr + start + at, ok, 0.0).to(tl.float32), ACTIVATION)
        else:
            if pre_ptr is not None:
                tl.store(pre_ptr + start + at, cast(acc, DTYPE), ok)
            acc = activate(acc, ACTIVATION)
    if addend_ptr is not None:
        acc += tl.load(addend_ptr + start + at, ok, 0.0).to(tl.float32)
    tl.store(out_ptr + start + at, cast(acc, DTYPE), ok)


def gemm(
    out: Tensor,
    a: Tensor,
    b: Tensor,
    *,
    low_rank: LowRank | None = None,
    bias: Tensor | None = None,
    scale: float = 1.0,
    activation: str = "none",
    backward: bool = False,
    pre: Tensor | None = None,
    addend: Tensor | None = None,
    tiles: Tiles | None = None,
) -> Tensor:
    """out = act(scale * (a b + low rank + bias)) + addend.

    Going forward `pre` receives the activation's input; going `backward` it is read, and its slope applied.
    `a` and `out` may be slices of columns; `pre` and `addend` have the strides of `out`.
    """
    (rows, columns), inner = out.shape, a.shape[1]
    narrow, factor = low_rank or (None, None)
    block, rank = (columns, 0) if factor is None else factor.shape[-2:]
    if not b.T.is_contiguous():
        b = b.contiguous()
    widths = columns, block, out.stride(0)
    if tiles is None or not is_aligned(inner, a.stride(0), *widths):
        tiles = gemm_candidates(out.dtype, (inner, a.stride(0), *widths))[0]
    tiles = without_spills(tiles, activation, rank)
    launch(
        gemm_kernel,
        ceil_div(rows, tiles.m) * ceil_div(columns, block) * ceil_div(block, tiles.n),
        a,
        b,
        narrow,
        factor,
        bias,
        addend,
        pre,
        out,
        rows,
        scale,
        N=columns,
        K=inner,
        A_STRIDE=a.stride(0),
        OUT_STRIDE=out.stride(0),
        B_STRIDE_K=b.stride(0),
        B_STRIDE_N=b.stride(1),
        D=block,
        RANK=rank,
        NARROW_STRIDE=0 if narrow is None else narrow.stride(0),
        FACTOR_STRIDE=block * rank * (factor is not None and factor.dim() == 3),
        ACTIVATION=activation,
        BACKWARD=backward,
        PRECISION=dot_precision(out.dtype),
        BLOCK_M=tiles.m,
        BLOCK_N=tiles.n,
        BLOCK_K=tiles.k,
        BLOCK_R=16,
        num_warps=tiles.warps,
        num_stages=tiles.stages,
        maxnreg=gemm_register_limit(tiles, rank),
    )
    return out
