"""Training steps, their replays and their capture."""

import re
from unittest.mock import patch

import pytest
import torch

import pyfact
from pyfact import FacTConfig, UniAdapterConfig
from pyfact.calls.linear import LinearCall
from pyfact.executor import run
from pyfact.weights import rotated
from tests import zoo
from tests.cuda.mocked import models
from tests.oracle import ROOT
from tools import nullgpu
from tools.nullgpu import launches

FACT = FacTConfig(rank=4, dropout=0.1)
ADAPTER = UniAdapterConfig(16)
CONFIGS = {"tt": FACT, "tucker": FacTConfig("tucker", 4), "lora": FacTConfig("lora", 4), "uniadapter": ADAPTER}
each_config = pytest.mark.parametrize("config", CONFIGS.values(), ids=CONFIGS)


def adapted(name, config, device="cuda", dtype=torch.bfloat16):
    return pyfact.apply(models.build(name).to(device, dtype), config).train()


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("config", [FACT, ADAPTER], ids=["tt", "uniadapter"])
@pytest.mark.parametrize("name", ["vit", "dinov2_swiglu", "clip", "bert", "timm_vit_scaled", "llama", "gemma2"])
def test_a_step_is_fused_and_its_replay_launches_the_same(name, config, autocast, launched):
    model = adapted(name, config, dtype=torch.float32 if autocast else torch.bfloat16)
    steps = []
    with torch.autocast("cuda", torch.bfloat16, enabled=autocast):
        assert set(models.outcomes(name, model)) == {"triton"}
        for _ in ("plain", "recorded", "replayed"):
            launched.clear()
            models.step(name, model)
            steps.append(list(launched))
    assert steps[0] and steps[0] == steps[1] == steps[2]


@each_config
def test_a_model_on_the_second_device_launches_there(config, launched):
    model = adapted("vit", config, "cuda:1")
    for _ in range(3):
        models.step("vit", model)
    assert {launch.device for launch in launched} == {1}
    assert torch.cuda.current_device() == 0


def test_the_driver_gets_the_arguments_that_the_compiled_kernels_declare():
    layer = pyfact.nn.FacTLinear(32, 32, device="cuda", dtype=torch.bfloat16, config=FACT)
    x = torch.zeros(80, 32, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    with launches.checked() as launched, torch.cuda.stream(torch.cuda.Stream()):
        for _ in ("plain", "recorded", "replayed"):
            layer(x).sum().backward()
    assert {"project", "gradients"} <= models.kernels(launched)


@pytest.mark.parametrize("name, config", [("vit", FACT), ("vit", ADAPTER), ("llama", CONFIGS["lora"])])
def test_a_step_in_int8_runs_no_other_frozen_product(name, config, launched):
    model = pyfact.apply(pyfact.quantize(models.build(name)).to("cuda", torch.bfloat16), config).train()
    assert set(models.outcomes(name, model)) == {"triton"}
    steps = []
    with patch.object(rotated, "rotate", None):  # neither the twin nor a dequantisation
        for _ in ("plain", "recorded", "replayed"):
            launched.clear()
            models.step(name, model)
            steps.append(list(launched))
    assert "int8_gemm" in models.kernels(steps[0]) and steps[0] == steps[1] == steps[2]


def test_the_driver_gets_the_arguments_of_the_kernels_in_int8():
    weight = rotated.encode(torch.zeros(32, 32, device="cuda"))
    x = torch.zeros(80, 32, device="cuda", dtype=torch.bfloat16, requires_grad=True)

    def step():
        run(LinearCall(x, (weight,), (None,), x.dtype, x.dtype), "triton")[0].sum().backward()

    with launches.checked() as launched:
        capture(step)
    assert models.kernels(launched) == {"project", "int8_gemm"}


def capture(step):
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(torch.cuda.CUDAGraph(), stream=stream):
        step()


@each_config
def test_a_step_never_waits_and_is_captured_whole(config, launched):
    model = adapted("vit", config)
    pixels = zoo.inputs()[0].to("cuda", torch.bfloat16)

    def step():
        model(pixels).logits.sum().backward()

    step()
    waits = nullgpu.count("waits")
    step()
    assert nullgpu.count("waits") == waits
    uncaptured = nullgpu.count("uncaptured")
    capture(step)
    assert launched and nullgpu.count("uncaptured") == uncaptured


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_a_language_models_loss_is_fused_and_captured(name, dtype, launched):
    model = adapted(name, FACT, dtype=torch.float32)
    ids = zoo.inputs()[1].cuda()

    @torch.autocast("cuda", torch.bfloat16 if dtype == torch.float32 else dtype, enabled=dtype != torch.float32)
    def step():
        model(ids, labels=ids, use_cache=False).loss.backward()

    for _ in ("plain", "recorded", "replayed"):
        launched.clear()
        step()
        assert {"tally_slice", "scores"} <= models.kernels(launched)
    uncaptured = nullgpu.count("uncaptured")
    capture(step)
    assert nullgpu.count("uncaptured") == uncaptured


def test_the_mock_notices_a_wait_and_work_outside_a_capture():
    x = torch.ones(2, device="cuda")
    waits = nullgpu.count("waits")
    x.sum().item()
    assert nullgpu.count("waits") > waits

    def on_another_stream():
        with torch.cuda.stream(torch.cuda.default_stream()):
            x.add_(1)

    uncaptured = nullgpu.count("uncaptured")
    capture(on_another_stream)
    assert nullgpu.count("uncaptured") == uncaptured + 1


def test_the_manuals_loop_replays_a_graph(launched):
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "gpu.md").read_text("utf-8"), re.DOTALL)
    batch = zoo.inputs()[0], torch.arange(3)
    replays = nullgpu.count("graph_launches")
    exec(code, {"model": adapted("vit", FACT, dtype=torch.float32), "loader": [batch] * 4})
    assert nullgpu.count("graph_launches") == replays + 3
    assert "gradients" in models.kernels(launched)


def test_use_backend_holds_in_a_recomputation_on_the_devices_thread(launched):
    model = adapted("timm_vit", FACT)
    model.set_grad_checkpointing(True)
    with pyfact.use_backend("reference"):
        models.step("timm_vit", model)
    assert not launched
