"""Float64 oracles that build each update densely and share no code with the package, and the check against them."""

import math
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from pyfact import backends

ROOT = Path(__file__).parents[1]
GOLDEN = ROOT.parent / "shared" / "golden"
needs_golden = pytest.mark.skipif(not GOLDEN.is_dir(), reason="the authors' reference data is not beside the checkout")

GPU = "cuda" if torch.cuda.is_available() else "cpu"
CPU_LEVELS = [f"cpp:{variant}" for variant in backends.VARIANTS["cpp"]]  # torch's GEMM comes last
BACKENDS = ["reference", "cpp", "triton"]
# Relative error: a few roundings of the dtype. No single entry may be off by more than 4x that, of the largest.
TOLERANCE = {torch.float64: 1e-12, torch.float32: 5e-6, torch.float16: 1.5e-3, torch.bfloat16: 1.2e-2}


def device_for(backend):
    if backend in CPU_LEVELS:
        reason = backends.why_not(backend, torch.device("cpu"), torch.float32)
        if reason and "this CPU has no" in reason:
            pytest.skip(reason)
    return GPU if backend.startswith("triton") else "cpu"


def assert_near(actual, expected, tolerance, name=""):
    assert actual.shape == expected.shape, name
    if expected.numel():
        error, expected = actual.detach().double() - expected.detach().double(), expected.detach().double()
        assert error.norm() <= tolerance * expected.norm(), f"{name}: {error.norm() / expected.norm():.2e}"
        assert error.abs().max() <= 4 * tolerance * expected.abs().max(), f"{name}: one entry is off"


def random(*shape, fan_in=1):
    return torch.randn(shape) / math.sqrt(fan_in)


def fact_inputs(kind, lead, out_features, in_features, d, rank, bias=True):
    r0, r1, r2 = (rank,) * 3 if isinstance(rank, int) else rank
    slices = math.ceil(out_features / d), math.ceil(in_features / d)
    inputs = {
        "x": random(*lead, in_features),
        "weight": random(out_features, in_features, fan_in=in_features),
        "bias": random(out_features) if bias else None,
    }
    if kind == "matrix_batch":
        return inputs | {"u": random(*slices, d, r1, fan_in=in_features), "v": random(*slices, d, r1, fan_in=r1)}
    inputs |= {"u": random(d, r1, fan_in=in_features), "v": random(d, r2, fan_in=r2)}
    if kind == "tt":
        return inputs | {"core": random(*slices, r1, r2, fan_in=r1)}
    return inputs | {"core": random(r0, r1, r2, fan_in=r1), "p": random(*slices, r0, fan_in=r0)}


def slice_factors(b, a, u, v, core=None, p=None):
    """(left, right), whose product left right^T is the update of block [b, a]."""
    if core is None:
        return v[b, a], u[b, a]
    return v, u @ (core[b, a] if p is None else (p[b, a, :, None, None] * core).sum(0))


def dense_weight(weight, u, v, core=None, p=None, scale=1.0):
    d, merged = u.shape[-2], weight.clone()
    for b in range(math.ceil(weight.shape[0] / d)):
        for a in range(math.ceil(weight.shape[1] / d)):
            left, right = slice_factors(b, a, u, v, core, p)
            block = merged[b * d : (b + 1) * d, a * d : (a + 1) * d]
            block += scale * (left @ right.T)[: block.shape[0], : block.shape[1]]
    return merged


def fact_linear(x, weight, bias, u, v, core=None, p=None, scale=1.0, dropout=0.0, training=False):
    if not (training and dropout):
        return F.linear(x, dense_weight(weight, u, v, core, p, scale), bias)
    d, out_blocks = u.shape[-2], math.ceil(len(weight) / u.shape[-2])
    masks = (out_blocks, u.shape[1] if core is None else 1, v.shape[-1])
    keep = (torch.rand(*x.shape[:-1], *masks, device=x.device) >= dropout).double() / (1 - dropout)
    bands = []
    for b in range(out_blocks):
        band = 0
        for a, block in enumerate(x.split(d, -1)):
            left, right = slice_factors(b, a, u, v, core, p)
            band = band + ((block @ right[: block.shape[-1]]) * keep[..., b, a % masks[1], :]) @ left.T
        bands.append(band)
    return F.linear(x, weight, bias) + scale * torch.cat(bands, -1)[..., : len(weight)]


