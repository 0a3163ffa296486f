"""Tile arithmetic that the kernels share."""

import torch
import triton
import triton.language as tl

# Triton's interpreter multiplies bf16 wrongly and truncates when it casts to it; `dot` and `cast` step around both.
INTERPRETED = tl.constexpr(bool(triton.knobs.runtime.interpret))


def dot_precision(dtype: torch.dtype) -> str:
    """Triton would use TF32 for fp32 unasked; follow torch's setting instead."""
    return "tf32" if dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32" else "ieee"


def triton_dtype(dtype: torch.dtype) -> tl.dtype:
    return {torch.float32: tl.float32, torch.float16: tl.float16, torch.bfloat16: tl.bfloat16}[dtype]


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
def computed_once(x: tl.tensor) -> tl.tensor:
    """The same fp32 tile. Triton would compute one that is both stored and multiplied again, in the dot's layout."""
    if not INTERPRETED:
        x = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], tl.float32, is_pure=False, pack=1)
    return x


@triton.jit
def store_tile(
    ptr: tl.tensor, tile: tl.tensor, rows: tl.tensor, cols: tl.tensor, ok: tl.tensor, STRIDE: tl.constexpr
) -> None:
    tl.store(ptr + rows[:, None] * STRIDE + cols[None, :], cast(tile, ptr.dtype.element_ty), ok)


@triton.jit
def _share(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """A smooth activation is x times a share. Returns the share and its slope."""
    if ACTIVATION == "gelu":
        share, slope = 0.5 * (1.0 + tl.erf(x * 0.7071067811865476)), 0.3989422804014327 * tl.exp(-0.5 * x * x)
    else:
        if ACTIVATION == "gelu_tanh":
            logit, rate = (
                1.5957691216057308 * x * (1.0 + 0.044715 * x * x),
                1.5957691216057308 * (1.0 + 0.134145 * x * x),
            )
        elif ACTIVATION == "quick_gelu":
            logit, rate = 1.702 * x, 1.702
        else:
            logit, rate = x, 1.0
        small = tl.exp(-tl.abs(logit))
        share = tl.where(logit < 0, small, 1.0) / (1.0 + small)
        slope = small / (1.0 + small) / (1.0 + small) * rate
    return share, slope


@triton.jit
def activate(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "relu":
        x = tl.where(x < 0, 0.0, x)
    elif ACTIVATION != "none":
        x = x * _share(x, ACTIVATION)[0]
    return x


@triton.jit
def activate_backward(grad: tl.tensor, pre: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """For ReLU, `pre` may be the activation's output."""
    if ACTIVATION == "relu":
        grad = tl.where(pre <= 0, 0.0, grad)
    else:
        share, slope = _share(pre, ACTIVATION)
        grad = grad * (share + pre * slope)
    return grad
