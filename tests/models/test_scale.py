"""The scale that an adapter takes when its config names none."""

import pytest
import torch
import transformers as hf

import pyfact
from pyfact import FacTConfig
from tests import zoo

PIXELS = torch.linspace(-1, 1, 2 * 3 * 16 * 16).view(2, 3, 16, 16)


def vit(magnitude, width=64):
    """Each weight of its linears is this far from zero."""
    torch.manual_seed(0)
    sizes = {"hidden_size": width, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = hf.ViTForImageClassification(hf.ViTConfig(image_size=16, patch_size=8, **sizes)).eval()
    for layer in model.vit.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.weight.data = magnitude * layer.weight.sign()
    return model


def scale_of(model, config=None):
    return pyfact.apply(model, config or FacTConfig()).pyfact.config.scale


@pytest.mark.parametrize(
    ("magnitude", "width", "config", "scale"),
    [
        (0.02, 64, FacTConfig(), 1),
        (0.0, 64, FacTConfig(), 1),
        (0.22, 64, FacTConfig(), 5),
        (0.22, 256, FacTConfig(), 10),
        (0.05, 1536, FacTConfig(), 4),
        (0.22, 64, FacTConfig(rank=2), 5),
        (0.22, 64, FacTConfig(rank=32), 2.5),
        (0.22, 64, FacTConfig("tucker", 32), 2.5),
        (0.22, 64, FacTConfig(rank=32, scale=1), 1),
        (0.22, 64, FacTConfig(rank=32, init="authors"), 1),
        (0.22, 64, FacTConfig("lora", 32), 1),
        (0.22, 64, FacTConfig("matrix_batch", 32), 1),
    ],
)
def test_the_scale_follows_the_weights_and_the_rank(magnitude, width, config, scale):
    assert scale_of(vit(magnitude, width), config) == scale


def test_the_smallest_weight_decides_unless_it_is_zero():
    model = vit(0.22)
    first, second, *_ = (layer for layer in model.vit.modules() if isinstance(layer, torch.nn.Linear))
    first.weight.data /= 2
    second.weight.data *= 0
    assert scale_of(model) == 2


@pytest.mark.parametrize("copy", [lambda model: model.bfloat16(), pyfact.quantize])
def test_a_cast_or_quantised_backbone_takes_the_same(copy):
    assert scale_of(copy(vit(0.22))) == 5


def test_what_a_layer_with_another_forward_stores_is_not_read():
    model = vit(22.0)
    for layer in model.vit.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.forward = lambda x, layer=layer: torch.nn.Linear.forward(layer, x) / 100
    assert scale_of(model) == 1


def test_a_process_without_the_weights_refuses_to_guess(monkeypatch):
    assert scale_of(vit(0.22).to("meta")) == 1
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 2)
    with pytest.raises(ValueError, match="give FacTConfig a scale"):
        scale_of(vit(0.22).to("meta"))
    assert scale_of(vit(0.22).to("meta"), FacTConfig(scale=3)) == 3


@pytest.fixture
def saved(tmp_path):
    """The outputs of two adapters that differ in their scale alone, by their folders."""
    outputs = {}
    for scale in (1, None):
        model = zoo.randomize(pyfact.apply(vit(0.22), FacTConfig(scale=scale)))
        pyfact.save_adapter(model, tmp_path / str(scale))
        outputs[tmp_path / str(scale)] = model(PIXELS).logits
    assert not torch.allclose(*outputs.values(), atol=1e-2)
    return outputs


def test_a_load_brings_its_scale_and_keeps_the_optimisers_tensors(saved):
    model = pyfact.apply(vit(0.22), FacTConfig())
    tensors = list(map(id, model.parameters()))
    for folder, expected in saved.items():
        for _ in range(3):  # a block keeps its description from its second call on
            model(PIXELS)
        pyfact.load_adapter(model, folder)
        assert list(map(id, model.parameters())) == tensors
        torch.testing.assert_close(model(PIXELS).logits, expected)
        pyfact.save_adapter(model, folder / "again")
        torch.testing.assert_close(pyfact.load_adapter(vit(0.22), folder / "again")(PIXELS).logits, expected)


def test_a_pool_keeps_each_adapters_scale(saved):
    pool = pyfact.AdapterPool(vit(0.22))
    for folder in saved:
        pool.load(folder.name, folder)
    for folder, expected in saved.items():
        torch.testing.assert_close(pool(PIXELS, adapter_names=[folder.name] * 2).logits, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.pretrained
@pytest.mark.parametrize(("name", "scale"), [("facebook/dinov2-small", 1), ("HuggingFaceTB/SmolLM2-135M-Instruct", 9)])
def test_the_scales_of_pretrained_backbones(name, scale):
    assert scale_of(hf.AutoModel.from_pretrained(name)) == scale
