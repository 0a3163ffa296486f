"""`format="dora"` is PEFT's `use_dora=True`."""

import copy

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn

import pyfact
from pyfact import FacTConfig
from pyfact.nn import FacTLinear
from tests import architectures, oracle, zoo
from tests.architectures import adapted, build, run
from tests.oracle import TOLERANCE, assert_near

DORA = FacTConfig("dora", 4, scale=0.5)
PEFTS_NAMES = {"a": "lora_A", "b": "lora_B", "magnitude": "lora_magnitude_vector"}


def by_hand(x, weight, bias, a, b, magnitude):
    merged = weight + DORA.scale * b @ a
    return F.linear(x, merged * (magnitude / merged.detach().norm(dim=1))[:, None], bias)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("backend", oracle.BACKENDS)
def test_a_layer(backend, dtype):
    device = oracle.device_for(backend)
    layer = FacTLinear(24, 40, config=DORA).to(device, dtype)
    for factor in layer.slot.parameters():
        factor.data += 0.2 * torch.randn_like(factor)
    x = torch.randn(5, 7, 24, device=device, dtype=dtype, requires_grad=True)
    exact = {name: t.detach().double().requires_grad_() for name, t in [("x", x), *layer.slot.named_parameters()]}
    with pyfact.use_backend(backend):
        y = layer(x)
    expected = by_hand(weight=layer.weight.double(), bias=layer.bias.double(), **exact)
    upstream = torch.randn_like(y)
    y.backward(upstream)
    expected.backward(upstream.double())
    assert_near(y, expected, TOLERANCE[dtype])
    for name, tensor in [("x", x), *layer.slot.named_parameters()]:
        assert_near(tensor.grad, exact[name].grad, TOLERANCE[dtype], name)
    assert_near(F.linear(x, layer.merged_weight(), layer.bias), expected, TOLERANCE[dtype])


def test_a_row_of_zeros_stays_finite_and_learns():
    linear = nn.Linear(8, 4)
    linear.weight.data[1] = 0
    layer, x = FacTLinear.from_linear(linear, DORA), torch.randn(3, 8)
    assert_near(layer(x), linear(x), TOLERANCE[torch.float32])
    layer(x).sum().backward()
    assert layer.slot.b.grad[1].all() and all(factor.grad.isfinite().all() for factor in layer.slot.parameters())


@pytest.mark.parametrize("name", ["llama", "gpt2", "phi3", "distilbert"])
def test_a_new_adapter_starts_and_trains_as_pefts(name):
    peft = pytest.importorskip("peft")
    model = pyfact.apply(build(name), FacTConfig("dora", 4, scale=0.5, head=[]))
    assert_near(run(name, model), run(name, build(name)), TOLERANCE[torch.float32])
    paths = {own.key: own.path for own in model.pyfact.placements}
    options = peft.LoraConfig(r=4, lora_alpha=2, use_dora=True, target_modules=list(paths.values()))
    options.fan_in_fan_out = name == "gpt2"
    theirs = peft.get_peft_model(build(name).double(), options).eval()
    twins = {}
    for key, factor in model.pyfact.named_parameters():
        owner, _, kind = key.rpartition(".")
        twins[key] = theirs.get_parameter(f"base_model.model.{paths[owner]}.{PEFTS_NAMES[kind]}.default.weight")
        if kind == "magnitude":
            assert_near(factor, twins[key], TOLERANCE[torch.float32])
    for key, factor in zoo.randomize(model).pyfact.named_parameters():
        twins[key].data.copy_(factor)
    logits, expected = run(name, model), run(name, theirs)
    assert_near(logits, expected, 2e-5)
    zoo.gradients(theirs, expected)
    zoo.assert_same_gradients(zoo.gradients(model, logits), {f"pyfact.{key}": own.grad for key, own in twins.items()})


@pytest.mark.slow_if(name=["timm_beit", "t5"])
@pytest.mark.parametrize(
    "name, roles", [("llama", None), ("gpt2", None), ("phi3", ["k", "up"]), ("timm_beit", None), ("t5", None)]
)
def test_disable_save_load_export_and_merge(name, roles, tmp_path):
    peft = pytest.importorskip("peft")
    model = adapted(name, FacTConfig("dora", 4, scale=0.5, roles=roles))
    expected = run(name, model)
    with pyfact.disable_adapter(model):
        assert torch.equal(run(name, model), run(name, build(name).requires_grad_(False)))
    pyfact.save_adapter(model, tmp_path / "ours")
    assert torch.equal(run(name, pyfact.load_adapter(build(name), tmp_path / "ours")), expected)
    pyfact.export_lora(model, tmp_path / "peft")
    assert_near(run(name, peft.PeftModel.from_pretrained(build(name), tmp_path / "peft")), expected, 2e-5)
    assert_near(run(name, pyfact.merge(model)), expected, 2e-5)


