"""torchao and bitsandbytes, against a dense model that holds the same rounded weights."""

import gc
import weakref

import pytest
import torch
import transformers as hf

import pyfact
from pyfact import FacTConfig, UniAdapterConfig
from pyfact.calls import linear
from tests import architectures, zoo
from tests.architectures import run
from tests.oracle import assert_near

pytestmark = pytest.mark.filterwarnings("error::UserWarning:pyfact", "error::UserWarning:tests")
KINDS = ["torchao int8", "bitsandbytes nf4", "bitsandbytes int8"]
BITSANDBYTES = {
    "bitsandbytes nf4": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"},
    "bitsandbytes nested fp4": {"load_in_4bit": True, "bnb_4bit_use_double_quant": True},
    "bitsandbytes nf4 in bf16": {"load_in_4bit": True, "bnb_4bit_compute_dtype": torch.bfloat16},
    "bitsandbytes int8": {"load_in_8bit": True},
}
CONFIGS = {"tt": FacTConfig(rank=4), "lora": FacTConfig("lora", 4), "uniadapter": UniAdapterConfig(4, scale=1.0)}
WIDE = {"hidden_size": 64, "intermediate_size": 128, "vocab_size": 64}  # bitsandbytes rounds in runs of 64
BUILDERS = {
    "llama": lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**architectures.GROUPED | WIDE)),
    "bert": lambda: hf.BertModel(hf.BertConfig(**zoo.SIZE | zoo.TEXT | WIDE)),
    "gpt2": lambda: hf.GPT2LMHeadModel(hf.GPT2Config(n_embd=64, n_layer=2, n_head=2, **zoo.TEXT)),
    "distilbert": lambda: hf.DistilBertForSequenceClassification(
        hf.DistilBertConfig(dim=64, n_layers=2, n_heads=2, hidden_dim=128, **zoo.TEXT)
    ),
}


def build(name):
    torch.manual_seed(0)
    return zoo.redraw(BUILDERS[name]())


def quantised(name, kind, folder):
    package = pytest.importorskip(kind.split()[0])
    model = build(name)
    if kind == "torchao int8":
        package.quantization.quantize_(model, package.quantization.Int8WeightOnlyConfig())
        return model
    if kind == "torchao float8":
        package.quantization.quantize_(model, package.quantization.Float8WeightOnlyConfig())
        return model
    model.save_pretrained(folder / "base")
    config = hf.BitsAndBytesConfig(**BITSANDBYTES[kind])
    return type(model).from_pretrained(folder / "base", quantization_config=config, device_map="cpu")


def dense_copy(name, model):
    """Each weight is what its layer gives for the unit vectors, which LLM.int8 does not round."""
    dense = build(name)
    for path, layer in model.named_modules():
        if isinstance(layer, torch.nn.Linear):
            units, own = torch.eye(layer.in_features).requires_grad_(), dense.get_submodule(path)
            weight = (layer(units) - (0 if layer.bias is None else layer.bias)).detach()
            own.weight.data = weight.contiguous() if isinstance(own, hf.pytorch_utils.Conv1D) else weight.T.contiguous()
    return dense


@pytest.mark.parametrize("method", CONFIGS)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", ["llama", "distilbert"])
def test_training_saving_and_loading(name, kind, method, tmp_path):
    model = quantised(name, kind, tmp_path)
    dense = dense_copy(name, model)
    for own in (model, dense):
        torch.manual_seed(1)
        zoo.randomize(pyfact.apply(own, CONFIGS[method]))
    with torch.no_grad():  # an evaluation must not end the gradients
        run(name, model)
    outputs = run(name, model), run(name, dense)
    grads = (zoo.gradients(own, output).values() for own, output in zip((model, dense), outputs, strict=True))
    # These models call the layers of their attention, and without an update LLM.int8 rounds their inputs too.
    tolerance = 0.05 if (kind, method) == ("bitsandbytes int8", "uniadapter") else 1e-4
    assert_near(*outputs, tolerance)
    assert_near(*(torch.cat([grad.flatten() for grad in own]) for own in grads), 2 * tolerance)

    torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 1e-3).step()
    pyfact.save_adapter(model, tmp_path / "adapter")
    loaded = pyfact.load_adapter(quantised(name, kind, tmp_path), tmp_path / "adapter")
    assert not torch.equal(run(name, model), outputs[0])
    assert torch.equal(run(name, loaded), run(name, model))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_a_quantised_copy_is_the_same_backbone_and_no_other_is(name, kind, tmp_path):
    pyfact.save_adapter(zoo.randomize(pyfact.apply(build(name), CONFIGS["tt"])), tmp_path / "dense")
    model = pyfact.load_adapter(quantised(name, kind, tmp_path), tmp_path / "dense")
    pyfact.save_adapter(model, tmp_path / "rounded")
    assert_near(run(name, model), run(name, pyfact.load_adapter(build(name), tmp_path / "rounded")), 0.4)
    other = build(name)
    for path, parameter in other.named_parameters():
        if ".mlp." in path and parameter.dim() == 2:
            parameter.data = parameter.data.flip(0)
    with pytest.raises(pyfact.AdapterError, match="weights differ"):
        pyfact.load_adapter(other, tmp_path / "rounded")


