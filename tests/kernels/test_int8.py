"""What only Triton's product in int8 has. `tests/ops/test_int8_calls.py` holds it to the recipe."""

import itertools

import pytest
import torch
import torch.nn.functional as F

from pyfact.backends.reference import Reference
from pyfact.backends.triton import Triton, replay
from pyfact.backends.triton.self_check import operands
from pyfact.calls.bank import Gathered
from pyfact.calls.linear import LinearCall, LinearGrads
from pyfact.calls.neighbours import Norm, Prologue
from pyfact.kernels import tiles
from pyfact.kernels.int8.gemm import _reach
from pyfact.kernels.int8.rounding import Bands
from pyfact.kernels.product import Side, edges
from pyfact.weights import rotated
from tests.ops import test_int8_calls as calls
from tests.oracle import GPU, TOLERANCE, assert_near, random
from tests.pool import test_kernels as pool
from tools import launch_all

pytestmark = pytest.mark.usefixtures("poisoned")


@pytest.fixture(autouse=True)
def _no_recordings():
    replay.forget()
    yield
    replay.forget()


@pytest.mark.parametrize("block, heights, widths", [(64, (192,), [128, 128]), (48, (80, 16, 144), [128, 64])])
@pytest.mark.slow
def test_the_large_tiles(block, heights, widths, monkeypatch, kernels_launched):
    """They are for half precision, whose tolerance would hide a small fault."""
    monkeypatch.setattr(tiles, "is_half", lambda dtype: True)
    monkeypatch.setattr(calls, "BLOCK", block)
    calls.check("triton", torch.float32, rows=130, width=128, heights=heights, adapted=(0, 2)[: len(heights)])
    used = [constants["TILES"][:2] for kernel, constants in kernels_launched if kernel == "int8_gemm"]
    assert used == [(128, width) for width in widths]


def test_a_block_of_the_rotation_reaches_all_of_its_updates():
    for heights, block in itertools.product(itertools.product((1, 30, 64, 100, 192), repeat=3), (7, 32, 64, 96)):
        starts = edges(heights)
        side = Side.of(heights, [(starts[i], heights[i]) for i in (0, 2)], torch.empty(block, 1))
        cuts = [starts[i] + at for i in (0, 2) for at in range(0, heights[i], block)]
        met = [
            sum(cut < first + 64 and first < cut + block for cut in cuts if starts[i] <= cut < starts[i + 1])
            for i in (0, 2)
            for first in range(starts[i], starts[i + 1], 64)
        ]
        assert _reach(side, Bands.of(starts)) >= max(met), (heights, block)


@pytest.mark.parametrize("layer, rank, options", [("down", 20, {"lora": True, "scaled": True}), ("gate_up", 3, {})])
@pytest.mark.slow
def test_dropout_in_rank_space_and_after_the_product(layer, rank, options):
    """A few rows, of which none has a tie."""
    with torch.device(GPU):
        like = launch_all.linear_call(torch.float32, layer, rank, 24, 1, int8=True, **options)
    drawn = operands.draw("linear", {"call": like}, operands.Size(2, 3), torch.Generator().manual_seed(0))
    dy = random(2, 3, sum(weight.shape[0] for weight in like.weights))
    results = []
    for backend, (call,) in (Triton(""), operands.on_device(drawn, GPU)), (Reference(), operands.in_float64(drawn)):
        y, state = backend.linear(call, True)
        grads = backend.linear_backward(call, state, [dy.to(y)], call.x, LinearGrads(True, True, False, True))
        results.append([y, grads.x, *(terms.view(-1, terms.shape[-1]).sum(0) for terms in (grads.down, grads.up))])
    for found, expected in zip(*results, strict=True):
        assert_near(found.cpu(), expected, TOLERANCE[torch.float32])


def test_a_mixed_batch_gets_its_updates_from_the_unrounded_rows():
    widths, gamma = (32, 80), random(48)
    weights = [rotated.encode(random(width, 48, fan_in=48)) for width in widths]
    chosen = pool.adapters(widths, 48, 32)[:2]

    def normalized(x):
        return F.layer_norm(x, (48,), gamma.double())

    x = calls.clear_of_ties(lambda: random(4, 48), lambda x: [calls.rotate(normalized(x))])
    call = LinearCall(
        x=x.to(GPU),
        weights=tuple(calls.on(GPU, weight) for weight in weights),
        biases=(None, None),
        dtype=x.dtype,
        out_dtype=x.dtype,
        prologue=Prologue(Norm(gamma.to(GPU), None, 1e-5)),
    )
    y = Triton("").gathered_linear(call, Gathered(pool.mix_of(chosen, [1, 1], GPU), ((0, 0), (1, widths[0]))))
    z = normalized(x.double())
    frozen = torch.cat([calls.Recipe.apply(z, weight) for weight in weights], 1)
    assert_near(y.cpu(), frozen + pool.updates(chosen, 2, z, widths), TOLERANCE[torch.float32])


def test_a_replay_takes_other_weights_and_two_launches_each_way(kernels_launched, monkeypatch):
    def step(seed):
        torch.manual_seed(seed)
        return calls.both_ways(random(3, 40), random(3, 70), rotated.encode(random(70, 40)), "triton")

    expected = step(0)
    step(1), step(1)
    monkeypatch.setattr(Triton, "linear", None)
    monkeypatch.setattr(Triton, "linear_backward", None)
    kernels_launched.clear()
    assert all(map(torch.equal, step(0), expected))
    assert [kernel for kernel, _ in kernels_launched] == ["project", "int8_gemm"] * 2


def test_no_rows():
    y, dx = calls.both_ways(random(0, 40), random(0, 70), rotated.encode(random(70, 40)), "triton")
    assert (y.shape, dx.shape) == ((0, 70), (0, 40))
