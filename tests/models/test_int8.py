"""A backbone in int8, against float layers that take their frozen product from `rotated`."""

import copy
import functools
import gc
import io
import pickle
import weakref

import pytest
import torch
import transformers as hf
from safetensors.torch import load, save
from torch import nn

import pyfact
from benchmarks.accuracy import gradients
from pyfact import FacTConfig, UniAdapterConfig
from pyfact.calls import linear
from pyfact.formats import FORMATS
from pyfact.models import massive
from pyfact.models.discovery.family import find_blocks
from pyfact.nn.frozen import is_linear, stored_weight
from pyfact.weights import rotated
from pyfact.weights.int8 import Int8Weight
from tests import architectures, zoo
from tests.oracle import assert_near

pytestmark = pytest.mark.filterwarnings("error::UserWarning:pyfact", "error::UserWarning:tests")
TT = FacTConfig(rank=4, scale=1.0)  # the search for a scale dequantises a block
# DoRA dequantises each weight once for its norms, and has its own tests.
CONFIGS = {name: FacTConfig(name, 4, scale=1.0) for name in FORMATS if name != "dora"}
CONFIGS["uniadapter"] = UniAdapterConfig(4, scale=1.0)
ROUNDING = 0.05  # of a tiny model's output, for weights and activations in int8


def build(name):
    return (architectures if name in architectures.ALL else zoo).build(name)


def runner(name):
    return functools.partial(architectures.run, name) if name in architectures.ALL else zoo.run


def adapt(model, config=TT):
    torch.manual_seed(1)
    return zoo.randomize(pyfact.apply(model, config))


def block_linears(model):
    return [layer for block in find_blocks(model) for layer in block.module.modules() if is_linear(layer)]


def in_int8(model):
    return [name for name, parameter in model.named_parameters() if isinstance(parameter, Int8Weight)]


def by_hand(name):
    """Each linear of the blocks has a weight of zeros, and gains the product in int8 in a hook."""
    model = build(name).double()
    for layer in block_linears(model):
        weight = rotated.encode(layer.weight.T if isinstance(layer, hf.Conv1D) else layer.weight)
        layer.register_forward_hook(lambda _, args, y, weight=weight: y + rotated.product(args[0], weight))
        layer.weight.data.zero_()
    for path, norm in list(model.named_modules()):
        if path.endswith("layernorm") and name == "llama":  # its own is in fp32, which can tip a rounding
            model.set_submodule(path, nn.RMSNorm(32, norm.variance_epsilon))
            model.get_submodule(path).weight = norm.weight
    return model


@pytest.fixture
def never_dequantised(monkeypatch):
    def fail(*_):
        pytest.fail("a weight was dequantised")

    monkeypatch.setattr(Int8Weight, "dequantize", fail)
    monkeypatch.setattr(linear, "decoded", fail)


@pytest.mark.slow_unless(name=["vit"], method=["tt", "uniadapter"])
@pytest.mark.slow_unless(name=["llama", "gpt2"], method=["lora"])
@pytest.mark.parametrize(
    ("name", "method"),
    [("vit", method) for method in CONFIGS]
    + [(name, "lora") for name in ("llama", "gpt2", "t5", "swin", "sam")]
    + [("blip_vqa", "uniadapter")],
)
def test_outputs_and_gradients(name, method, never_dequantised):
    run, expected = runner(name), adapt(by_hand(name), CONFIGS[method])
    wanted = run(expected)
    wanted_gradients = zoo.gradients(expected, wanted)
    before = adapt(pyfact.quantize(build(name).double()), CONFIGS[method])
    after = pyfact.quantize(adapt(build(name).double(), CONFIGS[method]))
    for model in (before, after, after, after):  # the third run is a recorded one
        assert all(isinstance(stored_weight(layer), Int8Weight) for layer in block_linears(model))
        with pyfact.use_backend("reference"):
            output = run(model)
            assert_near(output, wanted, 1e-6)
            zoo.assert_same_gradients(zoo.gradients(model, output), wanted_gradients, 1e-5)


