"""A block keeps its description between steps, and drops it when anything that it read has changed."""

import copy

import pytest
import torch
from torch import nn

import pyfact
from pyfact import FacTConfig, UniAdapterConfig
from pyfact.models.blocks.run import BlockRun
from tests import architectures, zoo

DROPPING = FacTConfig(rank=2, dropout=0.2)


@pytest.fixture
def described(monkeypatch):
    """A note for each time that a block is described."""
    seen, describe = [], BlockRun.__call__
    monkeypatch.setattr(BlockRun, "__call__", lambda *args: (seen.append(1), describe(*args))[1])
    return seen


def step(model, run=zoo.run, seed=0):
    torch.manual_seed(seed)
    output = run(model)
    return output.detach(), {name: grad for name, grad in zoo.gradients(model, output).items() if grad is not None}


def warmed(model, run=zoo.run):
    for seed in (5, 6):
        step(model, run, seed)
    return model


def assert_as_if_new(model, run=zoo.run):
    """A copy has kept nothing."""
    fresh = copy.deepcopy(model)
    torch.testing.assert_close(step(model, run), step(fresh, run), rtol=0, atol=0)


@pytest.mark.parametrize(
    "name, config",
    [
        ("vit", DROPPING),
        ("dinov2_swiglu", FacTConfig("tucker", 2)),
        ("bert", FacTConfig("lora", 2, dropout=0.2)),
        ("timm_vit_scaled", FacTConfig("matrix_batch", 2)),
        ("blip_vqa", UniAdapterConfig(2, bias=True, kv_rank=2)),
        ("swin", DROPPING),
        ("llama", DROPPING),
        ("gemma2", UniAdapterConfig(2)),
        ("gpt2", DROPPING),
    ],
)
@pytest.mark.parametrize("casts", [False, True])
def test_the_third_step_describes_nothing_and_gives_the_same(name, config, casts, described):
    source = zoo if name in zoo.BUILDERS else architectures

    def run(model):
        with torch.autocast("cpu", enabled=casts):
            return zoo.run(model) if source is zoo else architectures.run(name, model)

    model = warmed(source.adapted(name, config).train(), run)
    zoo.randomize(model, seed=3)
    described.clear()
    actual = step(model, run)
    assert not described
    torch.testing.assert_close(actual, step(copy.deepcopy(model), run), rtol=0, atol=0)
    assert described


def first(model):
    return model.blocks[0]


CHANGES = {
    "eval": lambda model: model.eval(),
    "a norm's eps": lambda model: setattr(first(model).norm2, "eps", 0.5),
    "a dropout rate": lambda model: setattr(first(model).mlp.drop2, "p", 0.3),
    "the adapter's rate": lambda model: setattr(model.pyfact.dropout, "p", 0.0),
    "the attention's dropout": lambda model: setattr(first(model).attn.attn_drop, "p", 0.3),
    "the activation's kind": lambda model: setattr(first(model).mlp.act, "approximate", "tanh"),
    "a new activation": lambda model: setattr(first(model).mlp, "act", nn.ReLU()),
    "a new bias": lambda model: setattr(first(model).mlp.fc1, "bias", nn.Parameter(torch.randn(128), False)),
    "new data": lambda model: setattr(first(model).mlp.fc1.bias, "data", torch.randn(128)),
    "no bias": lambda model: setattr(first(model).mlp.fc1, "bias", None),
    "a new factor": lambda model: setattr(model.pyfact.vision.stage0, "u", nn.Parameter(torch.randn(32, 2))),
    "a frozen factor": lambda model: model.pyfact.vision.stage0.u.requires_grad_(False),
    "an unfrozen norm": lambda model: first(model).norm1.requires_grad_(),
    "an unfrozen weight": lambda model: first(model).attn.proj.requires_grad_(),
    "a cast": lambda model: model.double(),
    "a hook": lambda model: first(model).mlp.fc1.register_forward_hook(lambda _, x, y: 2 * y),
    "a forward": lambda model: setattr(first(model).mlp.act, "forward", torch.tanh),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_counts_at_once(change):
    model = warmed(zoo.adapted("timm_vit", DROPPING).train())
    CHANGES[change](model)
    for _ in range(3):
        assert_as_if_new(model)


def test_a_patched_class_counts_at_once(monkeypatch):
    model = warmed(zoo.adapted("timm_vit", DROPPING))
    monkeypatch.setattr(type(first(model).mlp.act), "forward", lambda self, x: x.tanh())
    assert_as_if_new(model)


def test_another_mask_batch_or_back_end_counts_at_once(launches):
    model, (_, ids, mask) = warmed(zoo.adapted("bert", DROPPING)), zoo.inputs()
    assert_as_if_new(model, lambda own: own(ids, mask.flip(0)).logits)
    assert_as_if_new(model, lambda own: zoo.run(own, batch=2))
    launches.clear()
    with pyfact.use_backend("reference"):
        step(model)
    assert set(launches) == {"reference"}


def test_swapped_tensors_count_at_once():
    model, pixels = warmed(zoo.adapted("timm_vit", FacTConfig(rank=2))), zoo.inputs()[0]
    other = zoo.adapted("timm_vit", FacTConfig(rank=2), seed=4)
    for _ in range(3):
        assert torch.equal(torch.func.functional_call(model, dict(other.named_parameters()), pixels), other(pixels))
