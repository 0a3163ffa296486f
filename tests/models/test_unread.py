"""What is not computed or not saved, because nobody would read it."""

import pytest
import torch
import transformers as hf

import pyfact
from pyfact import FacTConfig, UniAdapterConfig
from tests import zoo
from tests.oracle import assert_near

FACT = FacTConfig(rank=4)


def saved_bytes(model, call):
    storages = {}

    def note(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        output = call(model)
    assert output is not None
    weights = {p.untyped_storage().data_ptr() for p in model.parameters()}
    return sum(size for address, size in storages.items() if address not in weights)


@pytest.mark.parametrize("config", [FacTConfig(rank=16, dropout=0.1), UniAdapterConfig(512)])
def test_vit_b_saves_about_what_the_frozen_model_does(config):
    model = hf.ViTModel(hf.ViTConfig(num_hidden_layers=2), add_pooling_layer=False).train().requires_grad_(False)
    pixels = torch.randn(1, 3, 224, 224)
    hook = model.embeddings.register_forward_hook(lambda _, args, output: output.requires_grad_())
    floor = saved_bytes(model, lambda model: model(pixels))
    hook.remove()
    pyfact.apply(model, config)
    assert 0 < saved_bytes(model, lambda model: model(pixels)) <= 1.05 * floor
    with torch.no_grad():
        assert saved_bytes(model, lambda model: model(pixels)) == 0


def test_a_tower_without_an_adapter_saves_nothing():
    model, (pixels, ids, _) = zoo.adapted("clip", FacTConfig(towers=("text",))).train(), zoo.inputs()
    assert saved_bytes(model, lambda model: model.vision_model(pixels)) == 0
    assert saved_bytes(model, lambda model: model.text_model(ids)) > 0


@pytest.fixture
def linears(monkeypatch):
    """The rows of each linear that the reference runs forward, and whether each backward one gives dx."""
    from pyfact.backends.reference import Reference

    seen, forward, backward = {"rows": [], "dx": []}, Reference.linear, Reference.linear_backward

    def noting_rows(self, call, save):
        seen["rows"].append(call.x.shape[1])
        return forward(self, call, save)

    def noting_dx(self, *args):
        seen["dx"].append(args[-1].x)
        return backward(self, *args)

    def step(model, call=zoo.run):
        seen["rows"].clear(), seen["dx"].clear()
        with pyfact.use_backend("reference"):
            call(model).sum().backward()
        return seen

    monkeypatch.setattr(Reference, "linear", noting_rows)
    monkeypatch.setattr(Reference, "linear_backward", noting_dx)
    return step


@pytest.mark.parametrize("name, tokens, read", [("vit", 5, 1), ("deit", 6, 2), ("bert", 6, 1), ("dinov2", 5, 5)])
def test_the_last_block_computes_the_tokens_that_the_head_reads(name, tokens, read, linears):
    assert linears(zoo.adapted(name, FACT))["rows"] == [tokens] * 5 + [read] * 3


@pytest.mark.parametrize("watched", ["vit", "vit.layernorm", "vit.layers.1"])
def test_a_hook_sees_every_token(watched, linears):
    model, shapes = zoo.adapted("vit", FACT), []
    model.get_submodule(watched).register_forward_hook(
        lambda _, args, output: shapes.append(getattr(output, "last_hidden_state", output).shape[1])
    )
    assert linears(model)["rows"] == [5] * 8 and shapes == [5]


def test_the_backbone_alone_and_hidden_states_have_every_token():
    model, pixels = zoo.adapted("vit", FACT), zoo.inputs()[0]
    assert model.vit(pixels).last_hidden_state.shape[1] == 5
    assert [states.shape[1] for states in model(pixels, output_hidden_states=True).hidden_states] == [5] * 3


def test_the_first_block_gives_an_input_gradient_only_if_it_is_read(linears):
    model, pixels = zoo.adapted("vit", FACT).train(), zoo.inputs()[0].requires_grad_()
    assert linears(model)["dx"] == [True] * 7 + [False]
    assert linears(model, lambda model: model(pixels).logits)["dx"] == [True] * 8
    with zoo.unfused():
        assert_near(pixels.grad, torch.autograd.grad(model(pixels).logits.sum(), pixels)[0], 1e-5)


def test_a_saliency_hook_on_the_embeddings_gets_its_gradient():
    model, seen = zoo.adapted("vit", FACT).train(), []
    model.vit.embeddings.register_forward_hook(lambda _, args, output: seen.append(output.requires_grad_()))
    (fused,) = torch.autograd.grad(zoo.run(model).sum(), seen[0])
    with zoo.unfused():
        assert_near(fused, torch.autograd.grad(zoo.run(model).sum(), seen[1])[0], 1e-5)
