"""Which kernels run, and how."""

import json
import subprocess
import sys

import pytest
import torch
import transformers as hf

from benchmarks import gpu
from pyfact import ops
from pyfact.backends.triton import multiply
from pyfact.backends.triton.tune import tune
from pyfact.kernels import primitives, tuning
from pyfact.kernels.launch import route
from pyfact.kernels.tiles import MULTIPROCESSORS, Tiles
from tests import oracle
from tests.oracle import GPU, ROOT, compare, fact_inputs


@pytest.fixture
def tables(tmp_path, monkeypatch):
    monkeypatch.setenv("PYFACT_TUNED", str(tmp_path))
    monkeypatch.setattr(tuning, "COMMITTED", tmp_path / "none")
    tuning.stored_table.cache_clear()
    yield tmp_path
    tuning.stored_table.cache_clear()


@pytest.mark.slow
def test_triton_takes_the_stored_winner(tables, kernels_launched):
    def tiles_used(rows, name="triton"):
        kernels_launched.clear()
        compare(ops.tt_linear, oracle.fact_linear, fact_inputs("tt", (rows,), 32, 32, 32, 8), name, torch.bfloat16)
        return [(given["BLOCK_M"], given["num_warps"]) for kernel, given in kernels_launched if kernel == "gemm"]

    assert tiles_used(20) == tiles_used(20) == tiles_used(20) == []  # the last is a replay, which a new table must end
    turns = iter(range(1000, 0, -1))  # each candidate is timed as faster than the one before
    lines = list(tune(torch.device(GPU), tables, [32], [20], [16], timer=lambda work: 2.0 ** next(turns)))
    (table,) = map(tuning.read_table, tables.glob("*.json"))
    (winner,) = {(tiles.m, tiles.warps) for tiles in table.values()}
    assert len(lines) == len(table) == 8
    assert tiles_used(20) == tiles_used(31) == tiles_used(3) == tiles_used(200) == [winner, winner]
    assert tiles_used(300) == tiles_used(20, "triton:cublas") == []


def test_the_nearest_measured_shape_decides():
    def shape(rows, rank, inner=768):
        return tuning.Shape.of(torch.bfloat16, rows, inner, 768, rank, backward=False)

    small, large = Tiles(64, 128, 64, 4, 3), Tiles(128, 128, 64, 8, 3)
    table = {shape(1576, 16): small, shape(12608, 16): large, shape(12608, 128): None}
    found = [
        tuning.look_up(table, shape(197 * batch, rank)) for batch, rank in ((16, 8), (32, 16), (128, 32), (64, 64))
    ]
    assert found == [small, large, large, None] and tuning.look_up(table, shape(1576, 16, inner=384)) is None


def test_a_damaged_table_is_named(tables):
    (tables / "some-gpu.json").write_text("[]")
    with pytest.raises(ValueError, match="some-gpu.json is not a tuning table"):
        tuning.stored_table("some-gpu.json")


def test_triton_follows_torchs_matmul_precision():
    assert primitives.dot_precision(torch.float32) == "ieee"
    torch.set_float32_matmul_precision("high")
    try:
        assert primitives.dot_precision(torch.float32) == "tf32"
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.skipif(GPU == "cuda", reason="it counts in Triton's interpreter")
@pytest.mark.slow
def test_a_vit_b_step_on_triton_stays_within_its_launches_and_bytes():
    from benchmarks import host, tally

    steps = host.vit_steps(hf.ViTConfig(), 16, 64, torch.bfloat16)
    frozen, ours = tally.tally(steps["floor"]), tally.tally(steps["pyfact"])
    assert len(frozen) < len(ours) <= 400
    assert sum(launch.bytes for launch in ours) <= 1.2 * sum(launch.bytes for launch in frozen)


