"""LayerNorm's input gradient. It needs whole rows, which the column tiles of the gradient kernel do not hold."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .primitives import cast
from .tiles import power_of_two


@triton.jit
def layer_norm_backward_kernel(
    x_ptr: tl.tensor,
    dz_ptr: tl.tensor,
    gamma_ptr: tl.tensor,
    stats_ptr: tl.tensor,
    dx_ptr: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    mean, rstd = tl.load(stats_ptr + 2 * row), tl.load(stats_ptr + 2 * row + 1)
    shift, tilt = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    for second_pass in tl.static_range(2):
        for k0 in range(0, WIDTH, BLOCK):
            cols = k0 + tl.arange(0, BLOCK)
            at, ok = row * WIDTH + cols, cols < WIDTH
            unit = (tl.load(x_ptr + at, ok, 0.0).to(tl.float32) - mean) * rstd
            grad = tl.load(dz_ptr + at, ok, 0.0).to(tl.float32) * tl.load(gamma_ptr + cols, ok, 0.0).to(tl.float32)
            if second_pass:
                dx = (grad - (tl.sum(shift) + unit * tl.sum(tilt)) / WIDTH) * rstd
                tl.store(dx_ptr + at, cast(dx, dx_ptr.dtype.element_ty), ok)
            else:
                shift += grad
                tilt += grad * unit


def layer_norm_backward(x: Tensor, dz: Tensor, gamma: Tensor | None, stats: Tensor) -> Tensor:
    dx = dz if dz.dtype == x.dtype else torch.empty_like(x)
    rows, width = x.shape
    layer_norm_backward_kernel[(rows,)](x, dz, gamma, stats, dx, WIDTH=width, BLOCK=min(1024, power_of_two(width)))
    return dx
