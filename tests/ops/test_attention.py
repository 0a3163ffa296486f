import pytest
import torch
import torch.nn.functional as F

from pyfact.calls import flash as flash_attention
from pyfact.calls.attention import AttentionCall, AttentionTwin, ranges_of
from pyfact.calls.flash import FlashCall
from pyfact.compat.dispatch import TorchDispatchMode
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


def check(backend, dtype, batch, heads, tokens, keys, width, *, flash=False, scale=0.3, **options):
    """Self-attention reads q, k and v from one array."""
    call = AttentionCall((), heads, scale, keep_scale=1.25 if "keep" in options else 1, **options)
    key_heads = call.key_heads or heads
    shapes = {"q": (tokens, heads * width), "k": (keys, key_heads * width), "v": (keys, key_heads * width)}

    def fused(backend, **sources):
        sources = tuple(sources.values())
        return run(FlashCall(sources, heads, scale, **options) if flash else call._replace(sources=sources), backend)[0]

    def plain(**sources):
        parts = sources["qkv"].split([w for _, w in shapes.values()], -1) if "qkv" in sources else sources.values()
        q, k, v = (part.unflatten(-1, (-1, width)).transpose(1, 2) for part in parts)
        served = torch.arange(heads) * key_heads // heads
        scores = scale * q[:, :, : call.queries] @ k[:, served].mT
        scores = scores if call.cap is None else call.cap * torch.tanh(scores / call.cap)
        allowed = torch.ones(scores.shape, dtype=torch.bool, device=q.device)
        allowed = allowed.tril() if call.causal else allowed
        if call.ranges is not None:
            allowed = allowed & dense(call.ranges, keys)
        if call.mask is not None and call.mask.dtype == torch.bool:
            allowed = allowed & call.mask
        elif call.mask is not None:
            scores = scores + call.mask
        weights = scores.exp() * allowed
        shares = weights / weights.sum(-1, keepdim=True).clamp(min=1e-100)
        shares = shares if call.keep is None else shares * call.keep * 1.25
        return (shares @ v[:, served]).transpose(1, 2).flatten(2)

    inputs = {name: random(batch, *shape) for name, shape in shapes.items()}
    inputs = {"qkv": torch.cat(list(inputs.values()), -1)} if tokens == keys else inputs
    compare(fused, plain, inputs, backend, dtype)


def dense(ranges, keys):
    key = torch.arange(keys)
    return (ranges[:, None, :, :1] <= key) & (key < ranges[:, None, :, 1:])


