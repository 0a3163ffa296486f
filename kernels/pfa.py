"""Frame-aware attention. Each direction reads the frames once; only the CLS rows are read again."""

import triton
import triton.language as tl

from .primitives import cast

# Up to FRAME_TILE frames, every program scores its own clip and the forward is one launch.
FRAME_TILE = tl.constexpr(16)
KEY_TILE = tl.constexpr(256)
STEP = tl.constexpr(4096)
CHUNK = tl.constexpr(4 * 4096)


@triton.jit
def _real(mask_ptr: tl.tensor, first: tl.tensor, index: tl.tensor, count: tl.tensor) -> tl.tensor:
    real = index < count
    if mask_ptr is not None:
        real = real & (tl.load(mask_ptr + first + index, real, 0) != 0)
    return real


@triton.jit
def _scores(
    key_ptr: tl.tensor,
    text_ptr: tl.tensor,
    key_stride: tl.tensor,
    frames: tl.tensor,
    real: tl.tensor,
    temperature: tl.tensor,
    E: tl.constexpr,
) -> tl.tensor:
    total = tl.zeros((FRAME_TILE, KEY_TILE), tl.float32)
    for e0 in range(0, E, KEY_TILE):
        cols = e0 + tl.arange(0, KEY_TILE)[None, :]
        keys = tl.load(key_ptr + frames[:, None] * key_stride + cols, real[:, None] & (cols < E), 0.0)
        total += keys.to(tl.float32) * tl.load(text_ptr + cols, cols < E, 0.0).to(tl.float32)
    return tl.sum(total, 1) / temperature


@triton.jit
def _softmax(scores: tl.tensor, real: tl.tensor, MEAN: tl.constexpr) -> tl.tensor:
    top = tl.max(tl.where(real, scores, float("-inf")))
    weights = tl.exp(tl.where(real, scores - top, float("-inf")))
    weights /= tl.maximum(tl.sum(weights), 1.0)  # the sum is at least 1, unless no frame is real
    if MEAN:
        weights *= tl.sum(real.to(tl.float32))
    return weights


@triton.jit(do_not_specialize=["count"])
def pfa_weights_kernel(
    key_ptr: tl.tensor,
    text_ptr: tl.tensor,
    mask_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    count: tl.tensor,
    key_stride: tl.tensor,
    temperature: tl.tensor,
    E: tl.constexpr,
    MEAN: tl.constexpr,
) -> None:
    clip = tl.program_id(0).to(tl.int64)
    first = clip * count
    for i0 in range(0, count, FRAME_TILE):
        index = i0 + tl.arange(0, FRAME_TILE)
        real = _real(mask_ptr, first, index, count)
        scores = _scores(key_ptr, text_ptr + clip * E, key_stride, first + index, real, temperature, E)
        tl.store(weights_ptr + first + index, scores, index < count)
    tl.debug_barrier()
    every = tl.arange(0, 1024)
    all_scores = tl.load(weights_ptr + first + every, every < count, 0.0)
    tl.store(
        weights_ptr + first + every, _softmax(all_scores, _real(mask_ptr, first, every, count), MEAN), every < count
    )


