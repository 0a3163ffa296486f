"""A kernel from the Hub stands for its class's arithmetic. A user's patch does not."""

from types import MethodType

import pytest
import torch

import pyfact
from pyfact import FacTConfig, UniAdapterConfig
from tests import zoo
from tests.cuda.mocked import models

pytest.importorskip("kernels")
FACT = FacTConfig(rank=4)


def with_hub_kernels(name, config, folder):
    model = pyfact.apply(models.pretrained(name, folder, dtype=torch.bfloat16, use_kernels=True), config)
    model.cuda().train()
    assert any("_kernel_repo" in vars(module) for module in model.modules())
    return model


@pytest.mark.parametrize("config", [FACT, UniAdapterConfig(16)], ids=["tt", "uniadapter"])
@pytest.mark.parametrize("name", ["vit", "clip", "blip_vqa", "llama"])
def test_they_do_not_stop_fusion_in_either_mode(name, config, launched, tmp_path):
    model = with_hub_kernels(name, config, tmp_path)
    assert set(models.outcomes(name, model)) == {"triton"}
    assert set(models.outcomes(name, model.eval())) == {"triton"}


@pytest.mark.parametrize("as_method", [False, True])
def test_a_patch_over_one_does(as_method, launched, tmp_path):
    def forward(self, x):
        return x

    model = with_hub_kernels("llama", FACT, tmp_path)
    norm = model.model.layers[0].input_layernorm
    norm.forward = MethodType(forward, norm) if as_method else torch.tanh
    assert models.outcomes("llama", model) == ["input_layernorm has a forward of its own", "triton"]


def test_nor_do_they_stop_it_in_a_pool(launched, tmp_path):
    pyfact.save_adapter(zoo.adapted("vit", FACT), tmp_path / "adapter")
    model = models.pretrained("vit", tmp_path, device_map="cuda", use_kernels=True)
    pool = pyfact.AdapterPool(model)
    pool.load("a", tmp_path / "adapter", check_base=False)
    assert any("_kernel_repo" in vars(module) for module in model.modules())
    assert pool.why_unfused(zoo.inputs()[0].cuda(), adapter_names=["a", None, "a"]) == {}


@pytest.mark.parametrize("name", ["vit", "llama"])
def test_nor_under_the_compiler(name, launched, tmp_path):
    graphs = []

    def note(graph, _):
        graphs.append(graph.print_readable(False))
        return graph

    model = with_hub_kernels(name, FACT, tmp_path)
    block = pyfact.models.discovery.family.find_blocks(model)[0].module
    block.compile(backend=note, fullgraph=True)
    models.step(name, model)
    assert "pyfact.forward" in graphs[0] and "gelu(" not in graphs[0] and "rsqrt" not in graphs[0]
