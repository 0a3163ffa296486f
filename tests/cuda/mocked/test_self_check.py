"""The mock's kernels do nothing, so it is a card that is always wrong."""

import os
import subprocess
import sys

import pytest
import torch

import pyfact
from pyfact import FacTConfig, backends, info, ops
from pyfact.backends.triton import replay, self_check
from pyfact.backends.triton.self_check import ledger, trial
from tests import zoo
from tests.oracle import fact_inputs
from tools import nullgpu


@pytest.fixture(autouse=True)
def _checking(monkeypatch, tmp_path):
    monkeypatch.delenv("PYFACT_SELF_CHECK")
    monkeypatch.setenv("PYFACT_TUNED", str(tmp_path))
    yield
    ledger.forget()
    replay.forget()


@pytest.fixture
def trials(monkeypatch):
    """Each passes, as on a good card."""
    seen = []
    monkeypatch.setattr(trial, "_judge", lambda own, *_: seen.append(own.method))
    monkeypatch.setattr(ledger, "judge_replay", lambda recording, *_: trial.Verdict([recording.variant], None))
    return seen


def operands(rows=20):
    return {name: t.to("cuda", torch.bfloat16) for name, t in fact_inputs("tt", (rows,), 32, 32, 32, 16).items()}


def test_auto_warns_and_takes_the_reference(launched):
    model = zoo.adapted("vit", FacTConfig(rank=4)).to("cuda", torch.bfloat16).train()
    with pytest.warns(UserWarning, match="reference back end on cuda:0.*project_kernel failed the self-check"):
        zoo.run(model).sum().backward()
    launched.clear()
    zoo.run(model).sum().backward()
    assert not launched
    assert {block.backend for block in zoo.explain(model).blocks} == {"reference"}
    if torch.cuda.device_count() > 1:
        assert backends.choose("tt_linear", None, torch.device("cuda:1"), torch.bfloat16) == "triton"


def test_triton_raises():
    with pytest.raises(pyfact.BackendUnavailable, match="project_kernel failed the self-check: .* relative error"):
        ops.tt_linear(**operands(), backend="triton")


def test_info_shows_the_failure(launched):
    report = info.report().partition("cuda:0")[2]
    assert "self-check: FAILED; project_kernel" in report and "triton for" not in report


def test_a_pass_costs_later_steps_no_wait_and_no_look_up(trials, monkeypatch):
    steps = [operands(rows) for rows in (20, 20, 20, 20, 21, 22, 22, 22)]
    for inputs in steps[:3]:
        ops.tt_linear(**inputs)
    monkeypatch.setattr(self_check, "variant_of", None)
    waits = nullgpu.count("waits")
    for inputs in steps[3:]:
        ops.tt_linear(**inputs)
    assert (trials, nullgpu.count("waits")) == (["linear"], waits)


def test_a_replay_on_another_alignment_is_checked(trials):
    inputs = operands()
    for _ in range(4):
        ops.tt_linear(**inputs)
    ops.tt_linear(**inputs | {"x": inputs["x"].new_empty(1 + 20 * 32)[1:].view(20, 32)})
    assert trials == ["linear", "linear"]


@pytest.mark.parametrize("backend, outcome", [("auto", "gets the slower reference"), ("triton", "captured unchecked")])
def test_nothing_is_checked_inside_a_capture(backend, outcome, trials, launched):
    inputs = operands()
    with pytest.warns(UserWarning, match=f"project_kernel .* {outcome}"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        for _ in range(3):
            ops.tt_linear(**inputs, backend=backend)
    assert not trials
    ops.tt_linear(**inputs, backend=backend)
    assert trials == ["linear"]


WITHOUT_A_COMPILER = """
import pytest, torch, pyfact
from pyfact import info, ops

frames, text = torch.zeros(1, 2, 3, 8, device="cuda"), torch.zeros(1, 8, device="cuda")
with pytest.warns(UserWarning, match="reference back end on cuda:0.*needs a C compiler"):
    ops.pfa(frames, text)
with pytest.raises(pyfact.BackendUnavailable, match="needs a C compiler"):
    ops.pfa(frames, text, backend="triton")
assert "triton is not available: Triton cannot build its launcher" in info.report()
assert "triton for" not in info.report()
"""


def test_without_a_c_compiler(tmp_path):
    environment = {name: value for name, value in os.environ.items() if name != "CC"}
    environment |= {"PATH": str(tmp_path), "TRITON_CACHE_DIR": str(tmp_path), "PYFACT_SELF_CHECK": "0"}
    done = subprocess.run([sys.executable, "-c", WITHOUT_A_COMPILER], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
