"""A linear whose frozen product is in int8, against the recipe written out in float64."""

import functools

import pytest
import torch
import torch.nn.functional as F

from pyfact import backends
from pyfact.calls.linear import LinearCall
from pyfact.calls.neighbours import Norm, Prologue, Scaling
from pyfact.calls.operands import Band
from pyfact.calls.updates import Adaptation, Update
from pyfact.executor import run
from pyfact.weights import Weight, decoded, rotated
from tests.oracle import CPU_LEVELS, TOLERANCE, assert_near, dense_weight, device_for, random

pytestmark = pytest.mark.usefixtures("poisoned")

LEVELS = CPU_LEVELS[:-1]
BACKENDS = ["reference", *LEVELS, "triton"]
DTYPES = [torch.float32, torch.bfloat16]
BLOCK = 37  # of the update, so that its blocks cut through the rotations
H = functools.reduce(torch.kron, [torch.tensor([[1.0, 1.0], [1.0, -1.0]])] * 6).double() / 8
PROLOGUES = {
    None: lambda x, gamma: x,
    "norm": lambda x, gamma: F.layer_norm(x, gamma.shape, gamma, None, 1e-3),
    "gelu": lambda x, gamma: F.gelu(x),
    "gate": lambda x, gamma: F.silu(x[:, : len(gamma)]) * x[:, len(gamma) :],
}


def rotate(x):
    return (F.pad(x, (0, -x.shape[1] % 64)).unflatten(1, (-1, 64)) @ H).flatten(1)


def in_steps(x):
    step = x.abs().amax(1, keepdim=True).clamp_min(1e-30) / 127
    return x / step, step


class Recipe(torch.autograd.Function):
    @staticmethod
    def forward(ctx, z, weight):
        ctx.weight = weight
        steps, step = in_steps(rotate(z))
        return rotate(steps.round() @ weight.values.double().T * step * weight.scales[0])[:, : weight.shape[0]]

    @staticmethod
    def backward(ctx, dy):
        steps, step = in_steps(rotate(dy) * ctx.weight.scales[0])
        return rotate(steps.round() @ ctx.weight.values.double() * step)[:, : ctx.weight.shape[1]], None


def clear_of_ties(draw, to_be_rounded):
    """Redraws each row that fp32's own error could round the other way."""
    x = draw()
    while True:
        near = [(in_steps(part)[0].frac().abs() - 0.5).abs().amin(1) < 2e-4 for part in to_be_rounded(x.double())]
        near = torch.stack(near).any(0)
        if not near.any():
            return x
        x[near] = draw()[near]


def on(device, weight):
    return Weight(weight.values.to(device), (weight.scales[0].to(device),), weight.codec)


def frozen(x, weight, backend):
    call = LinearCall(x, (on(x.device, weight),), (None,), x.dtype, x.dtype)
    return run(call, backend)[0]


def both_ways(x, dy, weight, backend):
    device = device_for(backend)
    x = x.to(device).clone().requires_grad_()
    y = frozen(x, weight, backend)
    return y.detach().cpu(), torch.autograd.grad(y, x, dy.to(device))[0].cpu()


