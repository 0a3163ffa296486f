import pytest
import torch

from pyfact.calls import flash as flash_attention
from pyfact.calls.attention import AttentionCall
from pyfact.calls.flash import FlashCall
from pyfact.executor import run
from tests.oracle import CPU_LEVELS, compare, random

pytestmark = pytest.mark.usefixtures("poisoned")

EVERYWHERE = pytest.mark.parametrize(
    "backend, dtype",
    [
        *((backend, torch.float32) for backend in ("reference", *CPU_LEVELS[:-1])),
        ("cpp:portable", torch.bfloat16),
        ("cpp:avx512_bf16", torch.bfloat16),
        ("cpp:amx", torch.bfloat16),
        ("cpp:portable", torch.float16),
    ],
)


def check(
    backend, dtype, batch, heads, tokens, keys, width, *, mask=None, causal=False, keep=None, queries=None, flash=False
):
    """Self-attention reads q, k and v from one array."""

    def fused(backend, **sources):
        call = AttentionCall(tuple(sources.values()), heads, 0.3, mask, causal, keep, 1.25 if dropping else 1, queries)
        return run(FlashCall(*call[:3], causal, queries) if flash else call, backend)[0]

    def plain(**sources):
        parts = sources["qkv"].chunk(3, -1) if "qkv" in sources else sources.values()
        q, k, v = (part.unflatten(-1, (heads, width)).transpose(1, 2) for part in parts)
        scores, allowed = (
            0.3 * q[:, :, :queries] @ k.mT,
            torch.ones(queries or tokens, keys, dtype=torch.bool, device=q.device),
        )
        allowed = allowed.tril() if causal else allowed
        if mask is not None:
            scores, allowed = (scores, allowed & mask) if mask.dtype == torch.bool else (scores + mask, allowed)
        weights = scores.exp() * allowed
        shares = weights / weights.sum(-1, keepdim=True).clamp(min=1e-100)
        return ((shares * keep * 1.25 if dropping else shares) @ v).transpose(1, 2).flatten(2)

    dropping, lengths = keep is not None, {"q": tokens, "k": keys, "v": keys}
    inputs = {name: random(batch, length, heads * width) for name, length in lengths.items()}
    inputs = {"qkv": torch.cat(list(inputs.values()), -1)} if tokens == keys else inputs
    compare(fused, plain, inputs, backend, dtype)


@EVERYWHERE
@pytest.mark.parametrize("sizes", [(2, 3, 197, 197, 64), (3, 2, 50, 131, 21), (1, 1, 1, 2, 3), (1, 2, 5, 5, 80)])
@pytest.mark.slow_if(sizes=[(2, 3, 197, 197, 64)], dtype=[torch.float32])
def test_shapes(sizes, backend, dtype, threads):
    check(backend, dtype, *sizes)


@EVERYWHERE
@pytest.mark.parametrize("keys", [101, 67])
def test_causal_with_dropout(keys, backend, dtype):
    check(backend, dtype, 2, 2, 101, keys, 12, causal=True, keep=torch.rand(2, 2, 101, keys) > 0.2)


@EVERYWHERE
@pytest.mark.parametrize("shape", [(3, 1, 1, 35), (1, 2, 53, 35), (53, 35)])
@pytest.mark.parametrize("kind", ["flags", "numbers"])
def test_masks(kind, shape, backend, dtype):
    allowed = torch.rand(shape) > 0.4
    allowed[(0,) * (len(shape) - 1)] = False  # such a query gives zeros
    mask = allowed if kind == "flags" else torch.randn(shape).masked_fill(~allowed, -torch.inf)
    check(backend, dtype, 3, 2, 53, 35, 8, mask=mask)


@EVERYWHERE
def test_only_the_first_tokens_attend(backend, dtype):
    check(backend, dtype, 3, 2, 19, 19, 8, queries=2, keep=torch.rand(3, 2, 2, 19) > 0.2)


@pytest.mark.parametrize(
    "keys, causal, queries", [(19, False, None), (19, True, None), (19, False, 2), (7, False, None)]
)
def test_flash_attention_beside_triton(keys, causal, queries):
    check("triton", torch.float16, 3, 2, 19, keys, 8, causal=causal, queries=queries, flash=True)


def test_cudas_flash_attention_takes_our_arguments():
    """Meta tensors take the branch for CUDA, and torch checks them against its ops' schemas."""
    call = FlashCall((torch.empty(3, 19, 48, dtype=torch.bfloat16, device="meta"),), 2, 0.3, queries=2)
    out, state = flash_attention.forward(call)
    assert out.shape == (3, 2, 16) and out.is_contiguous()
    assert [grad.shape for grad in flash_attention.backward(call, out, state, out)] == [(3, 19, 16)] * 3


@pytest.mark.parametrize("backend", ["reference", "cpp", "cpp:portable"])
def test_huge_scores_and_a_nan_stay_in_their_sample(backend):
    qkv = 100 * random(3, 9, 24)
    qkv[1, 4, 8] = torch.nan
    out = run(AttentionCall((qkv,), 1, 1.0), backend)[0]
    q, k, v = qkv.double().chunk(3, -1)
    torch.testing.assert_close(out.double(), (q @ k.mT).softmax(-1) @ v, rtol=1e-5, atol=1e-4, equal_nan=True)
