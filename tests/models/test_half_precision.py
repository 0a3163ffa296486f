"""Whatever trains is fp32, and the model computes in its own dtype all the same."""

import copy
import pickle

import pytest
import torch

import pyfact
from pyfact import FacTConfig
from tests import architectures, zoo
from tests.oracle import assert_near

TT = FacTConfig(rank=2)


def dtypes(model, trains):
    return {p.dtype for p in model.parameters() if p.requires_grad == trains and p.dim() > 1}


@pytest.mark.parametrize("casts_first", [True, False])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", ["vit", "bert"])
def test_every_entry_of_a_head_learns_at_a_small_rate(name, dtype, casts_first):
    model = zoo.build(name)
    model = pyfact.apply(model.to(dtype), TT) if casts_first else pyfact.apply(model, TT).to(dtype)
    assert (dtypes(model, True), dtypes(model, False)) == ({torch.float32}, {dtype})
    start = model.classifier.weight.detach().clone()
    optimiser = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 2e-5, weight_decay=0)
    for _ in range(3):
        logits = zoo.run(model)
        logits.float().sin().sum().backward()
        optimiser.step()
        optimiser.zero_grad()
    assert logits.dtype == dtype and logits.isfinite().all()
    assert (model.classifier.weight != start).all()


UNFROZEN = {
    "biases": lambda path: path.endswith("bias"),
    "norms": lambda path: "norm" in path.lower(),
    "embeddings": lambda path: "embed" in path or "cls_token" in path,
    "a block": lambda path: ".0." in path,
}


@pytest.mark.parametrize("chosen", UNFROZEN)
@pytest.mark.parametrize("name", ["vit", "timm_vit", "bert", "qwen3"])
def test_what_the_user_unfreezes(name, chosen):
    source = architectures if name == "qwen3" else zoo

    def run(model):
        return architectures.run(name, model) if name == "qwen3" else zoo.run(model)

    model = source.adapted(name, TT).bfloat16()
    exact, plain = copy.deepcopy(model).double(), run(source.build(name).bfloat16())
    for own in (model, exact):
        for path, parameter in list(own.named_parameters()):
            parameter.requires_grad_(parameter.requires_grad or UNFROZEN[chosen](path))
    assert {p.dtype for p in model.parameters() if p.requires_grad} == {torch.float32}
    output, expected = run(model), run(exact)
    assert output.dtype == torch.bfloat16
    assert_near(output, expected, 0.05)
    grads = (zoo.gradients(*pair).values() for pair in ((model, output), (exact, expected)))
    assert_near(*(torch.cat([grad.flatten() for grad in own]) for own in grads), 0.08)
    assert torch.equal(run(pyfact.remove_adapter(model)), plain)
    assert {p.dtype for p in model.parameters()} == {torch.bfloat16}


def test_copies_casts_and_a_round_trip_lose_nothing(tmp_path):
    model = zoo.trained("vit", TT)
    head = model.classifier.weight.detach().clone()
    expected = zoo.run(model.bfloat16())
    pyfact.save_adapter(model, tmp_path)
    loaded = pyfact.load_adapter(zoo.build("vit").bfloat16(), tmp_path)
    for twin in (loaded, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(zoo.run(twin), expected) and torch.equal(twin.classifier.weight, head)
        assert zoo.run(twin.float()).dtype == torch.float32 and zoo.run(model).dtype == torch.bfloat16
    with pyfact.disable_adapter(model):
        assert torch.equal(zoo.run(model), zoo.run(zoo.build("vit").bfloat16()))


@pytest.mark.slow
def test_a_half_precision_model_compiles_whole():
    model = zoo.trained("vit", TT).bfloat16()
    assert_near(zoo.run(torch.compile(model, fullgraph=True, backend="aot_eager")), zoo.run(model), 0.02)
