"""The gathered kernels and their twin, against dense float64 weights for each sample."""

import pytest
import torch
import torch.nn.functional as F

from pyfact import backends
from pyfact.calls.bank import Bank, Down, Gathered, Mix, Steps, Up, steps_of
from pyfact.calls.linear import LinearCall
from pyfact.calls.neighbours import Norm, Prologue, Scaling
from pyfact.calls.operands import Band
from pyfact.calls.updates import Update
from pyfact.formats import FORMATS
from pyfact.ops.factored import bands_of_each
from pyfact.weights import Weight
from tests import oracle
from tests.oracle import CPU_LEVELS, TOLERANCE, assert_near, device_for, random

pytestmark = pytest.mark.usefixtures("poisoned")
EVERYWHERE = pytest.mark.parametrize("backend", ["reference", "triton", *CPU_LEVELS])
PRECISIONS = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])


def fact(kind, rank, outputs, inputs, block):
    """The steps, and the same update as a function in float64."""
    factors = oracle.fact_inputs(kind, (1,), outputs, inputs, block, rank)
    factors = {name: t for name, t in factors.items() if name not in ("x", "weight", "bias")}
    exact = {name: t.double() for name, t in factors.items()}
    dense = oracle.dense_weight(torch.zeros(outputs, inputs).double(), **exact, scale=0.5)
    own = FORMATS[kind].updates([factors])
    return steps_of(own, bands_of_each(own, [Band(0, outputs)]), inputs, 0.5), lambda z: z @ dense.T


def lora(rank, outputs, inputs):
    down, up = random(inputs, rank, fan_in=inputs), random(outputs, rank, fan_in=rank)
    steps = steps_of([Update(down, (), up)], [[Band(0, outputs)]], inputs, 2.0)
    return steps, lambda z: 2 * z @ down.double() @ up.double().T


def bottleneck(rank, activation, outputs, inputs):
    down, up = random(rank, inputs, fan_in=inputs), random(rank, outputs, fan_in=rank)
    first, second = random(rank), random(outputs)
    steps = Steps([Down(down, bias=first, activation=activation)], [Up(up, bias=second)])
    return steps, lambda z: getattr(F, activation)(z @ down.double().T + first) @ up.double() + second


def adapters(widths, inputs, block):
    """Of every kind, each as what it does at some of two sites."""
    first, second = widths
    return [
        {0: fact("tt", (3, 5, 3), first, inputs, block), 1: fact("tt", 8, second, inputs, block)},
        {},
        {1: fact("tucker", (2, 18, 70), second, inputs, block)},
        {0: fact("matrix_batch", 3, first, inputs, block), 1: lora(1, second, inputs)},
        {0: bottleneck(20, "gelu", first, inputs), 1: bottleneck(4, "relu", second, inputs)},
    ]


def mix_of(chosen, counts, device):
    banks = [Bank({site: steps for site, (steps, _) in own.items()}, 2, device, torch.float32) for own in chosen]
    return Mix(banks, counts)


def updates(chosen, rows, z, widths):
    def one(own, part):
        return [own[site][1](part) if site in own else part.new_zeros(len(part), w) for site, w in enumerate(widths)]

    return torch.cat([torch.cat(one(own, part), 1) for own, part in zip(chosen, z.cpu().split(rows), strict=True)])


@EVERYWHERE
@PRECISIONS
def test_each_row_gains_its_own_update(backend, dtype):
    """Widths that no vector divides, runs of unequal length, and a sample with no rows."""
    device, widths, counts = device_for(backend), (45, 22), [19, 1, 2, 0, 5, 3]
    chosen = adapters(widths, 37, 20)
    chosen.insert(3, chosen[0])
    x, y = random(30, 37).to(device, dtype), random(30, 67).to(device, dtype)
    expected = y.cpu().double() + updates(chosen, counts, x.double(), widths)
    before = y.clone()
    backends.load(backend).add_gathered(y, x, Gathered(mix_of(chosen, counts, device), ((0, 0), (1, 45))), dtype)
    assert_near(y.cpu(), expected, TOLERANCE[dtype])
    assert torch.equal(y[19], before[19]) and torch.equal(y[20:22, :45], before[20:22, :45])


