"""How a new adapter's factors are drawn."""

import pytest
import torch
import transformers

import pyfact


@pytest.fixture(scope="module")
def vit_base():
    with torch.device("meta"):
        return transformers.ViTModel(transformers.ViTConfig(), add_pooling_layer=False)


def factors_of(model, config):
    """Each kind of factor, over all layers."""
    model = pyfact.apply(model.to_empty(device="cpu"), config)
    kinds = {}
    for name, parameter in model.pyfact.named_parameters():
        kinds.setdefault("down core" if name.endswith("down.core") else name.split(".")[-1], []).append(parameter)
    pyfact.remove_adapter(model)
    return {kind: torch.cat([tensor.detach().flatten() for tensor in tensors]) for kind, tensors in kinds.items()}


@pytest.mark.parametrize(
    ("format", "rank", "bounds"),
    [
        ("tt", 8, {"u": 0.0361, "core": 0.354, "down core": 0.177, "v": 0}),
        ("tucker", 32, {"u": 0.0361, "core": 0.0541, "p": 0.185, "v": 0}),
    ],
)
def test_the_authors_start_has_the_bounds_of_their_code_on_vit_base(vit_base, format, rank, bounds):
    factors = factors_of(vit_base, pyfact.FacTConfig(format, rank, init="authors"))
    assert {kind: values.abs().max().item() for kind, values in factors.items()} == pytest.approx(bounds, rel=0.01)
