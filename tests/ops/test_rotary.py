import pytest
import torch
import torch.nn.functional as F

from pyfact.calls.attention import AttentionCall
from pyfact.calls.flash import FlashCall
from pyfact.calls.neighbours import Norm
from pyfact.calls.rotary import RotaryCall
from pyfact.executor import run
from pyfact.executor.program import Program
from tests.oracle import CPU_LEVELS, compare, random

pytestmark = pytest.mark.usefixtures("poisoned")

EVERYWHERE = pytest.mark.parametrize(
    "backend, dtype",
    [
        *((backend, torch.float32) for backend in ("reference", "triton", *CPU_LEVELS[:-1])),
        ("cpp", torch.bfloat16),
        ("cpp", torch.float16),
        ("triton", torch.float16),
    ],
)
TABLES = "cos", "sin", "q_gain", "k_gain"
EPS = 0.1, 0.2


def inputs_for(batch, tokens, heads, key_heads, width, turned, samples=1, normed=False):
    """The tables are arbitrary, so that no mistake hides behind their symmetry."""
    inputs = {"qkv": random(batch, tokens, (heads + 2 * key_heads) * width)}
    inputs |= {name: random(samples, tokens, turned) if turned else None for name in ("cos", "sin")}
    return inputs | {name: random(width) if normed else None for name in ("q_gain", "k_gain")}


def call_on(qkv, cos, sin, q_gain, k_gain, heads, key_heads, interleaved=False):
    norms = () if q_gain is None else (Norm(q_gain, None, EPS[0], True), Norm(k_gain, None, EPS[1], True))
    return RotaryCall(qkv, heads, key_heads, cos, sin, norms, interleaved)


def plain(qkv, cos, sin, q_gain, k_gain, heads, key_heads, interleaved=False):
    q, k, v = qkv.unflatten(-1, (heads + 2 * key_heads, -1)).split([heads, key_heads, key_heads], 2)
    if q_gain is not None:
        q, k = F.rms_norm(q, q_gain.shape, q_gain, EPS[0]), F.rms_norm(k, k_gain.shape, k_gain, EPS[1])
    x = torch.cat([q, k], 2)
    y, half = x.clone(), 0 if cos is None else cos.shape[-1] // 2
    for pair in range(half):
        a, b = (2 * pair, 2 * pair + 1) if interleaved else (pair, pair + half)
        y[..., a] = x[..., a] * cos[..., a, None] - x[..., b] * sin[..., a, None]
        y[..., b] = x[..., b] * cos[..., b, None] + x[..., a] * sin[..., b, None]
    return torch.cat([y, v], 2).flatten(2)


def fused(backend, **arguments):
    return run(call_on(**arguments), backend)[0]


@EVERYWHERE
@pytest.mark.parametrize("normed", [False, True])
@pytest.mark.parametrize(
    "width, turned, samples, interleaved", [(64, 64, 1, False), (51, 38, 2, False), (24, 22, 2, True), (7, 0, 1, False)]
)
def test_rotary(width, turned, samples, interleaved, normed, backend, dtype):
    inputs = inputs_for(2, 5, 3, 1, width, turned, samples, normed)
    options = {"heads": 3, "key_heads": 1, "interleaved": interleaved}
    compare(fused, plain, inputs, backend, dtype, frozen=TABLES, fp32=("cos", "sin"), **options)


def test_rows_on_several_threads(threads):
    inputs = inputs_for(3, 50, 9, 3, 32, 32, normed=True)
    compare(fused, plain, inputs, "cpp", torch.bfloat16, frozen=TABLES, heads=9, key_heads=3)


@pytest.mark.parametrize("backend, attending", [("cpp", AttentionCall), ("triton", FlashCall)])
@pytest.mark.parametrize("normed", [False, True])
def test_in_one_node_with_attention(normed, backend, attending):
    """Flash attention hands its gradient back in three pieces."""

    def chain(backend, **arguments):
        program = Program(backend)
        rotated = program.add(call_on(**arguments))
        return program.finish([program.add(attending((rotated,), 4, 0.3, causal=True, key_heads=2))])

    def expected(**arguments):
        q, k, v = plain(**arguments).unflatten(-1, (8, -1)).transpose(1, 2).split([4, 2, 2], 1)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=0.3, enable_gqa=True)
        return mixed.transpose(1, 2).flatten(2)

    inputs = inputs_for(2, 11, 4, 2, 8, 8, normed=normed)
    compare(chain, expected, inputs, backend, torch.float16, frozen=TABLES, heads=4, key_heads=2)


def test_a_table_that_trains_is_refused():
    inputs = inputs_for(1, 2, 1, 1, 4, 4)
    inputs["sin"].requires_grad_()
    with pytest.raises(ValueError, match="no gradient to cos, sin"):
        fused("reference", **inputs, heads=1, key_heads=1)


@pytest.mark.parametrize(
    "change, message",
    [
        ({"qkv": torch.zeros(2, 4, 13)}, "13 columns"),
        ({"k_gain": torch.ones(3)}, "RMS norm of 4 columns"),
        ({"sin": None}, "of one shape"),
        *((dict.fromkeys(("cos", "sin"), torch.ones(shape)), "cos must be") for shape in ((1, 2, 4), (1, 4, 6))),
    ],
)
def test_operands_that_do_not_fit_are_refused(change, message):
    with pytest.raises(ValueError, match=message):
        fused("cpp", **inputs_for(2, 4, 1, 1, 4, 4, normed=True) | change, heads=1, key_heads=1)