def check_linear(backend, dtype, tokens, inputs, widths, prologue):
    device, chosen = device_for(backend), adapters(widths, inputs, 32)

    def draw(*shape, fan_in=1):
        return random(*shape, fan_in=fan_in).to(device, dtype)

    x, norm = draw(5, tokens, inputs * (1 + (prologue == "gated"))), Norm(draw(inputs), draw(inputs), 1e-5)
    weights, biases = tuple(draw(width, inputs, fan_in=inputs) for width in widths), tuple(map(draw, widths))
    gain, residual = draw(sum(widths)), draw(5, tokens, sum(widths))
    before = {"norm": Prologue(norm), "gated": Prologue(None, "silu", True), "none": Prologue()}[prologue]
    call = LinearCall(x, tuple(map(Weight, weights)), biases, dtype, dtype, None, before, Scaling(1.0, gain), residual)
    gathered = Gathered(mix_of(chosen, [1] * 5, device), ((0, 0), (1, widths[0])))
    y = backends.load(backend).gathered_linear(call, gathered)

    z = x.double().flatten(0, 1)
    if prologue == "norm":
        z = F.layer_norm(z, (inputs,), norm.weight.double(), norm.bias.double())
    elif prologue == "gated":
        z = F.silu(z[:, :inputs]) * z[:, inputs:]
    product = F.linear(z, torch.cat(weights).double(), torch.cat(biases).double())
    expected = residual + gain * (product + updates(chosen, tokens, z, widths).to(device)).view(y.shape)
    assert_near(y, expected, TOLERANCE[dtype])


@EVERYWHERE
@PRECISIONS
@pytest.mark.parametrize("tokens, prologue", [(7, "norm"), (1, "gated")])
def test_a_whole_linear(backend, dtype, tokens, prologue):
    check_linear(backend, dtype, tokens, 48, (32, 80), prologue)


@pytest.mark.parametrize("backend", CPU_LEVELS)
@PRECISIONS
def test_threads_and_chunks_split_runs_and_records(backend, dtype, threads):
    check_linear(backend, dtype, 433, 64, (40, 800), "none")


@EVERYWHERE
@PRECISIONS
def test_heads_of_unequal_width(backend, dtype):
    device, x = device_for(backend), random(8, 37).to(dtype)
    heads = [(random(classes, 37, fan_in=37), random(classes)) for classes in (3, 35, 1)]
    banks = [Bank({0: Steps([Down(w, bias=b)])}, 1, device, torch.float32) for w, b in heads]
    mix = Mix([*banks, Bank({}, 1, device, torch.float32)], [1] * 4)
    out = torch.full((8, 35), -torch.inf, dtype=dtype, device=device)
    backends.load(backend).gathered_head(out, x.to(device), Gathered(mix, ((0, 0),)))
    for (weight, bias), rows, own in zip(heads, out.cpu().split(2), x.split(2), strict=False):
        assert_near(rows[:, : len(bias)], F.linear(own.double(), weight.double(), bias.double()), TOLERANCE[dtype])
        assert rows[:, len(bias) :].isneginf().all()
    assert out[6:].isneginf().all()


@EVERYWHERE
@pytest.mark.parametrize("spoilt", ["adapter", "row"])
def test_a_nan_stays_in_its_rows(backend, spoilt):
    device, chosen = device_for(backend), adapters((45, 22), 37, 20)
    mix, x = mix_of(chosen, [1] * 5, device), random(15, 37).to(device)
    clean, y = torch.zeros(15, 67, device=device), torch.zeros(15, 67, device=device)
    backends.load(backend).add_gathered(clean, x, Gathered(mix, ((0, 0), (1, 45))), torch.float32)
    (mix.banks[3].values if spoilt == "adapter" else x[10]).fill_(torch.nan)
    backends.load(backend).add_gathered(y, x, Gathered(mix, ((0, 0), (1, 45))), torch.float32)
    reached = y.isnan().any(1)
    assert reached.nonzero().flatten().tolist() == ([9, 10, 11] if spoilt == "adapter" else [10])
    assert torch.equal(y[~reached], clean[~reached])


def test_a_shared_factor_is_stored_once():
    u, v = random(64, 8), random(64, 8)
    steps = {site: steps_of([Update(u, (random(1, 1, 8, 8),), v)], [[Band(0, 64)]], 64, 1.0) for site in range(10)}
    assert Bank(steps, 10, torch.device("cpu"), torch.float32).values.numel() <= 2 * 64 * 8 + 10 * 64 + 32


@pytest.mark.parametrize(
    "x_width, y_width, rows, message",
    [(36, 45, 2, "down record"), (37, 44, 2, "up record"), (37, 45, 3, "equal shares")],
)
def test_cpp_refuses_records_that_do_not_fit(x_width, y_width, rows, message):
    gathered = Gathered(mix_of([{0: lora(2, 45, 37)}, {}], [1, 1], "cpu"), ((0, 0),))
    with pytest.raises(ValueError, match=message):
        backends.load("cpp").add_gathered(
            torch.zeros(rows, y_width), torch.zeros(rows, x_width), gathered, torch.float32
        )
