"""Models that `device_map` spreads over two devices. What all layers share stays on one."""

import pytest
import torch

import pyfact
from pyfact import FacTConfig, UniAdapterConfig
from pyfact.models.discovery.family import find_blocks
from tests.cuda.mocked import models

accelerate = pytest.importorskip("accelerate")
FORMATS = ["tt", "tucker", "matrix_batch", "lora"]


def placing(model, *on_second):
    """A `device_map` with these modules on the second device."""
    places = dict.fromkeys(on_second, 1)
    for path, _ in [*model.named_modules(), *model.named_parameters()]:
        is_placed = any(f"{path}.".startswith(f"{placed}.") for placed in places)
        holds_one = any(placed.startswith(f"{path}.") for placed in on_second)
        if path and not (is_placed or holds_one):
            places[path] = 0
    return places


def second_blocks(model):
    return [block.path for block in find_blocks(model) if block.layer == 1]


def spread(name, folder, *on_second):
    plain = models.build(name)
    places = placing(plain, *(on_second or second_blocks(plain)))
    return models.pretrained(name, folder, device_map=places, dtype=torch.bfloat16)


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("name", ["llama", "vit"])
def test_fact_trains_and_merges(name, kind, launched, tmp_path):
    model = pyfact.apply(spread(name, tmp_path), FacTConfig(kind, 4)).train()
    assert {factor.device.index for factor in model.pyfact.parameters()} == {0, 1}
    models.step(name, model)
    for layer, binding in model.pyfact.bindings.items():
        assert binding.merged(layer.weight).device == layer.weight.device


@pytest.mark.parametrize("config", [FacTConfig(rank=4), FacTConfig("tucker", 4), UniAdapterConfig(16)])
@pytest.mark.parametrize("name", ["llama", "vit"])
def test_an_adapted_model_that_is_then_spread_trains_fused(name, config, launched):
    model = pyfact.apply(models.build(name).bfloat16(), config).train()
    accelerate.dispatch_model(model, placing(model, *second_blocks(model)))
    assert models.outcomes(name, model) == ["triton", "triton"]
    models.step(name, model)
    assert {launch.device for launch in launched} == {0, 1}


@pytest.mark.parametrize("config", [FacTConfig(rank=4), FacTConfig("tucker", 4), UniAdapterConfig(16)])
@pytest.mark.parametrize("name", ["llama", "vit"])
def test_a_spread_model_that_is_then_adapted_trains_fused(name, config, launched, tmp_path):
    model = pyfact.apply(spread(name, tmp_path), config).train()
    assert models.outcomes(name, model) == ["triton", "triton"]
    models.step(name, model)
    assert {launch.device for launch in launched} == {0, 1}
    launched.clear()
    models.run(name, pyfact.remove_adapter(model))
    assert not launched


def test_towers_on_two_devices_share_a_uniadapter(launched, tmp_path):
    model = pyfact.apply(spread("clip", tmp_path, "text_model"), UniAdapterConfig(16)).train()
    assert models.outcomes("clip", model) == ["triton"] * 4
    models.step("clip", model)
    assert {launch.device for launch in launched} == {0, 1}


def test_a_block_that_is_split_trains_unfused(launched, tmp_path):
    model = pyfact.apply(spread("llama", tmp_path, "model.layers.1.mlp.down_proj"), FacTConfig(rank=4)).train()
    block = model.model.layers[1]
    accelerate.hooks.add_hook_to_module(block.mlp, accelerate.hooks.AlignDevicesHook(io_same_device=True))
    first, second = models.outcomes("llama", model)
    assert first == "triton" and second != "triton"
    models.step("llama", model)