def adapter_inputs(lead, width, bottleneck, ups=2, biases=True, residual=False):
    return {
        "x": random(*lead, width),
        "down": random(bottleneck, width, fan_in=width),
        **{f"up{i}": random(width, bottleneck, fan_in=bottleneck) for i in range(ups)},
        "down_bias": random(bottleneck) if biases else None,
        "up_bias": random(width) if biases else None,
    } | ({"residual": random(*lead, width)} if residual else {})


def with_named_ups(op):
    """Takes the up-projections as up0, up1, ..., so that `compare` sees each."""

    def call(x, down, **rest):
        ups = [rest.pop(name) for name in list(rest) if name[2:].isdigit()]
        return op(x, down, ups, **rest)

    return call


@with_named_ups
def adapter(x, down, ups, down_bias=None, up_bias=None, scale=0.1, activation="relu", residual=True):
    hidden = getattr(F, activation)(F.linear(x, down, down_bias))
    branch = scale * (sum(hidden @ up.T for up in ups) + (0 if up_bias is None else up_bias))
    return branch + (x if residual is True else 0 if residual is False else residual)


def pfa_inputs(batch, count, tokens, width, key_width=None):
    return {
        "frames": random(batch, count, tokens, width),
        "text_cls": random(batch, key_width or width, fan_in=key_width or width),
        "frame_cls": random(batch, count, key_width) if key_width else None,
    }


def pfa(frames, text_cls, frame_cls=None, mask=None, temperature=1.0, normalize="sum", return_weights=True):
    out, weights = torch.zeros_like(frames), frames.new_zeros(frames.shape[:2])
    for clip in range(len(frames)):
        real = torch.arange(frames.shape[1], device=frames.device) if mask is None else mask[clip].nonzero()[:, 0]
        keys = frames[clip, real, 0] if frame_cls is None else frame_cls[clip, real]
        share = (keys @ text_cls[clip] / temperature).softmax(0) * (len(real) if normalize == "mean" else 1)
        weights[clip, real] = share
        out[clip, real] = torch.cat([frames[clip, real, :1], frames[clip, real, 1:] * share[:, None, None]], 1)
    return (out.flatten(1, 2), weights) if return_weights else out.flatten(1, 2)


def compare(op, oracle, inputs, backend, dtype=torch.float32, *, frozen=(), fp32=(), arrange=None, **options):
    """Checks the outputs and every gradient of `op` on a named back end, and that it changes no input."""
    device, arrange = device_for(backend), arrange or (lambda tensor: tensor)
    options = {name: value.to(device) if torch.is_tensor(value) else value for name, value in options.items()}
    given = {name: t for name, t in inputs.items() if t is not None}
    ours = {
        name: arrange(t.to(device, torch.float32 if name in fp32 else dtype))
        .detach()
        .requires_grad_(name not in frozen)
        for name, t in given.items()
    }
    exact = {name: t.detach().double().clone().requires_grad_(t.requires_grad) for name, t in ours.items()}
    results = []
    for function, tensors, extra in ((op, ours, {"backend": backend}), (oracle, exact, {})):
        torch.manual_seed(1)
        outputs = function(**inputs | tensors, **options, **extra)
        results.append([outputs] if torch.is_tensor(outputs) else list(outputs))
    upstream = [arrange(torch.randn(y.shape).to(y)) for y in results[0]]
    pristine = [dy.double().clone() for dy in upstream]
    for y, expected in zip(*results, strict=True):
        assert y.dtype == dtype
        assert_near(y, expected, TOLERANCE[dtype], "output")
    if len(set(frozen) & set(given)) < len(given):
        torch.autograd.backward(results[0], upstream)
        sum((y * dy).sum() for y, dy in zip(results[1], pristine, strict=True)).backward()
    for name, tensor in ours.items():
        torch.testing.assert_close(tensor.double(), exact[name], rtol=0, atol=0, equal_nan=True)
        if name in frozen:
            assert tensor.grad is None
        else:
            assert tensor.grad.dtype == tensor.dtype
            assert_near(tensor.grad, exact[name].grad, TOLERANCE[dtype], f"gradient of {name}")
    assert all(torch.equal(dy.double(), before) for dy, before in zip(upstream, pristine, strict=True))
