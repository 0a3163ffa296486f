"""Tiles of a `Product`'s operands, in fp32. Arrays that lie side by side are read as one."""

import triton
import triton.language as tl

from .primitives import activate, computed_once


@triton.jit
def load_tile(ptr: tl.tensor, rows: tl.tensor, cols: tl.tensor, ok: tl.tensor, STRIDE: tl.constexpr) -> tl.tensor:
    return tl.load(ptr + rows[:, None] * STRIDE + cols[None, :], ok, 0.0).to(tl.float32)


@triton.jit
def row_statistics(
    x_ptr: tl.tensor, rows: tl.tensor, row_ok: tl.tensor, norm: tl.tuple, WIDTH: tl.constexpr, BLOCK_K: tl.constexpr
) -> tl.tensor:
    total = tl.zeros((rows.shape[0], BLOCK_K), tl.float32)
    if norm.rms is None:
        for k0 in range(0, WIDTH, BLOCK_K):
            cols = k0 + tl.arange(0, BLOCK_K)
            total += load_tile(x_ptr, rows, cols, row_ok[:, None] & (cols < WIDTH)[None, :], WIDTH)
    mean = tl.sum(total, 1) / WIDTH
    total = tl.zeros((rows.shape[0], BLOCK_K), tl.float32)
    for k0 in range(0, WIDTH, BLOCK_K):
        cols = k0 + tl.arange(0, BLOCK_K)
        ok = row_ok[:, None] & (cols < WIDTH)[None, :]
        centred = tl.where(ok, load_tile(x_ptr, rows, cols, ok, WIDTH) - mean[:, None], 0.0)
        total += centred * centred
    return mean, 1.0 / tl.sqrt_rn(tl.sum(total, 1) / WIDTH + norm.eps)


@triton.jit
def normalized(
    x: tl.tensor, norm: tl.tuple, mean: tl.tensor, rstd: tl.tensor, cols: tl.tensor, col_ok: tl.tensor
) -> tl.tensor:
    z = (x - mean[:, None]) * rstd[:, None] * tl.load(norm.weight + cols, col_ok, 0.0).to(tl.float32)[None, :]
    if norm.bias is not None:
        z += tl.load(norm.bias + cols, col_ok, 0.0).to(tl.float32)[None, :]
    return z


