"""The self-check passes good kernels, stops bad ones before their results are used, and then costs nothing."""

import contextlib
import functools
import random
import warnings

import pytest
import torch

import pyfact
from pyfact import backends, info, ops
from pyfact.backends.reference import Reference
from pyfact.backends.triton import Triton, replay, self_check
from pyfact.backends.triton.self_check import ledger, operands, trial
from pyfact.calls.neighbours import Norm
from pyfact.calls.norm import NormCall
from pyfact.calls.operands import rows_in
from pyfact.kernels.launch import sending_to
from pyfact.kernels.linear.project import project_kernel
from pyfact.kernels.variants import variant_of
from tests import oracle
from tests.oracle import GPU, compare, fact_inputs
from tests.pool import test_kernels as pool
from tools import jit_functions, launch_all

DEVICE = torch.empty(0, device=GPU).device


def start_afresh():
    ledger.forget()
    replay.forget()


@pytest.fixture(autouse=True)
def _checking(monkeypatch, tmp_path):
    monkeypatch.setenv("PYFACT_SELF_CHECK", "1")
    monkeypatch.setenv("PYFACT_TUNED", str(tmp_path))
    monkeypatch.setattr(backends, "_fused_for", lambda device: "triton")
    start_afresh()
    yield
    start_afresh()


@pytest.fixture
def few_rows(monkeypatch):
    """For the tests of what follows from a verdict: the interpreter's time grows with the rows."""
    monkeypatch.setattr(operands, "SIZES", (operands.Size(3, 5),))


@pytest.fixture
def trials(monkeypatch):
    seen = []
    monkeypatch.setattr(self_check, "try_variant", lambda *args: (seen.append(args[2]), trial.try_variant(*args))[1])
    return seen


@pytest.fixture
def spoil(monkeypatch):
    """Makes a kernel do nothing, or something else."""
    run = type(project_kernel).run

    def spoil(name, instead=lambda: None):
        def spoilt(kernel, *args, **constants):
            return instead() if kernel.fn.__name__ == name else run(kernel, *args, **constants)

        monkeypatch.setattr(type(project_kernel), "run", spoilt)

    return spoil


def step(backend, rows=20, function=ops.tt_linear):
    """Its output and gradients are compared with float64."""
    compare(function, oracle.fact_linear, fact_inputs("tt", (rows,), 32, 32, 32, 4), backend)


@pytest.fixture
def auto_step(monkeypatch):
    monkeypatch.setattr(oracle, "device_for", lambda backend: GPU)
    return lambda **options: step("auto", **options)


def every_call(kind):
    """Their operands are zeros, or are not even written: the check draws its own."""
    launch_all.fact(kind, "up", 8, d=16, fused=True)
    launch_all.fact(kind, "gated", 1, d=16, scaled=True)
    launch_all.fact(kind, "gate_up", 0, d=16)
    launch_all.one_token(kind, "o", 4, d=16)
    launch_all.norm(kind, d=24)
    launch_all.rotary(kind, 8, 8)
    launch_all.rotary(kind, 12, 6, normed=True, interleaved=True)
    launch_all.adapter(kind, 8, "gelu", d=24)
    launch_all.adapter(kind, 260, "relu", d=24)
    launch_all.pfa(kind, 1, d=8, tokens=3)
    launch_all.pfa(kind, 17, d=8, tokens=3, projected=True)
    launch_all.dense_weight(kind, 4, d=16, shape=(32, 16))
    launch_all.loss(kind, d=8, vocabulary=130, cap=2.0)
    launch_all.gathered(kind, "o", d=24, scaled=True)
    launch_all.fact(kind, "gate_up", 4, d=16, int8=True)
    launch_all.gathered(kind, "down", d=24, scaled=True, int8=True)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy's, about the unwritten operands
@pytest.mark.parametrize("kind", ["fp32", "fp16", "bf16"])
def test_good_kernels_pass(kind, monkeypatch):
    monkeypatch.setattr(launch_all, "Triton", lambda variant: self_check.Checked(Triton(variant)))
    with DEVICE:
        every_call(kind)
    passed = ledger.ledger_of(DEVICE).passed
    assert {variant.name for variant in passed} == jit_functions.kernel_names()


def test_a_large_calls_variants_are_tried_on_few_rows(monkeypatch):
    """Its row count chooses other tiles, and packing."""
    call = launch_all.linear_call(torch.bfloat16, "o", 16, 16, 10_000)._replace(residual=None)
    launched = []
    with sending_to(launched.append):
        Triton("").linear(call, True)
    (variant,) = map(variant_of, launched)
    rows = []
    monkeypatch.setattr(trial, "_judge", lambda _, drawn, size: rows.append(rows_in(drawn[0].x)))
    verdict = trial.try_variant(variant, Triton("").linear, "linear", (call, True), DEVICE)
    assert (verdict.variants, rows) == ([variant], [141])