@pytest.mark.parametrize("name", ["vit", "torchvision_vit"])
def test_a_fused_classifier_is_the_unfused_one(name):
    fused, unfused = (zoo.adapted(name, FacTConfig("dora", 4, fuse_blocks=fuses)) for fuses in (True, False))
    assert_near(zoo.run(fused), zoo.run(unfused), 2e-5)
    zoo.assert_same_gradients(*(zoo.gradients(model, zoo.run(model)) for model in (fused, unfused)))


def test_torchs_own_attention_merges_and_has_no_export(tmp_path):
    model = zoo.adapted("torchvision_vit", DORA)
    with pytest.raises(ValueError, match="PEFT has no DoRA for encoder.layers.encoder_layer_0.self_attention"):
        pyfact.export_lora(model, tmp_path)
    expected = zoo.run(model)
    assert_near(zoo.run(pyfact.merge(model)), expected, 2e-5)


def test_decoding_and_steps_see_the_magnitudes_of_the_moment():
    model, ids = adapted("llama", DORA), architectures.inputs("llama")["input_ids"]
    for seed in (2, 3, 4):  # the third step repeats the calls that the second has recorded
        merged = pyfact.merge(copy.deepcopy(zoo.randomize(model, seed)))
        assert_near(run("llama", model), run("llama", merged), 2e-5)
        with torch.no_grad():
            assert_near(model(ids[:1, :1]).logits, merged(ids[:1, :1]).logits, 2e-5)


def test_explain_names_what_leaves_the_block():
    report = pyfact.explain(adapted("llama", DORA), **architectures.inputs("llama"))
    assert all(block.fused for block in report.blocks)
    assert "the magnitudes on torch: DoRA scales" in str(report)


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_int8_takes_the_norms_of_the_rounded_weights(name):
    model = adapted(name, DORA)
    expected = run(name, model)
    assert_near(run(name, pyfact.quantize(model)), expected, 0.1)
    assert_near(
        run(name, pyfact.apply(pyfact.quantize(build(name)), DORA)), run(name, pyfact.quantize(build(name))), 1e-5
    )


def test_int8_keeps_its_norms_until_the_weight_changes(monkeypatch):
    layer = pyfact.quantize(adapted("llama", DORA)).model.layers[1].self_attn.q_proj
    x = torch.randn(5, layer.in_features)
    layer(x)
    with torch.no_grad():
        layer.weight.copy_(3 * layer.weight.flip(0))
    factors = {name: factor.double() for name, factor in layer.binding.adapted[0].tensors().items()}
    expected = by_hand(x.double(), layer.weight.dequantize().double(), None, **factors)
    assert_near(layer(x), expected, 0.02)
    monkeypatch.delattr("pyfact.weights.rotated.decode")
    assert_near(layer(x), expected, 0.02)


def test_four_bits_give_pefts_result(tmp_path):
    peft = pytest.importorskip("peft")
    pytest.importorskip("bitsandbytes")
    build("llama").save_pretrained(tmp_path / "base")

    def small():
        options = hf.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
        return hf.AutoModelForCausalLM.from_pretrained(tmp_path / "base", quantization_config=options).train()

    model = zoo.randomize(pyfact.apply(small(), DORA))
    pyfact.export_lora(model, tmp_path / "peft")
    theirs = peft.PeftModel.from_pretrained(small(), tmp_path / "peft").train()
    assert_near(run("llama", model), run("llama", theirs), 1e-4)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_with_dropout(reentrant):
    def gradients(checkpoints):
        model = adapted("llama", FacTConfig("dora", 4, dropout=0.2)).train()
        if checkpoints:
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        torch.manual_seed(0)
        return zoo.gradients(model, model(**architectures.inputs("llama"), use_cache=False).logits)

    zoo.assert_same_gradients(gradients(True), gradients(False))


@pytest.mark.slow
def test_compiled():
    model = adapted("llama", FacTConfig("dora", 4, roles=["v", "down"]))
    expected = zoo.gradients(model, run("llama", model))
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    zoo.assert_same_gradients(zoo.gradients(compiled, run("llama", compiled)), expected)
