"""A linear with its neighbours fused in, as blocks call it: several weights, a prologue and an epilogue."""

import pytest
import torch
import torch.nn.functional as F

from pyfact import backends
from pyfact.backends.triton import Triton, multiply, replay
from pyfact.calls.linear import LinearCall
from pyfact.calls.neighbours import ACTIVATIONS, Norm, Prologue, Scaling
from pyfact.calls.norm import NormCall
from pyfact.calls.operands import Band
from pyfact.calls.updates import Adaptation, Update
from pyfact.executor import run
from pyfact.weights import Weight, called
from tests import oracle
from tests.oracle import CPU_LEVELS, compare, random

pytestmark = pytest.mark.usefixtures("poisoned")

FORMULAS = {
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "silu": F.silu,
}
ON_CPU = [(level, dtype) for level in CPU_LEVELS for dtype in (torch.float32, torch.bfloat16)]
OTHERS = [("reference", torch.float32), ("cpp", torch.float16), ("cpp:portable", torch.float16)]
ON_TRITON = [("triton:fused", torch.float32), ("triton:cublas", torch.float32), ("triton", torch.bfloat16)]
EVERYWHERE = pytest.mark.parametrize("backend, dtype", ON_CPU + OTHERS + ON_TRITON)
BLOCK, EPS = 37, 1e-3