@pytest.mark.parametrize("name", ["vit", "gpt2"])
def test_it_multiplies_in_int8_without_an_update(name, never_dequantised, launches):
    run, wanted = runner(name), runner(name)(by_hand(name))
    model = pyfact.quantize(build(name).double())
    with pyfact.use_backend("reference"):
        assert_near(run(model), wanted, 1e-6)
        assert launches == ["reference"] * len(block_linears(model))
        adapt(model, FacTConfig(rank=4, scale=1.0, roles=("q",)))
        with pyfact.disable_adapter(model):
            assert_near(run(model), wanted, 1e-6)
        assert_near(run(pyfact.remove_adapter(model)), wanted, 1e-6)


def test_only_the_blocks_are_quantised_and_the_rest_trains_again_after_the_adapter():
    model = adapt(build("distilbert"))
    assert pyfact.quantize(model) is model
    assert len(in_int8(model)) == 12 and all(".layer." in name for name in in_int8(model))
    pyfact.remove_adapter(model)
    assert [name for name, parameter in model.named_parameters() if not parameter.requires_grad] == in_int8(model)


class Translator(nn.Module):
    """Its attentions are torch's, with masks, and with keys of their own."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.inner = nn.Transformer(32, 2, 2, 2, 80, 0.0, "gelu", batch_first=True)
        self.inner.encoder.use_nested_tensor = False  # it would zero the padding

    def forward(self, x):
        mask = nn.Transformer.generate_square_subsequent_mask(3)
        return self.inner(x, x[:, :3], tgt_mask=mask, src_key_padding_mask=torch.arange(5).expand(2, 5) > 3)


@pytest.mark.slow_if(name=["torchvision_vit"])
@pytest.mark.parametrize("name", ["timm_beit", "torchvision_vit", "translator"])
def test_a_parent_that_reads_the_weight(name, never_dequantised, monkeypatch):
    """With no activation rounded, the product in int8 is that of the rounded weight."""
    x = torch.randn(2, 5, 32).double()
    run = (lambda model: model(x)) if name == "translator" else runner(name)
    plain = (zoo.redraw(Translator()) if name == "translator" else build(name)).double()
    model = pyfact.quantize(copy.deepcopy(plain))
    for layer in block_linears(plain):
        stored_weight(layer).data = rotated.decode(*rotated.encode(stored_weight(layer)), torch.float64)
    monkeypatch.setattr(rotated, "round_rows", lambda rows: (rows, torch.ones_like(rows[..., :1])))
    with pyfact.use_backend("reference"):
        with torch.no_grad():
            assert_near(run(model), run(plain), 1e-10)
        wanted, output = run(adapt(plain)), run(adapt(model))
        assert_near(output, wanted, 1e-10)
        zoo.assert_same_gradients(zoo.gradients(model, output), zoo.gradients(plain, wanted), 1e-8)


@pytest.mark.parametrize("is_transposed", [False, True])
def test_any_other_function_gets_the_matrix(is_transposed):
    matrix = torch.randn(70, 130)
    weight = Int8Weight.of(matrix, is_transposed)
    rounded = weight.dequantize()
    assert_near(rounded, matrix, 0.02)
    positions = torch.tensor([0, 129, 130, 5000, 9099])
    for function in (lambda w: w[3:9] * 2, lambda w: w.T.sum(0), lambda w: w.take(positions), lambda w: w @ matrix.T):
        assert_near(function(weight), function(rounded), 0.02 if is_transposed else 1e-5)
    assert_near(weight.T.take(positions), rounded.T.take(positions), 1e-5)


@pytest.mark.parametrize(
    "change",
    [
        lambda w: w.requires_grad_(),
        lambda w: setattr(w, "requires_grad", True),
        lambda w: w.data.mul_(2),
        lambda w: w.__setitem__(0, 1.0),
        lambda w: setattr(w, "data", torch.ones(4, 4)),
        lambda w: torch._foreach_add_([w], 1.0),
    ],
)
def test_a_weight_refuses_to_train_or_change(change):
    with pytest.raises(RuntimeError, match="neither train nor be changed"):
        change(nn.Parameter(Int8Weight.of(torch.randn(4, 4)), requires_grad=False))


@pytest.mark.parametrize("name", ["vit", "gpt2"])
def test_copies_casts_and_state_dicts(name):
    run, model = runner(name), pyfact.quantize(adapt(build(name)))
    wanted = run(model)
    for copied in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert in_int8(copied) == in_int8(model) and torch.equal(run(copied), wanted)
        assert stored_weight(block_linears(copied)[0]).integers is not stored_weight(block_linears(model)[0]).integers
    weight = stored_weight(block_linears(copied.bfloat16())[0])
    assert (weight.dtype, weight.integers.dtype, weight.scales.dtype) == (torch.bfloat16, torch.int8, torch.float32)
    assert_near(run(copied).float(), wanted, ROUNDING)
    assert stored_weight(block_linears(copied.to("meta"))[0]).integers.is_meta

    file = io.BytesIO()
    torch.save(model.state_dict(), file)
    states = [torch.load(io.BytesIO(file.getvalue()), weights_only=True)]
    states.append(load(save({key: tensor.clone() for key, tensor in model.state_dict().items()})))
    for state, assign in zip(states, (False, True), strict=True):
        other = pyfact.quantize(adapt(zoo.redraw(build(name), 5)))
        other.load_state_dict(state, assign=assign)
        assert in_int8(other) == in_int8(model) and torch.equal(run(other), wanted)
    with pytest.raises(RuntimeError, match="size mismatch"):
        build(name).load_state_dict(states[0], strict=False)
    other = pyfact.quantize(adapt(zoo.redraw(build(name), 5)))
    other.load_state_dict(adapt(build(name)).state_dict())
    assert torch.equal(run(other), wanted)


def test_writing_back_what_was_read_rounds_nothing():
    weight = Int8Weight.of(torch.randn(70, 130).bfloat16())
    integers = weight.integers.clone()
    weight.copy_(weight.flatten().view_as(weight))
    assert torch.equal(weight.integers, integers)


def test_each_float_weight_is_freed_as_it_goes(monkeypatch):
    model = adapt(build("vit"))
    for _ in range(3):  # so that its blocks have kept runs
        zoo.run(model)
    floats = [weakref.ref(layer.weight) for layer in block_linears(model)]
    alive, encode = [], rotated.encode
    monkeypatch.setattr(rotated, "encode", lambda w: (alive.append(sum(r() is not None for r in floats)), encode(w))[1])
    gc.collect()
    pyfact.quantize(model)
    assert alive == list(range(12, 0, -1)) and not any(reference() is not None for reference in floats)


def test_the_weights_take_half_of_bf16():
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = hf.ViTModel(hf.ViTConfig(**sizes, **zoo.IMAGE)).bfloat16()

    def size():
        return sum(t.nbytes for layer in block_linears(model) for t in layer.state_dict().values())

    before = size()
    pyfact.quantize(model)
    assert size() <= 0.52 * before


@pytest.mark.parametrize("name", ["vit", "gpt2"])
def test_an_adapter_is_the_same_on_either_backbone(name, tmp_path):
    run, plain, quantised = runner(name), adapt(build(name)), pyfact.quantize(adapt(build(name)))
    pyfact.save_adapter(plain, tmp_path / "plain")
    pyfact.save_adapter(quantised, tmp_path / "int8")
    files = [next((tmp_path / folder).glob("*.safetensors")).read_bytes() for folder in ("plain", "int8")]
    assert files[0] == files[1]
    assert torch.equal(run(pyfact.load_adapter(build(name), tmp_path / "int8")), run(plain))
    assert torch.equal(run(pyfact.load_adapter(pyfact.quantize(build(name)), tmp_path / "plain")), run(quantised))
    other = build(name)
    for layer in block_linears(other):
        layer.weight.data = layer.weight.flip(0)
    with pytest.raises(pyfact.AdapterError, match="weights differ"):
        pyfact.load_adapter(other, tmp_path / "int8")
    with pytest.raises(pyfact.AdapterError, match="weights differ"):
        pyfact.load_adapter(pyfact.quantize(other), tmp_path / "plain")


def test_a_weight_that_trains_stays_in_floats_and_loads_onto_int8(tmp_path):
    model = adapt(build("vit"))
    layer = block_linears(model)[0]
    layer.weight.requires_grad_()
    zoo.run(model)
    layer.weight.data *= 2
    with pytest.warns(UserWarning, match="stay in floats.*it trains"):
        pyfact.quantize(model)
    assert len(in_int8(model)) == 11
    with pyfact.use_backend("reference"):
        wanted = zoo.run(model)
        assert not any(part.is_dequantised for block in zoo.explain(model).blocks for part in block.parts)
        pyfact.save_adapter(model, tmp_path)
        other = pyfact.quantize(build("vit"))
        plain = zoo.run(other)
        assert_near(zoo.run(pyfact.load_adapter(other, tmp_path)), wanted, 1e-6)
        assert_near(zoo.run(pyfact.remove_adapter(other)), plain, 1e-6)
    assert len(in_int8(other)) == 12


def test_what_the_checkpoint_lacks_stays_in_floats_and_is_saved(tmp_path):
    build("vit").save_pretrained(tmp_path / "base")
    deeper = functools.partial(hf.ViTForImageClassification.from_pretrained, tmp_path / "base", num_hidden_layers=3)
    with pytest.warns(UserWarning, match="stay in floats.*not the checkpoint's"):
        model = adapt(pyfact.quantize(deeper()))
    assert len(in_int8(model)) == 12
    pyfact.save_adapter(model, tmp_path / "adapter")
    with pytest.warns(UserWarning, match="not the checkpoint's"):
        other = pyfact.quantize(pyfact.load_adapter(deeper(), tmp_path / "adapter"))
    assert torch.equal(zoo.run(other), zoo.run(model))


def test_ties():
    model = build("llama")
    first, second = (layer.mlp for layer in model.model.layers)
    second.up_proj.weight = first.up_proj.weight
    model.spare = first.down_proj.weight
    with pytest.warns(UserWarning, match=r"layers.0.mlp.down_proj.weight \(it is tied to spare\)"):
        pyfact.quantize(model)
    assert second.up_proj.weight is first.up_proj.weight and isinstance(first.up_proj.weight, Int8Weight)
    assert model.spare is first.down_proj.weight


def test_a_second_call_changes_nothing():
    model = pyfact.quantize(build("vit"))
    weights = list(model.parameters())
    pyfact.quantize(model)
    assert all(old is new for old, new in zip(weights, model.parameters(), strict=True))


def _with_nan(weight):
    return weight.detach().index_fill(0, torch.tensor([1]), torch.nan)


def _by_torchao(weight):
    quantization = pytest.importorskip("torchao.quantization")
    layer = nn.Linear(*weight.shape[::-1])
    quantization.quantize_(layer, quantization.Int8WeightOnlyConfig())
    return layer.weight


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (_with_nan, "holds NaN"),
        (lambda weight: weight.to("meta"), "meta device"),
        (lambda weight: weight.to(torch.float8_e4m3fn), "already quantised"),
        (_by_torchao, "already quantised.*torchao"),
    ],
)
def test_a_refusal_names_the_weight_and_changes_nothing(spoil, message):
    model = build("llama").requires_grad_(False)
    last = block_linears(model)[-1]
    last.weight = nn.Parameter(spoil(last.weight), requires_grad=False)
    with pytest.raises(ValueError, match=f"layers.1.mlp.down_proj.weight.*{message}"):
        pyfact.quantize(model)
    assert not in_int8(model)


def test_merging_and_saving_the_whole_model(tmp_path):
    model = pyfact.quantize(build("vit"))
    with pytest.raises(ValueError, match="save the model before pyfact.quantize"):
        model.save_pretrained(tmp_path / "alone")
    model.save_pretrained(tmp_path / "given", state_dict=model.state_dict())
    with pytest.raises(RuntimeError):
        type(model).from_pretrained(tmp_path / "given")
    wanted = zoo.run(adapt(model))
    with pytest.raises(ValueError, match="plain copy of the backbone"):
        pyfact.merge(model)
    model.save_pretrained(tmp_path / "adapted")
    with pytest.raises((OSError, ValueError), match="load_adapter"):
        type(model).from_pretrained(tmp_path / "adapted")
    pyfact.export_lora(model, tmp_path / "lora")
    for folder in ("adapted", "lora"):
        assert_near(zoo.run(pyfact.load_adapter(build("vit"), tmp_path / folder)), wanted, ROUNDING)


@pytest.mark.parametrize("fuses", [True, False])
def test_explain_says_what_is_multiplied_in_int8(fuses):
    model = pyfact.quantize(adapt(build("vit"), FacTConfig(rank=4, roles=("q",), fuse_blocks=fuses)))
    with pyfact.use_backend("reference"):
        report = zoo.explain(model)
    parts = [part for part in report.blocks[0].parts if part.codec == "int8"]
    assert len(parts) == 6 and not any(part.is_dequantised for part in parts)
    assert "multiplied in int8" in str(report) and "dequantised" not in str(report)


def deep_llama(massive_layers=()):
    """In these layers, one neuron fires for the first of the tokens that `quantize` tries."""
    torch.manual_seed(0)
    model = hf.LlamaForCausalLM(hf.LlamaConfig(**architectures.GROUPED | {"num_hidden_layers": 8}))
    embedding = model.get_input_embeddings().weight.data
    embedding[:, 0] = 0
    embedding[len(embedding) // (massive.TOKENS + 2), 0] = 10
    for strength, index in enumerate(massive_layers, 1):
        mlp = model.model.layers[index].mlp
        mlp.gate_proj.weight.data[0, 0] = mlp.up_proj.weight.data[0, 0] = strength
        mlp.down_proj.weight.data[:, 0] = 0
    return model


def in_floats(model):
    linears = [name for name, _ in model.named_parameters() if name.endswith("_proj.weight")]
    return [name for name in linears if name not in in_int8(model)]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("adapted", [False, True])
def test_the_linears_of_massive_activations_stay_in_floats(adapted):
    model = deep_llama([2]).train()
    model = pyfact.apply(model, TT) if adapted else model
    state = torch.get_rng_state()
    pyfact.quantize(pyfact.quantize(model))
    assert in_floats(model) == ["model.layers.2.mlp.down_proj.weight"]
    assert torch.equal(state, torch.get_rng_state()) and all(module.training for module in model.modules())
    report = pyfact.explain(model if adapted else pyfact.apply(model, TT), **architectures.inputs("llama"))
    assert all(block.fused for block in report.blocks)


def test_the_most_massive_takes_the_room_that_there_is():
    kept = in_floats(pyfact.quantize(deep_llama(range(8))))
    assert kept == ["model.layers.7.mlp.down_proj.weight"]


def test_a_state_dict_brings_its_own_choice_of_them():
    source, target = (adapt(pyfact.quantize(deep_llama([index]))).eval() for index in (2, 5))
    run = runner("llama")
    for _ in range(3):  # so that its calls are recorded
        run(target)
    target.load_state_dict(source.state_dict())
    assert in_floats(target) == in_floats(source) and torch.equal(run(target), run(source))


def test_a_tower_that_needs_more_than_tokens_is_named(monkeypatch):
    model = deep_llama([2])
    monkeypatch.setattr(model.model, "forward", lambda input_ids, picture: None)
    with pytest.warns(UserWarning, match="LlamaModel does not run on tokens alone .*picture"):
        assert not in_floats(pyfact.quantize(model))


@pytest.mark.pretrained
def test_the_gradient_of_a_pretrained_language_model():
    cosines = gradients.cosines(gradients.TRIALS["SmolLM2-135M, TT"])
    assert min(cosines.values()) >= 0.99, cosines
