"""A PEFT LoRA folder gives what PEFT gives, or is refused by the option's name."""

import json
import warnings

import pytest
import torch
from safetensors.torch import load_file

import pyfact
from pyfact import AdapterError, FacTConfig
from tests import architectures, zoo
from tests.architectures import build, run
from tests.oracle import assert_near

peft = pytest.importorskip("peft")
ALL_LINEAR = {"target_modules": "all-linear"}


def save_peft(base, folder, **options):
    with warnings.catch_warnings(action="ignore"):
        model = peft.get_peft_model(base, peft.LoraConfig(**{"r": 4} | options))
        for parameter in model.parameters():
            parameter.data += 0.1 * torch.randn_like(parameter) * parameter.requires_grad
        model.save_pretrained(folder)


@pytest.mark.slow_if(name=["gpt_neox", "t5", "whisper", "llava", "sam", "segformer"])
@pytest.mark.parametrize(
    "name, options",
    [
        *((name, ALL_LINEAR) for name in ("phi3", "gpt2", "gpt_neox", "t5", "whisper", "llava", "sam")),
        ("llama", {"lora_alpha": 32, "lora_dropout": 0.1}),
        ("llama", ALL_LINEAR | {"use_rslora": True, "r": 200}),
        ("llama", ALL_LINEAR | {"rank_pattern": {"k_proj": 2, "1.mlp.up_proj": 7}, "alpha_pattern": {"v_proj": 3}}),
        ("llama", {"target_modules": ["q_proj", "down_proj"], "layers_to_transform": [1]}),
        ("llama", {"target_modules": ["o_proj", "lm_head"]}),
        ("qwen3", {"target_modules": ["o_proj", "lm_head"]}),
        ("qwen3", ALL_LINEAR | {"modules_to_save": ["lm_head", "norm"]}),
        ("qwen3", ALL_LINEAR | {"modules_to_save": ["embed_tokens"]}),
        ("distilbert", {"target_modules": ["q_lin", "v_lin"], "task_type": "SEQ_CLS"}),
        ("xlm_roberta", {"target_modules": ["query"], "task_type": "SEQ_CLS", "bias": "all"}),
        ("xlm_roberta", {"target_modules": ["dense"], "bias": "lora_only"}),
        ("segformer", {"target_modules": r".*segformer.*(query|q_proj)", "modules_to_save": ["decode_head"]}),
    ],
)
def test_the_results_are_pefts(name, options, tmp_path):
    save_peft(build(name), tmp_path / "peft", **options)
    with warnings.catch_warnings(action="ignore"):
        expected = run(name, peft.PeftModel.from_pretrained(build(name), tmp_path / "peft"))
    plain, model = run(name, build(name)), pyfact.load_adapter(build(name), tmp_path / "peft")
    assert not torch.allclose(expected, plain, atol=1e-3)
    assert_near(run(name, model), expected, 2e-5)
    pyfact.save_adapter(model, tmp_path / "ours")
    assert_near(run(name, pyfact.load_adapter(build(name), tmp_path / "ours")), expected, 2e-5)
    assert torch.equal(run(name, pyfact.remove_adapter(model)), plain)


def test_torchs_own_attention(tmp_path):
    save_peft(zoo.build("torchvision_vit"), tmp_path, target_modules=["self_attention", "mlp.0"])
    expected = zoo.run(peft.PeftModel.from_pretrained(zoo.build("torchvision_vit"), tmp_path))
    assert_near(zoo.run(pyfact.load_adapter(zoo.build("torchvision_vit"), tmp_path)), expected, 2e-5)


def test_training_goes_on_with_pefts_gradients(tmp_path):
    save_peft(build("llama"), tmp_path, **ALL_LINEAR, lora_alpha=12)
    ours = pyfact.load_adapter(build("llama"), tmp_path)
    theirs = peft.PeftModel.from_pretrained(build("llama"), tmp_path, is_trainable=True)
    grads = (zoo.gradients(model, run("llama", model)).values() for model in (ours, theirs))
    assert_near(*(torch.cat([grad.flatten() for grad in own]).sort().values for own in grads), 1e-4)


@pytest.mark.parametrize("name", ["llama", "phi3", "gpt2", "t5", "detr"])
@pytest.mark.parametrize("kind", ["tt", "lora"])
def test_an_export_loads_in_peft_and_here(name, kind, tmp_path):
    model = architectures.adapted(name, FacTConfig(kind, 2, scale=0.5))
    pyfact.export_lora(model, tmp_path)
    for loaded in (peft.PeftModel.from_pretrained(build(name), tmp_path), pyfact.load_adapter(build(name), tmp_path)):
        assert_near(run(name, loaded), run(name, model), 2e-5)


def test_the_older_pickled_file(tmp_path):
    save_peft(build("llama"), tmp_path)
    expected = run("llama", pyfact.load_adapter(build("llama"), tmp_path))
    torch.save(load_file(tmp_path / "adapter_model.safetensors"), tmp_path / "adapter_model.bin")
    (tmp_path / "adapter_model.safetensors").unlink()
    assert torch.equal(run("llama", pyfact.load_adapter(build("llama"), tmp_path)), expected)
    torch.save({"weights": print}, tmp_path / "adapter_model.bin")
    with pytest.raises(AdapterError, match="no whole adapter_model"):
        pyfact.load_adapter(build("llama"), tmp_path)


@pytest.mark.parametrize(
    "options, edit, message",
    [
        ({}, {"use_dora": True}, "missing .*lora_magnitude_vector"),
        ({"use_dora": True}, {"use_dora": False}, "no use for .*lora_magnitude_vector"),
        ({"lora_bias": True}, {}, "lora_bias"),
        ({"layer_replication": [(0, 2), (1, 2)]}, {}, "layer_replication"),
        ({}, {"trainable_token_indices": [3]}, "trainable_token_indices, and no rows"),
        ({"trainable_token_indices": [3]}, {"trainable_token_indices": [50]}, "the id 50, and the table has 50 rows"),
        ({"trainable_token_indices": [3]}, {"trainable_token_indices": [3, 4]}, "tokens.embedding.rows has shape"),
        ({}, {"init_lora_weights": "pissa_niter_4"}, "'pissa_niter_4', which .* random numbers"),
        ({}, {"init_lora_weights": "loftq", "loftq_config": {"loftq_bits": 4}}, "'loftq', which replaces"),
        ({}, {"init_lora_weights": "corda"}, "'corda', which .* depends on data"),
        ({}, {"init_lora_weights": "to_come"}, "'to_come', which pyfact does not know"),
        ({}, {"peft_type": "IA3"}, "peft_type"),
        ({}, {"an_option_to_come": True}, "an_option_to_come"),
        ({}, {"r": 5}, "its r for"),
        ({}, {"lora_alpha": "8"}, "lora_alpha"),
    ],
)
def test_refusals(options, edit, message, tmp_path):
    save_peft(build("llama"), tmp_path, **options)
    file = tmp_path / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_bytes()) | edit))
    model = architectures.adapted("llama", FacTConfig())
    before = run("llama", model)
    with pytest.raises(AdapterError, match=message):
        pyfact.load_adapter(model, tmp_path)
    assert torch.equal(run("llama", model), before)
