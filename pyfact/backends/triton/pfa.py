"""Frame-aware attention as Triton launches."""

import torch
from torch import Tensor

from ...calls.operands import buffer_if
from ...calls.pfa import PfaCall, PfaGrads
from ...kernels.launch import launch
from ...kernels.pfa import CHUNK, FRAME_TILE, KEY_TILE, pfa_scores_backward_kernel, pfa_weigh_kernel, pfa_weights_kernel
from ...numerics import ceil_div


def _keys(call: PfaCall[Tensor]) -> tuple[Tensor, int]:
    """The array that holds the scored rows, and the distance between them."""
    if call.keys is None:
        return call.frames, call.frames.shape[2] * call.frames.shape[3]
    return call.keys, call.keys.shape[2]


def _chunks(call: PfaCall[Tensor]) -> int:
    return ceil_div(call.frames.shape[2] * call.frames.shape[3], CHUNK.value)


def _weigh(
    call: PfaCall[Tensor],
    source: Tensor,
    target: Tensor | None,
    weights: Tensor,
    *,
    score: bool,
    partial: Tensor | None = None,
) -> None:
    (batch, count, tokens, width), (keys, key_stride) = call.frames.shape, _keys(call)
    launch(
        pfa_weigh_kernel,
        batch * count * _chunks(call),
        source,
        target,
        keys if score else None,
        call.text,
        call.mask,
        weights,
        call.frames,
        partial,
        count,
        tokens * width,
        key_stride,
        call.temperature,
        D=width,
        E=call.text.shape[1],
        MEAN=call.mean,
        num_warps=8,
    )


class TritonPfa:
    def pfa(self, call: PfaCall[Tensor]) -> tuple[Tensor, Tensor]:
        (batch, count), (keys, key_stride) = call.frames.shape[:2], _keys(call)
        out, weights = torch.empty_like(call.frames), call.frames.new_empty((batch, count), dtype=torch.float32)
        if count > FRAME_TILE.value:
            scoring = count, key_stride, call.temperature, call.text.shape[1], call.mean
            launch(pfa_weights_kernel, batch, keys, call.text, call.mask, weights, *scoring)
        _weigh(call, call.frames, out, weights, score=count <= FRAME_TILE.value)
        return out, weights

    def pfa_backward(
        self, call: PfaCall[Tensor], weights: Tensor, dout: Tensor, dweights: Tensor, wanted: PfaGrads[bool]
    ) -> PfaGrads[Tensor | None]:
        (batch, count), (keys, key_stride), key_width = weights.shape, _keys(call), call.text.shape[1]
        dframes, dtext, dkeys = map(buffer_if, wanted, (call.frames, call.text, call.keys))
        key_grad = dframes if call.keys is None else dkeys
        partial = None if key_grad is None and dtext is None else weights.new_empty((batch, count, _chunks(call)))
        _weigh(call, dout, dframes, weights, score=False, partial=partial)
        if partial is not None:
            launch(
                pfa_scores_backward_kernel,
                batch * ceil_div(key_width, KEY_TILE.value),
                keys,
                call.text,
                call.mask,
                weights,
                partial.sum(2).add_(dweights),
                key_grad,
                dtext,
                count,
                key_stride,
                call.temperature,
                E=key_width,
                ACCUMULATE=call.keys is None,
                num_warps=8,
            )
        return PfaGrads(dframes, dtext, dkeys)