@pytest.mark.slow
def test_a_large_vocabulary_is_tried_on_a_small_one(monkeypatch, few_rows):
    shapes, judge = set(), trial._judge
    monkeypatch.setattr(trial, "_judge", lambda *args: (shapes.add(args[1][0].weight.shape), judge(*args))[1])
    monkeypatch.setattr(launch_all, "Triton", lambda variant: self_check.Checked(Triton(variant)))
    with DEVICE:
        launch_all.loss("bf16", d=16, vocabulary=50257)
    assert shapes == {(1025, 16)} and ledger.ledger_of(DEVICE).failure is None


def test_a_call_with_an_unknown_activation_is_tried_at_its_own_size(monkeypatch, spoil):
    monkeypatch.setattr(operands, "BY_ROW", operands.BY_ROW - {"residual"})
    with DEVICE:
        call = launch_all.linear_call(torch.float32, "o", 4, 16, 4)
    backends.load("triton").linear(call, True)
    spoil("project_kernel")
    with pytest.raises(pyfact.BackendUnavailable, match="relative error"):
        backends.load("triton").linear(call._replace(biases=(None,)), True)


@pytest.mark.parametrize("kernel", ["project_kernel", "gradients_kernel", "sum_terms_kernel"])
@pytest.mark.slow_unless(kernel=["gradients_kernel"])
def test_auto_warns_and_the_very_call_is_right(kernel, spoil, auto_step, few_rows):
    spoil(kernel)
    with pytest.warns(UserWarning, match=f"reference back end on {DEVICE}.*{kernel} failed the self-check") as said:
        auto_step()
        auto_step()
    assert len(said) == 1
    assert backends.choose("tt_linear", "auto", DEVICE, torch.float32) == "reference"


@pytest.mark.parametrize("backend", ["triton", "triton:fused"])
@pytest.mark.slow_if(backend=["triton:fused"])
def test_a_named_back_end_raises(backend, spoil, few_rows):
    spoil("gradients_kernel")
    for _ in range(2):
        with pytest.raises(pyfact.BackendUnavailable, match="gradients_kernel failed the self-check"):
            step(backend)


def test_a_kernel_that_cannot_be_loaded_fails_too(spoil, auto_step, few_rows):
    def refuse():
        raise RuntimeError("out of resource: shared memory")

    spoil("project_kernel", refuse)
    with pytest.warns(UserWarning, match="project_kernel failed .* shared memory"):
        auto_step()


@pytest.mark.slow
def test_a_compiled_function_comes_out_right(spoil, auto_step, few_rows):
    spoil("gradients_kernel")
    compiled = torch.compile(ops.tt_linear, backend="aot_eager", fullgraph=True)
    with pytest.warns(UserWarning, match="gradients_kernel failed the self-check"):
        for _ in range(3):
            auto_step(function=compiled)


@pytest.mark.parametrize("kernel", ["shrink_kernel", "expand_kernel"])
@pytest.mark.slow
def test_a_call_that_writes_in_place_writes_once(kernel, spoil, monkeypatch):
    """With good kernels the call is made again after its check, and with a bad one the reference makes it."""
    monkeypatch.setattr(operands, "SIZES", (operands.Size(3, 3),))
    pool.test_each_row_gains_its_own_update("triton", torch.float32)
    start_afresh()
    monkeypatch.setattr(ledger, "_lines", lambda file: [])
    spoil(kernel)
    assert backends.choose("linear", "auto", DEVICE, torch.float32) == "triton"
    with pytest.warns(UserWarning, match=kernel):
        pool.test_each_row_gains_its_own_update("triton", torch.float32)


def test_the_first_replay_is_compared_with_its_work(auto_step, monkeypatch, few_rows):
    finish = replay._Recorder.finish

    def doubling(recorder, results):
        right = finish(recorder, results)
        return right._replace(replay=lambda arguments: [2 * result for result in right.replay(arguments)])

    monkeypatch.setattr(replay._Recorder, "finish", doubling)
    with pytest.warns(UserWarning, match="the replay of project_kernel failed the self-check"):
        for _ in range(4):
            auto_step()


@pytest.mark.slow
def test_later_steps_launch_what_they_would_without_it(kernels_launched, monkeypatch, few_rows):
    def launches(counts):
        kernels_launched.clear()
        for rows in counts:
            step("triton", rows)
        return [name for name, _ in kernels_launched]

    launches([17, 17, 17])
    checked = launches([17, 18, 19, 19, 19])
    monkeypatch.setenv("PYFACT_SELF_CHECK", "0")
    assert checked == launches([17, 18, 19, 19, 19])


def test_another_alignment_is_another_variant(trials, few_rows):
    x = torch.randn(1 + 4 * 16, device=GPU)
    norm = Norm(x[:16], None, 1e-5)
    for start in (0, 0, 1, 1):
        backends.load("triton").norm(NormCall(x[start:][:64].view(4, 16), norm, x.dtype))
    assert trials == ["norm", "norm"]