@pytest.mark.parametrize("kind", KINDS)
def test_merge_refuses(kind, tmp_path):
    model = zoo.randomize(pyfact.apply(quantised("llama", kind, tmp_path), CONFIGS["tt"]))
    before = run("llama", model)
    with pytest.raises(ValueError, match=f"quantised to {kind[-1]} bits, whose rounding would lose the update"):
        pyfact.merge(model)
    assert torch.equal(run("llama", model), before)


def test_a_pool_does_not_repack_the_weights_that_it_shares(tmp_path):
    kind, inputs = "bitsandbytes nf4", architectures.inputs("llama")
    alone = zoo.randomize(pyfact.apply(quantised("llama", kind, tmp_path), CONFIGS["tt"]))
    pyfact.save_adapter(alone, tmp_path / "adapter")
    plain = quantised("llama", kind, tmp_path)
    for layer in plain.modules():
        if hasattr(layer, "support_avx512bf16_for_cpu"):
            layer.support_avx512bf16_for_cpu = True  # whatever this CPU has
    before, pool = [parameter.data.clone() for parameter in plain.parameters()], pyfact.AdapterPool(plain)
    pool.load("tt", tmp_path / "adapter")
    assert_near(pool(**inputs, adapter_names=["tt", "tt", None]).logits[:2], alone(**inputs).logits[:2], 1e-4)
    assert all(torch.equal(now.data, then) for now, then in zip(plain.parameters(), before, strict=True))


def test_the_trainer_takes_a_quantised_model(tmp_path):
    model = pyfact.apply(quantised("llama", "bitsandbytes nf4", tmp_path), CONFIGS["tt"])
    data = [{"input_ids": ids, "labels": ids} for ids in architectures.inputs("llama")["input_ids"]]
    arguments = hf.TrainingArguments(tmp_path, max_steps=6, learning_rate=0.02, use_cpu=True, logging_steps=1)
    trainer = pyfact.AdapterTrainer(model, arguments, train_dataset=data)
    trainer.train()
    assert trainer.state.log_history[5]["loss"] < 0.99 * trainer.state.log_history[0]["loss"]


def adapted_pair(name, kind, folder):
    model = quantised(name, kind, folder)
    dense = dense_copy(name, model)
    for own in (model, dense):
        torch.manual_seed(1)
        zoo.randomize(pyfact.apply(own, CONFIGS["tt"]))
    return model, dense


def output_and_gradients(model, ids):
    output = model(input_ids=ids)[0]
    return output, torch.cat([grad.flatten() for grad in zoo.gradients(model, output).values()])


@pytest.mark.parametrize(
    "kind, backend",
    [
        *[(kind, "cpp") for kind in (*KINDS, "bitsandbytes nested fp4", "torchao float8")],
        ("bitsandbytes nf4", "reference"),
        *[pytest.param(kind, "triton", marks=pytest.mark.slow) for kind in (*KINDS, "bitsandbytes nested fp4")],
    ],
)
def test_a_block_is_one_node_that_keeps_no_dequantised_weight(kind, backend, tmp_path, launches, monkeypatch):
    if backend == "triton" and torch.cuda.is_available():
        pytest.skip("the model is on the CPU")
    model, dense = adapted_pair("bert", kind, tmp_path)
    ids = zoo.inputs()[1]
    expected = output_and_gradients(dense, ids)
    decode = linear.decoded
    matrices = weakref.WeakSet()
    alive = []

    def noting(weight, dtype):
        if backend == "triton":
            gc.collect()  # its interpreter leaves a launch's arguments in a cycle
        matrix = decode(weight, dtype)
        matrices.add(matrix.untyped_storage())
        alive.append(len(matrices))
        return matrix

    monkeypatch.setattr(linear, "decoded", noting)
    with pyfact.use_backend(backend):
        for _ in range(3):  # Triton's third step is a replay
            launches.clear()
            for found, wanted in zip(output_and_gradients(model, ids), expected, strict=True):
                assert_near(found, wanted, 1e-4)
            assert launches == [backend] * 4  # two blocks, in two directions
        parts = pyfact.explain(model, input_ids=ids).blocks[0].parts
    assert max(alive) == 3  # q, k and v are one call
    assert sum(part.codec is not None and part.backend == backend for part in parts) == 6