def test_triton_fills_an_h100_at_batch_16(monkeypatch):
    from tools import launch_all

    launches = []
    monkeypatch.setattr(route, "send", launches.append)
    monkeypatch.setattr(multiply, "packing_is_cheaper", lambda product: False)  # packing would add programs
    monkeypatch.setattr(torch.Tensor, "addmm_", lambda *_: None)
    for layer in ("qkv", "o", "up", "down"):
        launch_all.fact("bf16", layer, 16, rows=16 * 197)
    assert len(launches) == 16 and min(launch.programs for launch in launches) >= MULTIPROCESSORS


def test_many_terms_reach_a_shared_factor():
    """18 blocks, where `sum_terms` takes 16 terms at a time."""
    compare(ops.tt_linear, oracle.fact_linear, fact_inputs("tt", (3,), 36, 2, 2, 2), "triton")


def test_one_token_is_one_launch_on_triton(kernels_launched):
    inputs = {name: t.to(GPU) for name, t in fact_inputs("tt", (1,), 64, 32, 32, 8).items()}
    oracle.assert_near(ops.tt_linear(**inputs, backend="triton"), oracle.fact_linear(**inputs), 5e-6)
    assert [kernel for kernel, _ in kernels_launched] == ["few_rows"]


@pytest.mark.compiles
def test_make_gpu_rehearsal(tmp_path):
    command = [sys.executable, "-m", "benchmarks.gpu", "--rehearse", "--out", tmp_path]
    command += ["--parts", "proof", "first", "tune"]  # one of each kind; all of them take minutes
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == 0, done.stdout + done.stderr
    assert len(tuning.read_table(tmp_path / "kernels" / "tuned" / "interpreter.json")) == 8
    (results,) = (tmp_path / "benchmarks" / "results").iterdir()
    assert next(iter(json.loads(results.read_bytes())["cases"])) == "first-look"
    assert [line for line in done.stdout.splitlines() if line.startswith("== ")][:2] == ["== proof", "== first"]


def test_a_part_that_fails_does_not_end_make_gpu(tmp_path, monkeypatch):
    failing = [sys.executable, "-c", "raise RuntimeError('out of memory')"]
    monkeypatch.setattr(gpu, "command_for", lambda part, *_: failing if part == "tune" else [sys.executable, "-V"])
    assert gpu.run_parts(["tune", "steps"], tmp_path, rehearse=True) == ["tune"]
    assert "out of memory" in (tmp_path / "logs" / "tune.log").read_text()
    assert "Python" in (tmp_path / "logs" / "steps.log").read_text()


@pytest.mark.gpu
@pytest.mark.parametrize("strategy", ["triton:fused", "triton:cublas"])
def test_more_than_two_billion_elements(strategy):
    if torch.cuda.mem_get_info()[0] < 30 * 2**30:
        pytest.skip("needs 30 GiB of free GPU memory")
    inputs = {name: t.cuda().bfloat16() for name, t in fact_inputs("tt", (5,), 256, 256, 256, 8).items()}
    x = torch.zeros(2**23 + 5, 256, dtype=torch.bfloat16, device="cuda")
    x[-5:] = inputs["x"]
    y = ops.tt_linear(**inputs | {"x": x.requires_grad_(), "v": inputs["v"].requires_grad_()}, backend=strategy)
    dx, dv = torch.autograd.grad(y[-5:].sum(), [x, inputs["v"]])
    exact = {name: t.detach().double().requires_grad_() for name, t in inputs.items()}
    expected = oracle.fact_linear(**exact)
    wanted = expected, *torch.autograd.grad(expected.sum(), [exact["x"], exact["v"]])
    for actual, value in zip((y[-5:], dx[-5:], dv), wanted, strict=True):
        oracle.assert_near(actual, value, oracle.TOLERANCE[torch.bfloat16])


@pytest.mark.gpu
def test_the_launch_follows_the_tensor():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    inputs = {name: t.to("cuda:1") for name, t in fact_inputs("tt", (50,), 64, 32, 32, 8).items()}
    with torch.cuda.device(0):
        y = ops.tt_linear(**inputs, backend="triton")
    oracle.assert_near(y, oracle.fact_linear(**inputs), 1e-5)