def test_it_draws_from_no_stream_of_the_users(trials, few_rows):
    inputs = {name: t.to(GPU).requires_grad_() for name, t in fact_inputs("tt", (20,), 32, 32, 32, 4).items()}
    states = torch.get_rng_state(), random.getstate()
    ops.tt_linear(**inputs, backend="triton").sum().backward()
    assert trials == ["linear", "linear_backward", "sum_terms"]
    assert torch.equal(torch.get_rng_state(), states[0]) and random.getstate() == states[1]


def test_passes_are_kept_until_something_changes(trials, monkeypatch, tmp_path, few_rows):
    def checks_in_a_new_process():
        start_afresh()
        trials.clear()
        with torch.no_grad():
            ops.tt_linear(**{k: t.to(GPU) for k, t in fact_inputs("tt", (2,), 16, 16, 16, 4).items()}, backend="triton")
        return len(trials)

    assert [checks_in_a_new_process(), checks_in_a_new_process()] == [1, 0]
    ledger.ledger_of(DEVICE).file.write_bytes(b"\xff\tdamaged")
    assert checks_in_a_new_process() == 1
    (tmp_path / "kernel.py").write_text("changed")
    changes = [
        (ledger, "SOURCES", (*ledger.SOURCES, tmp_path)),
        (ledger, "_card_and_driver", lambda device: ("another card",)),
        (ledger.triton, "__version__", "9.0.0"),
    ]
    for change in changes:
        monkeypatch.setattr(*change)
        assert checks_in_a_new_process() == 1
    monkeypatch.setenv("PYFACT_TUNED", str(tmp_path / "kernel.py"))  # no folder can be made there
    assert [checks_in_a_new_process(), checks_in_a_new_process()] == [1, 1]


def test_its_switch(trials, monkeypatch):
    monkeypatch.setenv("PYFACT_SELF_CHECK", "0")
    step("triton")
    assert not trials and "self-check: off" in info.report()
    monkeypatch.delenv("PYFACT_SELF_CHECK")
    assert self_check.is_on() == (GPU == "cuda")
    monkeypatch.setenv("PYFACT_SELF_CHECK", "no")
    with pytest.raises(ValueError, match="PYFACT_SELF_CHECK must be 0 or 1"):
        step("triton")


def test_info_shows_the_result(spoil, few_rows):
    spoil("dense_weight_kernel")
    inputs = {name: t.to(GPU) for name, t in fact_inputs("tt", (1,), 16, 16, 16, 4).items()}
    with pytest.raises(pyfact.BackendUnavailable):
        ops.tt_weight(inputs["weight"], inputs["u"], inputs["core"], inputs["v"], backend="triton")
    with warnings.catch_warnings(action="error"):
        assert "triton is not available: dense_weight_kernel failed the self-check" in info.report()
    start_afresh()
    report = info.report()
    assert "self-check: FAILED in an earlier run; dense_weight_kernel" in report
    assert "self-check: passed for 4 variants" in report


@pytest.mark.parametrize(
    "method, field, factor, passes",
    [("linear", 0, 1.001, True), ("linear", 0, 1.01, False), ("linear_backward", "up", 1.001, False)],
)
@pytest.mark.slow_unless(field=["up"])
def test_only_a_product_in_int8_may_be_off_by_its_flips(method, field, factor, passes, monkeypatch, few_rows):
    right = getattr(Reference, method)

    @functools.wraps(right)
    def off(*arguments):
        found = right(*arguments)
        return found._replace(up=found.up * factor) if field == "up" else (found[0] * factor, found[1])

    monkeypatch.setattr(Reference, method, off)
    monkeypatch.setattr(trial, "FEW_VALUES", 0)
    monkeypatch.setattr(launch_all, "Triton", lambda variant: self_check.Checked(Triton(variant)))
    with DEVICE, warnings.catch_warnings(action="ignore"), contextlib.suppress(pyfact.BackendUnavailable):
        launch_all.fact("fp32", "o", 4, d=16, int8=True)
    assert (self_check.failure_on(DEVICE) is None) == passes


def test_a_single_sum_near_zero_is_no_failure(monkeypatch, few_rows):
    """Rank 1 has a core's gradient of one number, whose relative error has no bound."""
    backward = Reference.linear_backward
    noise = iter([1.0, *[0.0] * trial.MORE_DRAWS])

    @functools.wraps(backward)
    def unlucky(self, call, *arguments):
        grads = backward(self, call, *arguments)
        return grads._replace(core=grads.core * (1 + next(noise) * 1.2 * trial.TOLERANCE[torch.float32]))

    monkeypatch.setattr(Reference, "linear_backward", unlucky)
    compare(ops.tt_linear, oracle.fact_linear, fact_inputs("tt", (4,), 16, 16, 16, 1), "triton")
    assert next(noise, "all drawn") == "all drawn"