def check(backend, dtype, *, rows=35, width=100, heights=(83,), adapted=(0,), before=None, scaled=False, wide=False):
    """With `wide`, x, the residual and the output are in fp32, as under autocast."""
    device = device_for(backend)
    out, rank, stream = sum(heights), 5, torch.float32 if wide else dtype
    weights = [rotated.encode(random(height, width, fan_in=width) * (1 + i)) for i, height in enumerate(heights)]
    bands = tuple(Band(sum(heights[:index]), heights[index]) for index in adapted)
    out_blocks = [-(-band.width // BLOCK) for band in bands]
    gamma = random(width).to(dtype)
    gain = random(out).to(dtype) if scaled else torch.ones(out)

    def in_dtype(t):
        return t + (t.to(dtype) - t).detach() if dtype.itemsize == 2 else t

    def dy_to_be_rounded(dy):
        parts = in_dtype(dy * gain).split(heights, 1)
        return [rotate(part) * weight.scales[0] for part, weight in zip(parts, weights, strict=True)]

    x = clear_of_ties(
        lambda: (2 * random(rows, width * (1 + (before == "gate"))) + 1).to(stream),
        lambda x: [rotate(in_dtype(PROLOGUES[before](x, gamma.double())))],
    )
    dy = clear_of_ties(lambda: random(rows, out).to(stream), dy_to_be_rounded)
    inputs = {"x": x, "bias": random(out).to(dtype), "residual": random(rows, out).to(stream)}
    if adapted:
        inputs["u"] = random(BLOCK, rank, fan_in=width)
        inputs["core"] = random(sum(out_blocks), -(-width // BLOCK), rank, rank, fan_in=rank)
        inputs["v"] = random(BLOCK, rank, fan_in=rank)

    def fused(x, bias, residual, u=None, core=None, v=None):
        prologues = {
            None: Prologue(),
            "norm": Prologue(Norm(gamma.to(device), None, 1e-3, False)),
            "gelu": Prologue(None, "gelu"),
            "gate": Prologue(None, "silu", True),
        }
        call = LinearCall(
            x=x,
            weights=tuple(on(device, weight) for weight in weights),
            biases=bias.split(heights),
            dtype=dtype,
            out_dtype=stream,
            adaptation=Adaptation((Update(u, core.split(out_blocks), v),), bands, 0.7) if adapted else None,
            prologue=prologues[before],
            scaling=Scaling(1.0, gain.to(device), None, None) if scaled else None,
            residual=residual,
        )
        return run(call, backend)[0]

    def plain(x, bias, residual, u=None, core=None, v=None):
        z = in_dtype(PROLOGUES[before](x, gamma.double()))
        parts = [Recipe.apply(z, weight) for weight in weights]
        for part in parts:
            part.register_hook(in_dtype)
        for index, piece in zip(adapted, core.split(out_blocks) if adapted else (), strict=True):
            update = dense_weight(z.new_zeros(heights[index], width), u, v, piece, scale=0.7)
            parts[index] = parts[index] + z @ update.T
        return (torch.cat(parts, 1) + bias) * gain + residual

    ours = {name: tensor.to(device).clone().requires_grad_() for name, tensor in inputs.items()}
    exact = {name: tensor.double().requires_grad_() for name, tensor in inputs.items()}
    y, expected = fused(**ours), plain(**exact)
    assert y.dtype == stream
    assert_near(y.cpu(), expected, TOLERANCE[dtype], "output")
    y.backward(dy.to(device))
    expected.backward(dy.double())
    for name in inputs:
        assert_near(ours[name].grad.cpu(), exact[name].grad, TOLERANCE[dtype], f"gradient of {name}")


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("before", PROLOGUES)
@pytest.mark.slow_if(backend=["triton"])
def test_prologues(before, dtype, backend):
    check(backend, dtype, before=before, scaled=before == "gelu")


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("rows", [3, 35])
@pytest.mark.parametrize("adapted", [(0, 2), ()])
@pytest.mark.slow_if(backend=["triton"], rows=[35])
def test_weights_of_unequal_heights(adapted, rows, backend):
    check(backend, torch.float32, rows=rows, heights=(128, 9, 70), adapted=adapted, before="norm")


@pytest.mark.parametrize("backend", ["reference", "cpp", "cpp:library", "triton"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("before", [None, "norm"])
@pytest.mark.slow_if(backend=["triton"])
def test_under_autocasts_dtypes(before, dtype, backend):
    check(backend, dtype, before=before, wide=True)


@pytest.mark.parametrize("backend", LEVELS)
def test_threads_share_the_work(backend, threads):
    check(backend, torch.float32, rows=301, width=192, heights=(100, 900), adapted=(0,), before="gelu")


SHAPES = {  # rows, in, out
    "one row": (1, 771, 203),
    "the first packed height": (9, 64, 64),
    "a strip, a register and a row": (49, 128, 192),
    "several passes forward": (20, 4801, 70),
    "several passes back": (20, 70, 4801),
    "several chunks": (2101, 9, 33),
    "one column": (30, 200, 1),
}


@pytest.mark.parametrize("backend", LEVELS)
@pytest.mark.parametrize("shape", SHAPES)
def test_every_level_gives_the_same_bits(shape, backend, threads):
    rows, width, height = SHAPES[shape]
    weight = rotated.encode(random(height, width))
    x = clear_of_ties(lambda: random(rows, width), lambda x: [rotate(x)])
    dy = clear_of_ties(lambda: random(rows, height), lambda dy: [rotate(dy) * weight.scales[0]])
    results = both_ways(x, dy, weight, backend)
    assert all(map(torch.equal, results, both_ways(x, dy, weight, "cpp:portable")))
    exact = x.double().requires_grad_()
    y = Recipe.apply(exact, weight)
    assert_near(results[0], y, TOLERANCE[torch.float32])
    assert_near(results[1], torch.autograd.grad(y, exact, dy.double())[0], TOLERANCE[torch.float32])


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("rows", [2, 10])
@pytest.mark.parametrize("width", [128, rotated.WIDEST])
@pytest.mark.slow_if(width=[rotated.WIDEST], rows=[2])
@pytest.mark.slow_if(backend=["triton"])
def test_sums_of_extreme_values_are_exact(width, rows, backend):
    """Each product is 127^2 in size. Pairs of them overflow a shifted 16-bit sum, and the longest sums fill int32."""
    if backend == "triton" and width == rotated.WIDEST and device_for(backend) == "cpu":
        pytest.skip("it takes the interpreter minutes")
    signs = torch.tensor([1.0, -1.0]).repeat(rows // 2)[:, None]
    wide = rotate(signs.double().expand(rows, width) * 127).float()
    narrow = random(rows, 64)
    total = rotate(signs.double().expand(rows, 64) * 127 * 127 * width).float()
    for sign in (1, -1):
        values = torch.full((64, width), 127 * sign, dtype=torch.int8)
        weight = Weight(values, (torch.ones(64),), rotated.Codec(rotated.CODEC, (64, width)))
        flipped = Weight(values.T.contiguous(), (torch.ones(width),), rotated.Codec(rotated.CODEC, (width, 64)))
        # The twin sums in fp32, which is exact only up to 2^24.
        tolerance = TOLERANCE[torch.float32] * 20 if backend == "reference" and width > 1040 else 0
        assert_near(both_ways(wide, narrow, weight, backend)[0], sign * total, tolerance)
        assert_near(both_ways(narrow, wide, flipped, backend)[1], sign * total, tolerance)


@pytest.mark.parametrize("backend", CPU_LEVELS)
def test_pairs_on_either_side_of_saturation_are_exact(backend):
    """On AVX2, 255 times a pair's sum fits in 16 bits up to a sum of 128."""
    whole = torch.randint(-127, 128, (255, 576)).double()
    whole[:, 0] = 127  # so that each row's scale is 1
    whole[:, 300] = torch.arange(-127, 128)
    whole[:, 301] = 64 * whole[:, 300].sign()
    values = torch.randint(-127, 128, (64, 576), dtype=torch.int8)
    values[:, 300:302] = 127
    weight = Weight(values, (torch.ones(64),), rotated.Codec(rotated.CODEC, (64, 576)))
    y = both_ways(rotate(whole).float(), random(255, 64), weight, backend)[0]
    assert_near(y, rotate(whole @ values.double().T).float(), 0)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("rows", [6, 40])
@pytest.mark.slow_if(backend=["triton"], rows=[40])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy's, in Triton's interpreter
def test_a_row_that_is_not_finite_or_all_zeros_stays_so_and_alone(rows, backend):
    weight = rotated.encode(random(70, 130))
    clean = random(rows, 130), random(rows, 70)
    spoilt = [tensor.clone() for tensor in clean]
    for tensor in spoilt:
        tensor[0, 5], tensor[1, -1], tensor[2, 64], tensor[3] = torch.nan, torch.inf, -torch.inf, 0
    for result, expected in zip(both_ways(*spoilt, weight, backend), both_ways(*clean, weight, backend), strict=True):
        assert not result[:3].isfinite().any()
        assert not result[3].any()
        assert torch.equal(result[4:], expected[4:])


@pytest.mark.parametrize("backend", LEVELS)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("rows", [1, 30])
@pytest.mark.parametrize("count", [0, 2])
def test_a_few_rows_at_once(count, rows, dtype, backend):
    device_for(backend)
    weight = rotated.encode(random(74, 100, fan_in=100))
    x = clear_of_ties(lambda: random(rows, 100).to(dtype), lambda x: [rotate(x)])
    bias = random(74).to(dtype)
    updates = [Update(random(100, 5, fan_in=100), (), random(37, 5)) for _ in range(count)]
    shares = [[Band(37 * index, 37)] for index in range(count)]
    expected = Recipe.apply(x.double(), weight) + bias
    for update, (band,) in zip(updates, shares, strict=True):
        band.of(expected).add_(0.7 * x.double() @ update.down.double() @ update.up.double().T)
    assert_near(
        backends.load(backend).linear_at_once(x, weight, bias, updates, shares, 0.7), expected, TOLERANCE[dtype]
    )


def test_the_rotation_keeps_an_outlier_from_drowning_its_row():
    matrix, x = random(128, 128), random(20, 128)
    x[:, 7] = 300
    matrix[:, 7] = 0
    assert_near(frozen(x, rotated.encode(matrix), "cpp"), x @ matrix.T, 0.25)
    steps, step = in_steps(x)
    assert ((steps.round() * step - x) @ matrix.T).norm() > 0.5 * (x @ matrix.T).norm()


@pytest.mark.parametrize("shape", [(1, 1), (70, 130), (300, 9000)])
def test_a_weight_comes_back_to_eight_bits(shape):
    matrix = random(*shape)
    weight = rotated.encode(matrix)
    assert weight.values.abs().amax(1).eq(127).all() and weight.values.min() > -128
    assert_near(decoded(weight, torch.float32), matrix, 0.012)


def test_a_weight_whose_sums_could_overflow_is_refused():
    with pytest.raises(ValueError, match="at most 131,072"):
        rotated.encode(torch.zeros(1, 1).expand(1, rotated.WIDEST + 1))


def test_weights_of_two_kinds_in_one_call():
    x, dense, weight = random(5, 64), random(9, 64), rotated.encode(random(70, 64))
    y = run(LinearCall(x, (Weight(dense), weight), (None, None), x.dtype, x.dtype), "cpp")[0]
    assert_near(y, x @ torch.cat([dense, decoded(weight, x.dtype)]).T, TOLERANCE[torch.float32])
