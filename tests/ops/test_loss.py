"""The head and its cross-entropy as one op, against whole logits in float64."""

import pytest
import torch
import torch.nn.functional as F

from pyfact.calls.loss import LossCall
from pyfact.models.loss.trained_rows import score_with
from pyfact.nn.overlaid import WithRows
from pyfact.ops.loss import score_rows
from tests.oracle import BACKENDS, CPU_LEVELS, TOLERANCE, assert_near, device_for, random

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def drawn(backend, dtype=torch.float32, rows=9, width=24, vocabulary=333, bias=True, scale=1.0, cap=None):
    labels = torch.randint(vocabulary, (rows,))
    labels[1::4] = -100
    labels[[0, -1]] = torch.tensor([0, vocabulary - 1])
    x, weight = random(rows, width), random(vocabulary, width, fan_in=width)
    x[2::4] += weight[labels[2::4].clamp(min=0)] * 4  # so that some labels are the likeliest
    device = device_for(backend)
    bias = random(vocabulary).to(device, dtype) if bias else None
    x = x.to(device, dtype).requires_grad_()
    return LossCall(x, weight.to(device, dtype), bias, labels.to(device), -100, scale, cap, dtype)


def exact(call):
    x = call.x.detach().double().requires_grad_()
    logits = call.scale * F.linear(x, call.weight.double(), None if call.bias is None else call.bias.double())
    logits = logits if call.cap is None else call.cap * logits.tanh()
    losses = F.cross_entropy(logits, call.labels, ignore_index=call.ignore_index, reduction="none")
    entropy = torch.special.entr(logits.softmax(1)).sum(1) * (call.labels != call.ignore_index)
    return x, losses, entropy, logits.argmax(1) == call.labels


def check(call, backend, loss_scale=1.0):
    x, *expected = exact(call)
    losses, entropy, is_top = score_rows(call, backend)
    upstream = torch.randn_like(losses) * loss_scale
    tolerance = TOLERANCE[call.dtype]
    assert_near(losses, expected[0], tolerance, "losses")
    assert_near(entropy, expected[1], tolerance, "entropy")
    assert torch.equal(is_top, expected[2])
    (dx,) = torch.autograd.grad(losses, call.x, upstream)
    assert dx.dtype == call.x.dtype
    assert_near(dx, torch.autograd.grad(expected[0], x, upstream.double())[0], tolerance, "dx")
    with torch.no_grad():
        assert torch.equal(score_rows(call, backend)[0], losses)


@pytest.mark.parametrize("backend", BACKENDS + CPU_LEVELS)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("options", [{"bias": False}, {"scale": -0.7}, {"scale": 0.4, "cap": 3.0}], ids=str)
@pytest.mark.slow_if(backend=["triton"], dtype=DTYPES[1:])
def test_losses_metrics_and_gradient(backend, dtype, options, poisoned):
    check(drawn(backend, dtype, **options), backend)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("options", [{"bias": False}, {"scale": -0.7}, {"scale": 0.4, "cap": 1.0}], ids=str)
@pytest.mark.slow_if(backend=["triton"], dtype=DTYPES[1:])
def test_rows_that_train(backend, dtype, options, poisoned):
    call = drawn(backend, dtype, rows=17, **options)
    call = call._replace(labels=call.labels.masked_fill(call.labels == -100, 1), ignore_index=1)
    ids = torch.cat([call.labels[[0, 2, 3, 6]], call.labels.new_tensor(range(128, 256))]).unique()  # a whole slice
    rows = call.weight[ids].float().requires_grad_()
    stale = call.weight.index_copy(0, ids, 3 * torch.randn_like(call.weight[ids]))
    exact_rows = rows.detach().double().requires_grad_()
    x, *expected = exact(call._replace(weight=call.weight.double().index_copy(0, ids, exact_rows)))
    losses, entropy, is_top = score_with(WithRows(stale, ids, rows), call._replace(weight=stale), backend)
    assert_near(losses, expected[0], TOLERANCE[dtype], "losses")
    assert_near(entropy, expected[1], TOLERANCE[dtype], "entropy")
    assert torch.equal(is_top, expected[2] & (call.labels != 1))
    upstream = torch.randn_like(losses)
    wanted = torch.autograd.grad(expected[0], (x, exact_rows), upstream.double())
    for found, exactly in zip(torch.autograd.grad(losses, (call.x, rows), upstream), wanted, strict=True):
        assert_near(found, exactly, TOLERANCE[dtype])


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("shape", [(3, 1, 2), (4, 101, 129), (3, 1100, 17001)], ids=str)
@pytest.mark.slow_if(shape=[(3, 1100, 17001)])
def test_awkward_shapes(backend, shape):
    call = drawn(backend, torch.float32, *shape)
    check(call._replace(x=(call.x / 2).detach().requires_grad_(), weight=call.weight.T.contiguous().T), backend)


@pytest.mark.parametrize("backend", ["cpp", "triton"])
def test_more_rows_than_a_chunk(backend, monkeypatch):
    monkeypatch.setattr(f"pyfact.backends.{backend}.loss.TALLEST", 4)
    check(drawn(backend, rows=11, vocabulary=140), backend)


