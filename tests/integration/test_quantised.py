"""torchao and bitsandbytes, against a dense model that holds the same rounded weights."""

import pytest
import torch
import transformers as hf

import pyfact
from pyfact import FacTConfig, UniAdapterConfig
from tests import architectures, zoo
from tests.architectures import run
from tests.oracle import assert_near

pytestmark = pytest.mark.filterwarnings("error::UserWarning:pyfact", "error::UserWarning:tests")
KINDS = ["torchao int8", "bitsandbytes nf4", "bitsandbytes int8"]
CONFIGS = {"tt": FacTConfig(rank=4), "lora": FacTConfig("lora", 4), "uniadapter": UniAdapterConfig(4, scale=1.0)}
WIDE = {"hidden_size": 64, "intermediate_size": 128, "vocab_size": 64}  # bitsandbytes rounds in runs of 64
BUILDERS = {
    "llama": lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**architectures.GROUPED | WIDE)),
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
    model.save_pretrained(folder / "base")
    options = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"} if "nf4" in kind else {"load_in_8bit": True}
    config = hf.BitsAndBytesConfig(**options)
    return type(model).from_pretrained(folder / "base", quantization_config=config, device_map="cpu")


def dense_copy(name, model):
    """Each weight is what its layer gives for the unit vectors."""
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
    tolerance = 0.05 if kind == "bitsandbytes int8" else 1e-4  # it rounds its inputs to 8 bits too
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