@triton.jit
def scaled(
    tile: tl.tensor,
    scaling: tl.tuple,
    rows: tl.tensor,
    row_ok: tl.tensor,
    cols: tl.tensor,
    col_ok: tl.tensor,
    tokens: tl.tensor,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    if scaling.factor is not None:
        tile *= scaling.factor
        if scaling.gain is not None:
            tile *= tl.load(scaling.gain + cols, col_ok, 0.0).to(tl.float32)[None, :]
        if scaling.keep is not None:
            tile *= load_tile(scaling.keep, rows, cols, row_ok[:, None] & col_ok[None, :], WIDTH)
        if scaling.sample_gain is not None:
            tile *= tl.load(scaling.sample_gain + rows // tokens, row_ok, 0.0).to(tl.float32)[:, None]
    return tile


@triton.jit
def input_tile(
    wide: tl.tuple,
    rows: tl.tensor,
    row_ok: tl.tensor,
    within: tl.tensor,
    col_ok: tl.tensor,
    mean: tl.tensor,
    rstd: tl.tensor,
    tokens: tl.tensor,
    LAYOUT: tl.constexpr,
    INDEX: tl.constexpr,
) -> tl.tensor:
    """z at the columns `within` one span of the inner side."""
    SPAN: tl.constexpr = LAYOUT.inner.spans[INDEX]
    ACTIVATION: tl.constexpr = LAYOUT.activation
    x_ptr, ok = wide.sources[SPAN.source] + SPAN.offset, row_ok[:, None] & col_ok[None, :]
    z = load_tile(x_ptr, rows, within, ok, LAYOUT.source_strides[SPAN.source])
    if wide.norm.weight is not None:
        z = normalized(z, wide.norm, mean, rstd, SPAN.start + within, col_ok)
    z = activate(z, ACTIVATION)
    if LAYOUT.gated:
        z *= load_tile(x_ptr + LAYOUT.inner.width, rows, within, ok, LAYOUT.source_strides[SPAN.source])
    if ACTIVATION != "none":
        z = computed_once(z)
    return scaled(z, wide.scaling, rows, row_ok, SPAN.start + within, col_ok, tokens, LAYOUT.inner.width)


@triton.jit
def weight_tile(
    weights: tl.tuple, rows: tl.tensor, cols: tl.tensor, col_ok: tl.tensor, LAYOUT: tl.constexpr
) -> tl.tensor:
    tile = tl.zeros((rows.shape[0], cols.shape[0]), tl.float32)
    for i in tl.static_range(len(weights)):
        own = (rows >= LAYOUT.weight_edges[i]) & (rows < LAYOUT.weight_edges[i + 1])
        row_at = (rows - LAYOUT.weight_edges[i]).to(tl.int64) * LAYOUT.weight_strides[i][0]
        at = row_at[:, None] + cols.to(tl.int64)[None, :] * LAYOUT.weight_strides[i][1]
        tile += tl.load(weights[i] + at, own[:, None] & col_ok[None, :], 0.0).to(tl.float32)
    return tile


@triton.jit
def bias_row(biases: tl.tuple, cols: tl.tensor, LAYOUT: tl.constexpr) -> tl.tensor:
    row = tl.zeros(cols.shape, tl.float32)
    for i in tl.static_range(tl.constexpr(len(LAYOUT.weight_edges) - 1)):
        if biases[i] is not None:
            own = (cols >= LAYOUT.weight_edges[i]) & (cols < LAYOUT.weight_edges[i + 1])
            row += tl.load(biases[i] + (cols - LAYOUT.weight_edges[i]), own, 0.0).to(tl.float32)
    return row


@triton.jit
def core_tile(cores: tl.tuple, ts: tl.tensor, hs: tl.tensor, ok: tl.tensor, LAYOUT: tl.constexpr) -> tl.tensor:
    """What links columns `ts` of t to columns `hs` of h. The two broadcast against each other."""
    DOWN: tl.constexpr = LAYOUT.outer if LAYOUT.backward else LAYOUT.inner
    UP: tl.constexpr = LAYOUT.inner if LAYOUT.backward else LAYOUT.outer
    at = (hs // UP.rank * (DOWN.blocks * DOWN.rank) + ts) * UP.rank + hs % UP.rank
    tile = tl.zeros(at.shape, tl.float32)
    for i in tl.static_range(len(cores)):
        own = ok & (at >= LAYOUT.core_edges[i]) & (at < LAYOUT.core_edges[i + 1])
        tile += tl.load(cores[i] + (at - LAYOUT.core_edges[i]), own, 0.0).to(tl.float32)
    return tile


@triton.jit
def locate(cols: tl.tensor, SIDE: tl.constexpr) -> tl.tensor:
    """Each column's block, or -1 if it has none, and its place in that block."""
    block, within = tl.full(cols.shape, -1, tl.int32), tl.zeros(cols.shape, tl.int32)
    for i in tl.static_range(len(SIDE.spans)):
        if SIDE.spans[i].first_block >= 0:
            place = cols - SIDE.spans[i].start
            own = (place >= 0) & (place < SIDE.spans[i].width)
            block = tl.where(own, SIDE.spans[i].first_block + place // SIDE.block, block)
            within = tl.where(own, place % SIDE.block, within)
    return block, within


@triton.jit
def diagonal_tile(
    factor_ptr: tl.tensor, block: tl.tensor, within: tl.tensor, narrow_cols: tl.tensor, SIDE: tl.constexpr
) -> tl.tensor:
    """[wide, narrow] entries of the matrix that has each block's factor on its diagonal."""
    ranks = narrow_cols[None, :] - block[:, None] * SIDE.rank
    at = (block * SIDE.factor_stride + within * SIDE.rank)[:, None] + ranks
    return tl.load(factor_ptr + at, (block >= 0)[:, None] & (ranks >= 0) & (ranks < SIDE.rank), 0.0).to(tl.float32)
