"""The C++ back end, in fp32: torch runs the large GEMMs, the extension all else. `variant` is the SIMD level."""

import importlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..kernels.calls import AdapterCall, FactCall, FactState, PfaCall, gradient_buffers
from .eager import adapter_parameter_grads

extension: Any = importlib.import_module("pyfact._C")

LEVELS: list[str] = extension.supported_levels()
# A level joins this list once the whole suite has passed with it as the default.
PROVEN_LEVELS = ("portable", "avx2")
DEFAULT_LEVEL = [level for level in LEVELS if level in PROVEN_LEVELS][-1]


def _array(tensor: Tensor | None) -> tuple[int, int] | None:
    if tensor is None:
        return None
    if not (tensor.is_cpu and tensor.is_contiguous() and tensor.dtype in (torch.float32, torch.bool)):
        raise ValueError(f"the C++ kernels take contiguous fp32 CPU tensors, not {tensor.dtype} on {tensor.device}")
    return tensor.data_ptr(), tensor.nbytes


def _on(variant: str) -> tuple[str, int]:
    # A new Python thread would ignore torch.set_num_threads if OpenMP were left to choose.
    return variant or DEFAULT_LEVEL, torch.get_num_threads()


def _fact(call: FactCall, state: FactState) -> Any:
    rows, width = call.x.shape
    return extension.Fact(
        rows,
        call.block,
        (_array(call.down), width, call.down.shape[-1], call.down.dim() == 3),
        (_array(call.up), call.out_width, call.up.shape[-1], call.up.dim() == 3),
        len(call.weights),
        _array(call.core),
        _array(call.keep),
        call.scale,
        _array(call.x),
        call.prologue,
        *map(_array, (call.norm_weight, call.norm_bias, state.stats, state.t, state.h)),
    )


def fact_forward(
    call: FactCall, biases: Sequence[Tensor | None], residual: Tensor | None, variant: str
) -> tuple[list[Tensor], FactState]:
    state, ys = call.new_state(), call.new_outputs()
    z = call.x if call.prologue == "none" else torch.empty_like(call.x)
    arrays = [_array(y) for y in ys], [_array(bias) for bias in biases]
    extension.fact_forward(*_on(variant), _fact(call, state), call.eps, _array(z), *arrays, _array(residual))
    for y, weight in zip(ys, call.weights, strict=True):
        y.addmm_(z, weight.T)
    return ys, state


def fact_backward(
    call: FactCall, state: FactState, dys: Sequence[Tensor], needs: Sequence[bool], variant: str
) -> list[Tensor | None]:
    dx = None
    if needs[0]:
        dx = dys[0] @ call.weights[0]
        for dy, weight in zip(dys[1:], call.weights[1:], strict=True):
            dx.addmm_(dy, weight)
    grads = [dx, *gradient_buffers((call.down, call.core, call.up), needs[1:])]
    extension.fact_backward(*_on(variant), _fact(call, state), [_array(dy) for dy in dys], *map(_array, grads))
    return grads


def dense_weight(weight: Tensor, u: Tensor, core: Tensor, v: Tensor, scale: float, variant: str) -> Tensor:
    out = torch.empty_like(weight)
    arrays = map(_array, (weight, u, core, v, out))
    extension.dense_weight(*_on(variant), *weight.shape, len(u), *core.shape[2:], scale, *arrays)
    return out


def adapter_forward(
    call: AdapterCall, residual: Tensor | None, save: bool, variant: str
) -> tuple[Tensor, Tensor, Tensor]:
    gelu = call.activation == "gelu"
    pre = call.x @ call.down.T
    hidden = torch.empty_like(pre) if gelu and save else pre
    extension.activate(*_on(variant), *pre.shape, _array(pre), _array(call.down_bias), gelu, _array(hidden))
    y, residual = torch.empty_like(call.x), call.x if call.add_input else residual
    seeded = residual is not None or call.up_bias is not None
    if seeded:
        extension.seed_output(*_on(variant), *y.shape, _array(residual), _array(call.up_bias), call.scale, _array(y))
    y.addmm_(hidden, call.up.T, beta=int(seeded), alpha=call.scale)
    return y, hidden if save else call.new_hidden(False), pre if gelu and save else call.new_hidden(False)


def adapter_backward(
    call: AdapterCall, hidden: Tensor, pre: Tensor, dy: Tensor, needs: Sequence[bool], variant: str
) -> list[Tensor | None]:
    gelu = call.activation == "gelu"
    dx, ddown_bias, dup_bias = gradient_buffers((call.x, call.down_bias, call.up_bias), (needs[0], *needs[3:]))
    dpre = dy @ call.up
    extension.activate_backward(
        *_on(variant), *dpre.shape, _array(dpre), _array(pre if gelu else hidden), gelu, call.scale, _array(ddown_bias)
    )
    ddown, dup, _, _ = adapter_parameter_grads(call, hidden, dy, dpre, (*needs[1:3], False, False))
    seed = dx if call.add_input else None
    if seed is not None or dup_bias is not None:
        extension.seed_gradient(*_on(variant), *dy.shape, _array(dy), call.scale, _array(seed), _array(dup_bias))
    if dx is not None:
        dx.addmm_(dpre, call.down, beta=int(call.add_input))
    return [dx, ddown, dup, ddown_bias, dup_bias]


def _pfa(call: PfaCall, weights: Tensor) -> Any:
    arrays = map(_array, (call.frames, call.keys, call.text, call.mask))
    return extension.Pfa(
        *call.frames.shape, call.text.shape[1], *arrays, 1 / call.temperature, call.mean, _array(weights)
    )


def pfa_forward(call: PfaCall, variant: str) -> tuple[Tensor, Tensor]:
    out, weights = torch.empty_like(call.frames), call.new_weights()
    extension.pfa_forward(*_on(variant), _pfa(call, weights), _array(out))
    return out, weights


def pfa_backward(
    call: PfaCall, weights: Tensor, dout: Tensor, dweights: Tensor, needs: Sequence[bool], variant: str
) -> list[Tensor | None]:
    dframes, dtext, dkeys = gradient_buffers((call.frames, call.text, call.keys), needs)
    extension.pfa_backward(*_on(variant), _pfa(call, weights), *map(_array, (dout, dweights, dframes, dkeys, dtext)))
    return [dframes, dtext, dkeys]