@triton.jit(do_not_specialize=["count"])
def pfa_weigh_kernel(
    source_ptr: tl.tensor,
    target_ptr: tl.tensor,
    key_ptr: tl.tensor,
    text_ptr: tl.tensor,
    mask_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    frames_ptr: tl.tensor,
    partial_ptr: tl.tensor,
    count: tl.tensor,
    frame_size: tl.tensor,
    key_stride: tl.tensor,
    temperature: tl.tensor,
    D: tl.constexpr,
    E: tl.constexpr,
    MEAN: tl.constexpr,
) -> None:
    """target = source with its patches weighted. Given keys, it makes the weights; given frames, their gradient."""
    chunks = tl.cdiv(frame_size, CHUNK)
    frame, chunk = (tl.program_id(0) // chunks).to(tl.int64), tl.program_id(0) % chunks
    clip = frame // count
    if key_ptr is not None:
        index = tl.arange(0, FRAME_TILE)
        real = _real(mask_ptr, clip * count, index, count)
        scores = _scores(key_ptr, text_ptr + clip * E, key_stride, clip * count + index, real, temperature, E)
        weight = tl.sum(tl.where(index == frame % count, _softmax(scores, real, MEAN), 0.0))
        tl.store(weights_ptr + frame, weight, chunk == 0)
    else:
        weight = tl.load(weights_ptr + frame)
    is_real = _real(mask_ptr, clip * count, frame % count, count)

    total = tl.zeros((STEP,), tl.float32)
    for step in tl.static_range(0, CHUNK, STEP):
        at = chunk * CHUNK + step + tl.arange(0, STEP)
        ok = at < frame_size
        # A masked frame is never read, so it may hold NaN.
        source = tl.load(source_ptr + frame * frame_size + at, ok & is_real, 0.0).to(tl.float32)
        if target_ptr is not None:
            weighted = tl.where(at < D, source, source * weight)
            tl.store(target_ptr + frame * frame_size + at, cast(weighted, target_ptr.dtype.element_ty), ok)
        if partial_ptr is not None:
            patches = tl.load(frames_ptr + frame * frame_size + at, ok & is_real & (at >= D), 0.0)
            total += source * patches.to(tl.float32)
    if partial_ptr is not None:
        tl.store(partial_ptr + tl.program_id(0), tl.sum(total))


@triton.jit(do_not_specialize=["count"])
def pfa_scores_backward_kernel(
    key_ptr: tl.tensor,
    text_ptr: tl.tensor,
    mask_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    dweights_ptr: tl.tensor,
    dkey_ptr: tl.tensor,
    dtext_ptr: tl.tensor,
    count: tl.tensor,
    key_stride: tl.tensor,
    temperature: tl.tensor,
    E: tl.constexpr,
    ACCUMULATE: tl.constexpr,
) -> None:
    PER_CLIP: tl.constexpr = (E + KEY_TILE - 1) // KEY_TILE
    clip = (tl.program_id(0) // PER_CLIP).to(tl.int64)
    first = clip * count
    cols = tl.program_id(0) % PER_CLIP * KEY_TILE + tl.arange(0, KEY_TILE)
    every = tl.arange(0, 1024)
    all_real = _real(mask_ptr, first, every, count)
    all_weights = tl.load(weights_ptr + first + every, all_real, 0.0)
    expected = tl.sum(all_weights * tl.load(dweights_ptr + first + every, all_real, 0.0))
    expected /= tl.maximum(tl.sum(all_weights), 0.5)

    text = tl.load(text_ptr + clip * E + cols, cols < E, 0.0).to(tl.float32)
    dtext = tl.zeros((KEY_TILE,), tl.float32)
    for i0 in range(0, count, FRAME_TILE):
        index = i0 + tl.arange(0, FRAME_TILE)
        real = _real(mask_ptr, first, index, count)
        # dscore = A (dA - the softmax's mean of dA) / temperature
        dweights = tl.load(dweights_ptr + first + index, real, 0.0)
        dscores = tl.load(weights_ptr + first + index, real, 0.0) * (dweights - expected) / temperature
        at, ok = (first + index)[:, None] * key_stride + cols[None, :], (index < count)[:, None] & (cols < E)[None, :]
        if dtext_ptr is not None:
            dtext += tl.sum(dscores[:, None] * tl.load(key_ptr + at, ok & real[:, None], 0.0).to(tl.float32), 0)
        if dkey_ptr is not None:
            dkeys = dscores[:, None] * text[None, :]
            if ACCUMULATE:
                dkeys += tl.load(dkey_ptr + at, ok, 0.0).to(tl.float32)
            tl.store(dkey_ptr + at, cast(dkeys, dkey_ptr.dtype.element_ty), ok)
    if dtext_ptr is not None:
        tl.store(dtext_ptr + clip * E + cols, cast(dtext, dtext_ptr.dtype.element_ty), cols < E)