@pytest.mark.slow
def test_a_replay_reads_the_new_labels(monkeypatch):
    from pyfact.backends.triton import Triton

    for _ in range(3):
        check(drawn("triton", rows=5, vocabulary=131), "triton")
    monkeypatch.setattr(Triton, "loss", None)
    call = drawn("triton", rows=5, vocabulary=131)
    check(call._replace(labels=call.labels.roll(1)), "triton")


def test_threads_share_the_rows(threads):
    check(drawn("cpp", rows=301, vocabulary=1500), "cpp")


@pytest.mark.parametrize("backend", [*BACKENDS, "cpp:library"])
def test_autocast_on_a_head_in_fp32(backend):
    check(drawn(backend)._replace(dtype=torch.bfloat16), backend)


@pytest.mark.parametrize("backend", [*BACKENDS, "cpp:library"])
def test_a_loss_scale_lifts_gradients_that_fp16_cannot_hold(backend):
    """Each label is so sure that the others' probabilities, of 1e-10, are below fp16's least."""
    call = drawn(backend, torch.float16, rows=4, vocabulary=200)
    labels = torch.full_like(call.labels, 7)
    call.bias[7] = 24
    call = call._replace(labels=labels, x=(call.x / 16).detach().requires_grad_())
    x, expected, *_ = exact(call)
    (dx,) = torch.autograd.grad(score_rows(call, backend)[0].sum() * 2**24, call.x)
    assert_near(dx, torch.autograd.grad(expected.sum() * 2**24, x)[0], TOLERANCE[torch.bfloat16])


@pytest.mark.parametrize("backend", [*BACKENDS, "cpp:library"])
def test_a_long_tail_of_small_probabilities_counts_in_fp16(backend):
    """Only the tail's rows of the weight have a last column, and each has 1e-8 of the likeliest's probability."""
    call = drawn(backend, torch.float16, rows=3, vocabulary=200)
    call.bias[:] = -18
    call.bias[:2] = 0
    call.weight[:, -1] = call.bias != 0
    call = call._replace(labels=torch.zeros_like(call.labels), x=(call.x / 16).detach().requires_grad_())
    x, expected, *_ = exact(call)
    (dx,) = torch.autograd.grad(score_rows(call, backend)[0].sum() * 2**14, call.x)
    assert_near(dx[:, -1], torch.autograd.grad(expected.sum() * 2**14, x)[0][:, -1], TOLERANCE[torch.bfloat16])


@pytest.mark.parametrize("backend", BACKENDS)
def test_huge_logits_and_banned_tokens(backend):
    call = drawn(backend)
    call.bias[:] -= 200 * (torch.arange(333, device=call.x.device) < 260)
    call.bias[1:257] = -torch.inf
    check(call._replace(labels=call.labels.clamp(min=257)), backend)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_nan_stays_in_its_row_and_an_ignored_row_is_not_read(backend):
    call = drawn(backend, rows=4)
    call.x.detach()[:2, 3] = torch.nan
    losses = score_rows(call, backend)[0]
    (dx,) = torch.autograd.grad(losses.sum(), call.x)
    assert losses.isnan().tolist() == dx.isnan().any(1).tolist() == [True, False, False, False]
    assert losses[1] == 0 and not dx[1].any()


@pytest.mark.parametrize("backend", BACKENDS)
def test_an_ignore_index_inside_the_vocabulary_and_no_label_at_all(backend):
    call = drawn(backend, rows=4)
    check(call._replace(labels=call.labels.clamp(min=0), ignore_index=0), backend)
    check(call._replace(labels=torch.full_like(call.labels, -100)), backend)


def test_ignored_rows_are_not_multiplied_on_a_cpu(monkeypatch):
    from pyfact.backends.cpp import Cpp

    heights, gemm = set(), Cpp.gemm
    monkeypatch.setattr(Cpp, "gemm", lambda self, out, *a, **k: (heights.add(len(out)), gemm(self, out, *a, **k))[1])
    call = drawn("cpp")
    score_rows(call, "cpp")
    assert heights == {(call.labels != -100).sum().item()} != {len(call.x)}


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("label", [-1, 333])
def test_a_label_out_of_range_is_an_error(backend, label):
    call = drawn(backend)
    if call.x.is_cuda:
        pytest.skip("a failed assertion on a GPU ends the process's use of it")
    call.labels[2] = label
    with pytest.raises((IndexError, RuntimeError), match="a label must be from 0 to 332, or -100"):
        score_rows(call, backend)


@pytest.mark.parametrize("backend", BACKENDS)
def test_second_derivatives(backend):
    call = drawn(backend, scale=0.4, cap=3.0)
    found = []
    for x, losses in ((call.x, score_rows(call, backend)[0]), exact(call)[:2]):
        (dx,) = torch.autograd.grad(losses.square().sum(), x, create_graph=True)
        found += torch.autograd.grad(dx.square().sum(), x)
    assert_near(*found, TOLERANCE[torch.float32])
