"""Tile arithmetic that the kernels share."""

import torch
import triton
import triton.language as tl

# Triton's interpreter multiplies bf16 wrongly and truncates when it casts to it; `dot` and `cast` step around both.
INTERPRETED = tl.constexpr(bool(triton.knobs.runtime.interpret))


def dot_precision(dtype: torch.dtype) -> str:
    """Triton would use TF32 for fp32 unasked; follow torch's setting instead."""
    return "tf32" if dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32" else "ieee"


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, acc: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    if INTERPRETED:
        a = a.to(tl.float32)
        b = b.to(tl.float32)
    return tl.dot(a, b, acc, input_precision=PRECISION)


@triton.jit
def cast(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    if INTERPRETED:
        x = x.to(tl.float32)
        if tl.bfloat16 == DTYPE:
            bits = x.to(tl.uint32, bitcast=True)
            x = ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16 << 16).to(tl.float32, bitcast=True)
    return x.to(DTYPE)


@triton.jit
def gelu(x: tl.tensor) -> tl.tensor:
    return 0.5 * x * (1.0 + tl.erf(x * 0.7071067811865476))


@triton.jit
def gelu_slope(x: tl.tensor) -> tl.tensor:
    return 0.5 * (1.0 + tl.erf(x * 0.7071067811865476)) + 0.3989422804014327 * x * tl.exp(-0.5 * x * x)


@triton.jit
def activate(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "gelu":
        x = gelu(x)
    else:
        x = tl.where(x < 0, 0.0, x)
    return x


@triton.jit
def activate_backward(grad: tl.tensor, pre: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """For ReLU, `pre` may be the activation's output."""
    if ACTIVATION == "gelu":
        grad = grad * gelu_slope(pre)
    else:
        grad = tl.where(pre <= 0, 0.0, grad)
    return grad


@triton.jit
def normalize(
    x: tl.tensor, mean: tl.tensor, rstd: tl.tensor, gamma_ptrs: tl.tensor, beta_ptrs: tl.tensor, col_ok: tl.tensor
) -> tl.tensor:
    gamma = tl.load(gamma_ptrs, col_ok, 0.0).to(tl.float32)
    beta = tl.load(beta_ptrs, col_ok, 0.0).to(tl.float32)
    return (x - mean[:, None]) * rstd[:, None] * gamma[None, :] + beta[None, :]
