"""The norms of q's and k's heads and rotary positions, in one launch each way."""

from collections.abc import Sequence

from torch import Tensor

from ...calls.rotary import RotaryCall
from ...kernels.rotary import Heads, rotary


def _launch(call: RotaryCall[Tensor], sources: Sequence[Tensor], *, backward: bool) -> Tensor:
    wide = sum(source.shape[-1] for source in sources)
    heads = Heads(
        queries=call.heads,
        keys=call.key_heads,
        width=wide // (call.heads + 2 * call.key_heads),
        turned=0 if call.cos is None else call.cos.shape[-1],
        interleaved=call.interleaved,
    )
    out = sources[0].new_empty((*sources[0].shape[:-1], wide))
    norms = [(norm.weight, norm.eps) for norm in call.norms]
    x = call.qkv if backward and norms else None
    return rotary(out, sources, heads, (call.cos, call.sin), norms, backward=backward, x=x)


class TritonRotary:
    def rotary(self, call: RotaryCall[Tensor]) -> Tensor:
        return _launch(call, [call.qkv], backward=False)

    def rotary_backward(self, call: RotaryCall[Tensor], pieces: Sequence[Tensor]) -> Tensor:
        return _launch(call, pieces, backward=True)