def decoder_ranges(tokens):
    """Left padding, right padding, a window, and packed rows."""
    token, cut = torch.arange(tokens), tokens * 5 // 9
    begins = torch.stack([0 * token + cut, 0 * token, (token - 37).clamp(min=0), token // cut * cut])
    ends = torch.stack([token + 1, (token + 1).clamp(max=cut), token + 1, token + 1])
    return torch.stack([begins, ends], -1).int()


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


@EVERYWHERE
@pytest.mark.parametrize("sizes, key_heads", [((2, 6, 141, 141, 16), 2), ((1, 5, 3, 70, 128), 1)])
def test_grouped_queries(sizes, key_heads, backend, dtype, threads):
    check(backend, dtype, *sizes, key_heads=key_heads, causal=True)


@EVERYWHERE
@pytest.mark.parametrize("count", [2, 5, 16])
@pytest.mark.slow_if(count=[2, 16])
def test_threads_share_a_group(count, backend, dtype):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        check(backend, dtype, 1, 6, 171, 171, 32, key_heads=3, causal=True)
    finally:
        torch.set_num_threads(before)


@EVERYWHERE
def test_ranges(backend, dtype):
    check(backend, dtype, 4, 2, 261, 261, 8, key_heads=1, ranges=decoder_ranges(261))


@EVERYWHERE
@pytest.mark.parametrize("cap", [1.5, 50.0])
def test_all_options_at_once(cap, backend, dtype):
    """One sample's ranges serve all, and may reach past the keys."""
    ranges = torch.randint(-9, 150, (1, 131, 2)).sort().values.int()
    mask, keep = torch.randn(1, 4, 131, 139), torch.rand(2, 4, 131, 139) > 0.2
    check(backend, dtype, 2, 4, 131, 139, 8, key_heads=2, causal=True, ranges=ranges, cap=cap, mask=mask, keep=keep)


@EVERYWHERE
@pytest.mark.parametrize("hidden", [False, -torch.inf, torch.finfo(torch.float32).min])
def test_a_mask_that_empties_tiles(hidden, backend, dtype):
    """The first keys and a window, with whole blocks hidden between them; and a window alone."""
    distance = torch.arange(330, 400)[:, None] - torch.arange(400)
    window = (distance >= 0) & (distance < 40)
    allowed = torch.stack([window | (torch.arange(400) < 3), window])[:, None]
    check(backend, dtype, 2, 2, 70, 400, 8, mask=torch.where(allowed, 0.0, hidden) if hidden else allowed)


@pytest.mark.parametrize("backend", ["reference", "cpp", "cpp:portable"])
def test_a_negative_scale(backend):
    check(backend, torch.float32, 1, 1, 9, 9, 8, scale=-0.3, causal=True)


@pytest.mark.parametrize("backend", ["reference", "cpp", "cpp:portable"])
@pytest.mark.parametrize("hidden", [False, -torch.inf, torch.finfo(torch.float32).min])
def test_a_query_that_sees_no_key_gets_what_sdpa_gives(hidden, backend):
    qkv, allowed = random(4, 21, 24), dense(decoder_ranges(21), 21)
    mask = torch.where(allowed, 0.0, hidden) if hidden else allowed
    expected = F.scaled_dot_product_attention(*qkv[:, None].chunk(3, -1), mask, scale=0.3)[:, 0]
    torch.testing.assert_close(run(AttentionCall((qkv,), 1, 0.3, mask), backend)[0], expected)


@pytest.mark.parametrize("backend", ["reference", "cpp"])
def test_more_queries_than_the_twin_takes_at_once(backend):
    mask, keep = torch.rand(530, 530) > 0.1, torch.rand(1, 2, 530, 530) > 0.2
    options = {"key_heads": 1, "causal": True, "ranges": decoder_ranges(530)[2:3], "mask": mask, "keep": keep}
    check(backend, torch.float32, 1, 2, 530, 530, 4, **options)


def test_the_twins_memory_is_linear_in_the_length():
    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **(kwargs or {}))
            sizes.append(result.numel() if torch.is_tensor(result) else 0)
            return result

    largest = []
    for tokens in (1024, 2048):
        sizes, ranges = [], torch.empty(1, tokens, 2, dtype=torch.int32, device="meta")
        call = AttentionCall((torch.empty(1, tokens, 24, device="meta"),), 1, 0.3, causal=True, ranges=ranges)
        with Sizes():
            AttentionTwin().attention_backward(call, AttentionTwin().attention(call))
        largest.append(max(sizes))
    assert largest[1] == 2 * largest[0]


@pytest.mark.slow
def test_8192_tokens():
    def fused(qkv, backend):
        return run(AttentionCall((qkv,), 2, 0.3, causal=True, key_heads=1), backend)[0]

    def plain(qkv):
        q, k, v = qkv.unflatten(-1, (4, 8)).transpose(1, 2).split([2, 1, 1], 1)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=0.3, enable_gqa=True)
        return mixed.transpose(1, 2).flatten(2)

    compare(fused, plain, {"qkv": random(1, 8192, 32)}, "cpp")


@pytest.mark.parametrize("hidden", [False, -torch.inf, torch.finfo(torch.float32).min])
def test_a_mask_becomes_ranges(hidden):
    allowed = dense(decoder_ranges(600)[1:], 600)
    mask = torch.where(allowed, 0.0, hidden) if hidden else allowed
    assert torch.equal(dense(ranges_of(mask.expand(-1, 2, -1, -1), 600), 600), allowed)
    assert ranges_of(mask[1, 0, 99:100], 7).tolist() == [[[62, 100]] * 7]


def test_masks_that_are_no_ranges():
    allowed = dense(decoder_ranges(9), 9)
    assert torch.equal(dense(ranges_of(allowed, 9), 9), allowed)
    assert ranges_of(torch.tensor([[True, False, True]]), 1) is None
    assert ranges_of(allowed.transpose(0, 1), 9) is None  # the heads differ
    assert ranges_of(torch.where(allowed[1:], 0.0, -9.0), 9) is None
    assert ranges_of(torch.where(allowed, 0.0, torch.finfo(torch.float32).min), 9) is None  # padding sees all keys


def test_flash_attention_with_grouped_queries():
    check("triton", torch.float16, 2, 6, 19, 19, 8, key_heads=2, causal=True, flash=True)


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
