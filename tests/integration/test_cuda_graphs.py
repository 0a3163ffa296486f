"""A whole step can be captured: it reads no value on the host, and each replay drops other entries."""

import copy
import re

import pytest
import torch

import pyfact
from pyfact import FacTConfig, UniAdapterConfig
from tests import zoo
from tests.oracle import GPU, ROOT, assert_near

CONFIGS = [FacTConfig(kind, 4, dropout=0.3) for kind in ("tt", "tucker", "matrix_batch")] + [UniAdapterConfig(16)]
interpreted = pytest.mark.skipif(GPU == "cuda", reason="a real capture checks this")


@interpreted
@pytest.mark.parametrize("config", CONFIGS)
@pytest.mark.parametrize("name", ["vit", "dinov2_swiglu", "timm_vit_scaled"])
def test_a_step_on_triton_needs_no_value_on_the_host(name, config):
    from benchmarks.tally import tally

    model = zoo.adapted(name, config).train()
    with pyfact.use_backend("triton"):
        launches = {launch.name for launch in tally(lambda: zoo.run(model).sum().backward())}
    assert "project" in launches and ("rand" in launches) == isinstance(config, FacTConfig)


@interpreted
def test_the_tally_notices_a_value_read_on_the_host():
    from benchmarks.tally import tally

    for work in (lambda: torch.ones(2).sum().item(), lambda: torch.ones(2).nonzero()):
        with pytest.raises((RuntimeError, NotImplementedError)):
            tally(work)


@pytest.mark.gpu
@pytest.mark.parametrize("config", CONFIGS)
def test_a_replay_on_triton_equals_a_step(config):
    model, pixels = zoo.adapted("vit", config).to("cuda", torch.bfloat16).train(), zoo.inputs()[0].cuda().bfloat16()

    def step():
        with pyfact.use_backend("triton"):
            return torch.autograd.grad(model(pixels).logits.sum(), list(model.pyfact.parameters()))

    with torch.cuda.stream(torch.cuda.Stream()):
        step()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = step()
    pixels.normal_()
    torch.manual_seed(1)
    graph.replay()
    torch.manual_seed(1)
    for actual, expected in zip(captured, step(), strict=True):
        assert_near(actual, expected, 1e-3)
    first = copy.deepcopy(captured)
    graph.replay()
    assert all(map(torch.equal, first, captured)) == isinstance(config, UniAdapterConfig)


@pytest.mark.gpu
def test_the_manuals_loop_learns():
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "gpu.md").read_text("utf-8"), re.DOTALL)
    model, batch = zoo.adapted("vit", CONFIGS[0]).cuda().train(), (zoo.inputs()[0], torch.arange(3))
    before = model(batch[0].cuda(), labels=batch[1].cuda()).loss.item()
    exec(code, names := {"model": model, "loader": [batch] * 200})
    assert names["loss"].item() < before / 2