def check(
    backend,
    dtype,
    *,
    lead=(5, 7),
    width=50,
    heights=(83,),
    adapted=(0,),
    rank=5,
    before=None,
    gated=False,
    scaled=False,
    residual=False,
    frozen=(),
    dropout=True,
):
    """`adapted` are the indices of the weights that have an update."""
    out, device = sum(heights), oracle.device_for(backend)
    bands = tuple(Band(sum(heights[:index]), heights[index]) for index in adapted)
    out_blocks = [-(-band.width // BLOCK) for band in bands]
    inputs = {
        "x": 2 * random(*lead, width * (1 + gated)) + 1,
        "weight": random(out, width, fan_in=width),
        "bias": random(out),
        "gamma": random(width),
        "beta": random(width) if before == "norm" else None,
        "gain": random(out),
        "residual": random(*lead, out) if residual else None,
        "u": random(BLOCK, rank, fan_in=width) if adapted else None,
        "core": random(sum(out_blocks), -(-width // BLOCK), rank, rank, fan_in=rank) if adapted else None,
        "v": random(BLOCK, rank, fan_in=rank) if adapted else None,
    }
    keep, per_sample = torch.rand(*lead, out, device=device) > 0.3, torch.arange(lead[0], device=device) % 3 * 0.7
    noise = tuple(torch.rand(keep[..., 0].numel(), blocks * rank, device=device) for blocks in out_blocks)
    rank_keep = torch.cat(noise, 1) >= 0.25 * dropout if adapted else None

    def fused(x, weight, bias, gamma, beta, gain, residual, u, core, v, backend):
        is_norm = before in ("norm", "norm without bias", "rms")
        call = LinearCall(
            x,
            tuple(map(Weight, weight.split(heights))),
            bias.split(heights),
            dtype,
            dtype,
            Adaptation((Update(u, core.split(out_blocks), v),), bands, 0.7, noise * dropout, 0.25) if adapted else None,
            Prologue(Norm(gamma, beta, EPS, before == "rms")) if is_norm else Prologue(None, before or "none", gated),
            Scaling(1.3, gain, keep, per_sample) if scaled else None,
            residual,
        )
        return run(call, backend)[0]

    def plain(x, weight, bias, gamma, beta, gain, residual, u, core, v):
        if before in FORMULAS:
            z = FORMULAS[before](x[..., :width]) * (x[..., width:] if gated else 1)
        elif before == "rms":
            z = F.rms_norm(x, (width,), gamma, EPS)
        else:
            z = F.layer_norm(x, (width,), gamma, beta, EPS) if before else x
        y, b = F.linear(z, weight, bias), 0
        for band in bands:
            for start in range(0, band.width, BLOCK):
                h = sum(part @ u[: part.shape[-1]] @ core[b, a] for a, part in enumerate(z.split(BLOCK, -1)))
                update = (h * rank_keep.view(*lead, -1, rank)[..., b, :]) @ v[: band.width - start].T
                at, b = band.start + start, b + 1
                y = y + 0.7 * F.pad(update, (at, out - at - update.shape[-1]))
        y = y * 1.3 * gain * keep * per_sample[:, None, None] if scaled else y
        return y if residual is None else y + residual

    compare(fused, plain, inputs, backend, dtype, frozen=("gamma", "beta", "gain", *frozen))


@EVERYWHERE
@pytest.mark.parametrize("before", ["norm", "norm without bias", "rms", *ACTIVATIONS[1:]])
@pytest.mark.slow_if(backend=["triton:fused", "triton:cublas"])
@pytest.mark.slow_if(backend=["triton"], before=["norm without bias", "relu", "quick_gelu", "silu"])
def test_prologues(before, backend, dtype):
    check(backend, dtype, before=before, residual=True)


@EVERYWHERE
@pytest.mark.parametrize("before", ["silu", "gelu"])
@pytest.mark.slow_if(backend=["triton:fused", "triton:cublas"])
@pytest.mark.slow_if(backend=["triton"], before=["gelu"])
def test_gates(before, backend, dtype):
    check(backend, dtype, before=before, gated=True)


@EVERYWHERE
@pytest.mark.parametrize("adapted", [(), (0,)])
@pytest.mark.slow_if(backend=["triton:fused", "triton:cublas"])
def test_the_epilogue(adapted, backend, dtype):
    check(backend, dtype, adapted=adapted, before="gelu", scaled=True, residual=True)


@EVERYWHERE
@pytest.mark.parametrize("adapted", [(0, 1, 2), (0, 2), (1,), ()])
@pytest.mark.slow_if(backend=["triton:cublas", "triton"])
@pytest.mark.slow_if(backend=["triton:fused"], adapted=[(0, 1, 2), (1,), ()])
def test_weights_of_unequal_heights(adapted, backend, dtype):
    check(backend, dtype, heights=(74, 9, 45), adapted=adapted, before="norm")


@pytest.mark.parametrize("packs", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "heights, adapted, before",
    [((83,), (0,), None), ((74, 9, 45), (0, 2), "norm"), ((40, 43), (), "gelu"), ((83,), (), None)],
)
@pytest.mark.slow_unless(dtype=[torch.float32], heights=[(74, 9, 45)])
def test_both_ways_to_cublas_on_triton(heights, adapted, before, dtype, packs, monkeypatch, kernels_launched):
    replay.forget()
    monkeypatch.setattr(multiply, "packing_is_cheaper", lambda product: packs)
    check("triton:cublas", dtype, heights=heights, adapted=adapted, before=before)
    replay.forget()
    appended = [c["Z_STRIDE"] > c["LAYOUT"].inner.width for kernel, c in kernels_launched if kernel == "project"]
    assert any(appended) == (packs and bool(adapted))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "options",
    [
        {"lead": (1, 1), "before": "norm", "heights": (74, 9, 45), "adapted": (0, 2)},
        {"lead": (2, 1), "before": "rms"},
        {"lead": (4, 4), "before": "silu", "gated": True, "scaled": True, "residual": True, "rank": 21},
    ],
)
@pytest.mark.slow_if(dtype=[torch.bfloat16])
def test_few_rows_on_triton(options, dtype, kernels_launched):
    everything = "x", "weight", "bias", "residual", "u", "core", "v"
    check("triton", dtype, **options, dropout=False, frozen=everything)
    assert [kernel for kernel, _ in kernels_launched] == ["few_rows"]


@EVERYWHERE
@pytest.mark.parametrize("out, width, rank", [(19, 83, 5), (90, 21, 3), (40, 33, 150)])
@pytest.mark.slow_if(backend=["triton:fused", "triton:cublas"])
@pytest.mark.slow_if(backend=["triton"], rank=[3, 150])
def test_sides_with_blocks_of_their_own(out, width, rank, backend, dtype):
    def fused(x, weight, down, up, backend):
        adaptation = Adaptation((Update(down, (), up),), (Band(0, out),), 0.7)
        return run(LinearCall(x, (Weight(weight),), (None,), dtype, dtype, adaptation), backend)[0]

    inputs = {"x": random(5, 7, width), "weight": random(out, width, fan_in=width)}
    inputs |= {"down": random(width, rank, fan_in=width), "up": random(out, rank, fan_in=rank)}
    compare(fused, lambda x, weight, down, up: x @ (weight + 0.7 * up @ down.T).T, inputs, backend, dtype)


@pytest.mark.parametrize("backend, dtype", [*ON_CPU, ("cpp", torch.float16)])
@pytest.mark.parametrize("rows", [1, 5, 70])
def test_an_update_added_in_place(rows, backend, dtype):
    oracle.device_for(backend)
    inputs = oracle.fact_inputs("tt", (rows,), 74, 50, BLOCK, 5, bias=False)
    x, u, core, v = inputs["x"].to(dtype), inputs["u"], inputs["core"], inputs["v"]
    y = random(rows, 83).to(dtype)
    update = oracle.dense_weight(torch.zeros(74, 50).double(), u.double(), v.double(), core.double(), scale=0.7)
    expected = y + F.pad(x.double() @ update.T, (9, 0))
    backends.load(backend).linear_at_once(x, None, y, [Update(u, (core,), v)], [[Band(9, 74)]], 0.7)
    oracle.assert_near(y, expected, oracle.TOLERANCE[dtype])


@pytest.mark.parametrize("backend, dtype", [*ON_CPU, ("cpp", torch.float16)])
@pytest.mark.parametrize("rows", [1, 5, 30])
@pytest.mark.parametrize("transposed", [False, True])
def test_a_few_rows_with_their_frozen_product(transposed, rows, backend, dtype, poisoned):
    oracle.device_for(backend)
    x, weight, bias = (t.to(dtype) for t in (random(rows, 50), random(74, 50, fan_in=50), random(74)))
    a, b = random(5, 50, fan_in=50), random(74, 5, fan_in=5)
    expected = F.linear(x.double(), weight + 0.7 * b.double() @ a.double(), bias.double())
    weight, down = (weight.T.contiguous().T, a.T) if transposed else (weight, a.T.contiguous())
    y = backends.load(backend).linear_at_once(x, Weight(weight), bias, [Update(down, (), b)], [[Band(0, 74)]], 0.7)
    oracle.assert_near(y, expected, oracle.TOLERANCE[dtype])


def test_triton_sums_every_term_of_every_stack():
    groups = [[random(37, 9, 15), random(1, 9, 15)], [random(16, 5, 3, 4)[:, 2:]]]
    totals = Triton("").sum_terms([[stack.to(oracle.GPU) for stack in group] for group in groups])
    for total, group in zip(totals, groups, strict=True):
        oracle.assert_near(total.cpu(), torch.cat(group).double().sum(0), oracle.TOLERANCE[torch.float32])


@pytest.mark.parametrize("backend", ["reference", "cpp", "triton"])
@pytest.mark.parametrize("before", ["norm", "gelu"])
@pytest.mark.parametrize("frozen", [("x",), ("u",), ("x", "u", "core"), ("u", "core", "v", "weight", "bias")])
@pytest.mark.slow_if(backend=["triton"])
def test_some_gradients(frozen, before, backend):
    check(backend, torch.float32, before=before, rank=40, frozen=frozen)


@pytest.mark.parametrize("backend, dtype", ON_CPU)
@pytest.mark.parametrize("before", ["norm", "gelu"])
def test_threads_share_the_work(before, backend, dtype, threads):
    sizes = {"lead": (7, 71), "width": 150, "heights": (100, 111), "adapted": (0, 1)}
    check(backend, dtype, **sizes, before=before, scaled=True, residual=True)


@EVERYWHERE
@pytest.mark.parametrize("rms", [False, True])
def test_a_norm_on_its_own(rms, backend, dtype, threads):
    def fused(x, weight, bias, backend):
        return run(NormCall(x, Norm(weight, bias, EPS, rms), dtype), backend)[0]

    def plain(x, weight, bias):
        return F.rms_norm(x, (101,), weight, EPS) + bias if rms else F.layer_norm(x, (101,), weight, bias, EPS)

    inputs = {
        "x": 2 * random(3, 9 if "triton" in backend else 170, 101) + 1,
        "weight": random(101),
        "bias": random(101),
    }
    compare(fused, plain, inputs, backend, dtype)


@pytest.mark.parametrize("backend", [*CPU_LEVELS[:-1], "triton"])
@pytest.mark.parametrize("activation", FORMULAS)
def test_activations_far_from_zero(activation, backend):
    x = torch.tensor([0.0, 1e-30, 0.5, 3, 9, 30, 90, 1e4, torch.nan])
    x = torch.cat([x, -x])[:, None].to(oracle.device_for(backend)).requires_grad_()
    exact, prologue = x.detach().double().requires_grad_(), Prologue(None, activation)
    y = run(LinearCall(x, (Weight(x.new_ones(1, 1)),), (None,), x.dtype, x.dtype, None, prologue), backend)[0]
    expected = FORMULAS[activation](exact)
    (y.sum() + expected.sum()).backward()
    for actual, wanted in ((y, expected), (x.grad, exact.grad)):
        torch.testing.assert_close(actual.double(), wanted, rtol=1e-6, atol=1e-6, equal_nan=True)


@pytest.mark.parametrize(
    "backend, dtype",
    [("reference", torch.float32), ("cpp:library", torch.float32), ("cpp", torch.bfloat16), *ON_TRITON[:2]],
)
@pytest.mark.slow_if(backend=["triton:fused"])
def test_several_updates_of_unequal_heights_and_ranks(backend, dtype):
    """LoRA on q and on v, with fewer heads for k and v, and a third update that has a block for each part of x."""
    heights = (40, 9, 17, 12)
    bands = (Band(0, 40), Band(49, 17), Band(66, 12))
    noise = torch.rand(35, 3 * 6, device=oracle.device_for(backend))
    inputs = {"x": random(5, 7, 50), "weight": random(78, 50, fan_in=50)}
    inputs |= {"a0": random(50, 5, fan_in=50), "a1": random(50, 2, fan_in=50), "a2": random(2, 30, 3, fan_in=50)}
    inputs |= {"b0": random(40, 5, fan_in=5), "b1": random(17, 2, fan_in=2), "b2": random(30, 6, fan_in=6)}

    def fused(x, weight, a0, a1, a2, b0, b1, b2, backend):
        updates = Update(a0, (), b0), Update(a1, (), b1), Update(a2, (), b2)
        adaptation = Adaptation(updates, bands, 0.7, (noise,), 0.25)
        weights = tuple(map(Weight, weight.split(heights)))
        return run(LinearCall(x, weights, (None,) * 4, dtype, dtype, adaptation, Prologue(None, "silu")), backend)[0]

    def plain(x, weight, a0, a1, a2, b0, b1, b2):
        z = F.silu(x)
        keep = (noise >= 0.25).view(5, 7, 3, 6)
        hs = z @ a0, z @ a1, torch.cat([z[..., :30] @ a2[0], z[..., 30:] @ a2[1, :20]], -1)
        y = z @ weight.T
        for index, (h, up, band) in enumerate(zip(hs, (b0, b1, b2), bands, strict=True)):
            update = (h * keep[..., index, : h.shape[-1]]) @ up[: band.width].T
            y = y + 0.7 * F.pad(update, (band.start, 78 - band.end))
        return y

    compare(fused, plain, inputs, backend, dtype)


@pytest.mark.parametrize(
    "backend, dtype",
    [("reference", torch.float32), ("cpp:library", torch.float32), ("cpp", torch.bfloat16), *ON_TRITON[:2]],
)
@pytest.mark.parametrize("frozen", [(), ("x", "y", "down", "up")])
@pytest.mark.slow_if(backend=["triton:fused"])
def test_an_update_on_a_called_weights_product(frozen, backend, dtype):
    def fused(x, y, down, up, backend):
        adaptation = Adaptation((Update(down, (), up),), (Band(9, 30),), 0.7)
        return run(LinearCall(x, (called.weight(45, 50),), (None,), dtype, dtype, adaptation, residual=y), backend)[0]

    inputs = {"x": random(2, 7, 50), "y": random(2, 7, 45), "down": random(50, 5, fan_in=50), "up": random(30, 5)}
    compare(
        fused, lambda x, y, down, up: y + 0.7 * F.pad(x @ down @ up.T, (9, 6)), inputs, backend, dtype, frozen=frozen
    )