@pytest.mark.parametrize("kind", KINDS)
def test_a_lone_linear_runs_on_the_named_back_end(kind, tmp_path, launches):
    model, dense = adapted_pair("llama", kind, tmp_path)
    layer = model.model.layers[0].self_attn.q_proj
    for tokens, grad in ((5, True), (1, False)):  # one token is multiplied by the weight's own package
        x = torch.randn(2, tokens, 64)
        with torch.set_grad_enabled(grad):
            expected = dense.model.layers[0].self_attn.q_proj(x)
            launches.clear()
            with pyfact.use_backend("cpp:portable"):
                assert_near(layer(x), expected, 1e-4 if grad or kind != "bitsandbytes int8" else 0.05)
            assert set(launches) == {"cpp:portable"}
            with pyfact.use_backend("cpp"), pytest.raises(pyfact.BackendUnavailable, match="float64"):
                layer(x.double())


@pytest.mark.parametrize("kind", KINDS)
def test_a_pool_computes_what_an_adapted_model_does(kind, tmp_path):
    alone, _ = adapted_pair("llama", kind, tmp_path)
    pyfact.save_adapter(alone, tmp_path / "adapter")
    pool = pyfact.AdapterPool(quantised("llama", kind, tmp_path))
    pool.load("tt", tmp_path / "adapter")
    inputs = architectures.inputs("llama")
    assert_near(pool(**inputs, adapter_names=["tt"] * 3).logits, alone(**inputs).logits, 1e-4)


def test_second_derivatives(tmp_path):
    def curvature(model):
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        grads = torch.autograd.grad(model(input_ids=zoo.inputs()[1])[0].sin().sum(), trained, create_graph=True)
        return torch.cat(
            [grad.flatten() for grad in torch.autograd.grad(sum(g.square().sum() for g in grads), trained)]
        )

    assert_near(*map(curvature, adapted_pair("bert", "bitsandbytes nf4", tmp_path)), 1e-3)


def test_a_layer_that_computes_otherwise_is_called_and_says_so(tmp_path):
    torchao = pytest.importorskip("torchao")
    rounding = build("bert")
    torchao.quantization.quantize_(rounding, torchao.quantization.Int8DynamicActivationInt8WeightConfig())
    narrow = quantised("bert", "bitsandbytes nf4 in bf16", tmp_path)
    for model, words in ((rounding, "rounds or scales its input"), (narrow, "set to multiply in torch.bfloat16")):
        report = pyfact.explain(pyfact.apply(model, CONFIGS["tt"]), input_ids=zoo.inputs()[1])
        parts = {part.name: part for part in report.blocks[0].parts}
        assert parts["output.dense"].backend == "torch" and words in parts["output.dense"].reason
        assert parts["the update of output.dense"].backend == "cpp"
        assert words in str(report)


def test_the_private_names_of_bitsandbytes(tmp_path):
    from pyfact.compat import bitsandbytes as library

    layer = quantised("bert", "bitsandbytes nested fp4", tmp_path).encoder.layer[0].output.dense
    assert library.is_its_linear(layer) and library.REPACKS in vars(layer)
    assert library.compute_dtype(layer) == torch.float32
    state = library.four_bits(layer.weight)
    assert (state.shape, state.table, state.run, state.run_of_scales) == ((64, 128), "fp4", 64, 256)
    own = pytest.importorskip("bitsandbytes").functional.dequantize_4bit(layer.weight.data, layer.weight.quant_state)
    assert torch.equal(library.from_four_bits(layer.weight.data, state, torch.float32), own)

    layer = quantised("bert", "bitsandbytes nf4", tmp_path).encoder.layer[0].output.dense.eval()
    setattr(layer, library.REPACKS, True)
    layer(torch.zeros(2, 128))
    assert library.is_repacked(layer.weight)
    library.unpack(layer)
    assert not library.is_repacked(layer.weight)

    layer = quantised("bert", "bitsandbytes int8", tmp_path).encoder.layer[0].output.dense
    maxima = library.row_maxima(layer, layer.weight)
    layer(torch.zeros(2, 128))
    assert maxima.shape == (64,) and torch.equal(library.row_maxima(layer, layer.weight), maxima)


def test_the_private_names_of_torchao(tmp_path):
    from pyfact.compat import torchao as library

    weight = quantised("bert", "torchao int8", tmp_path).encoder.layer[0].output.dense.weight
    values, (scale, *zero_points) = library.int8_rows(weight)
    assert torch.equal((values.float() - sum(zero_points)) * scale, weight.dequantize())
    assert library.bits_of(weight) == 8 and library.can_be_dequantised(weight) and not library.changes_its_input(weight)
    assert torch.equal(library.put_together(*library.taken_apart(weight), (64, 128)).dequantize(), weight.dequantize())
