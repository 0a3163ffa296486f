"""The kinds of PEFT folder that are more than pairs on linears under today's names."""

import json
import re
import warnings

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

import pyfact
from pyfact import AdapterError
from tests import architectures, mixtures, zoo
from tests.checkpoints.test_peft_folders import ALL_LINEAR, save_peft
from tests.oracle import assert_near

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
TIED = {"ensure_weight_tying": True}
EXPERTS = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
ON_TABLE = {"target_modules": ["q_proj", "embed_tokens"]}
PATCHES = {"target_modules": ["qkv", "proj"]}


def build(name):
    return (mixtures if name in mixtures.BUILDERS else zoo if name in zoo.BUILDERS else architectures).build(name)


def run(name, model):
    if name in mixtures.BUILDERS or name in zoo.BUILDERS:
        return mixtures.run(model) if name in mixtures.BUILDERS else zoo.run(model)
    return architectures.run(name, model)


def trainable(model):
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


CASES = {
    "dora": ("llama", ALL_LINEAR | {"use_dora": True, "lora_alpha": 12}),
    "dora on a table": ("gemma2", ON_TABLE | {"use_dora": True}),
    "dora on the head": ("llama", {"target_modules": ["lm_head"], "use_dora": True}),
    "dora on a convolution": ("timm_vit", PATCHES | {"use_dora": True}),
    "table": ("llama", ON_TABLE),
    "scaled table": ("gemma2", ON_TABLE),
    "tied table": ("qwen3", ON_TABLE | TIED | {"lora_alpha": 12}),
    "convolution": ("timm_vit", PATCHES),
    "tokens": ("llama", {"trainable_token_indices": [9, 3, 12]}),
    "tied tokens": ("qwen3", {"trainable_token_indices": [9, 3, 12]}),
    "tokens by table": ("llama", {"trainable_token_indices": {"embed_tokens": [9, 3], "lm_head": [4]}}),
    "tied tokens that differ": ("qwen3", {"trainable_token_indices": {"embed_tokens": [9, 3], "lm_head": [4]}}),
    "saved tied table": ("qwen3", {"modules_to_save": ["embed_tokens"]} | TIED),
    "saved tied head": ("qwen3", {"modules_to_save": ["lm_head"]} | TIED),
    "all of a mixture": ("qwen3_moe", ALL_LINEAR),
    "experts": ("mixtral", EXPERTS | {"rank_pattern": {"down_proj": 2}, "alpha_pattern": {"gate_up_proj": 3}}),
    "one stack": ("mixtral", {"target_modules": [], "target_parameters": ["1.mlp.experts.gate_up_proj"]}),
    "transposed experts": ("gpt_oss", EXPERTS),
    "experts that PEFT reads transposed": ("llama4", EXPERTS),
    "a linear's weight": ("llama", {"target_modules": [], "target_parameters": ["o_proj.weight"]}),
    "mica": ("llama", {"init_lora_weights": "mica"}),
    "nora": ("llama", {"init_lora_weights": "nora"}),
    "pissa": ("llama", ALL_LINEAR | {"init_lora_weights": "pissa", "lora_alpha": 12}),
    "pissa with dora": ("gpt2", {"init_lora_weights": "pissa", "use_dora": True}),
    "olora": ("llama", {"init_lora_weights": "olora", "lora_alpha": 2}),
}
DOUBLED = ("pissa", "pissa with dora", "olora")
UNMERGEABLE = ("dora on a table", "scaled table", "tied tokens that differ")


@pytest.mark.parametrize("case", CASES)
def test_the_results_are_pefts(case, tmp_path):
    name, options = CASES[case]
    save_peft(build(name), tmp_path / "peft", **options)
    theirs = peft.PeftModel.from_pretrained(build(name), tmp_path / "peft", is_trainable=True).eval()
    expected, plain = run(name, theirs), run(name, build(name))
    assert not torch.allclose(expected, plain, atol=1e-3)
    model = pyfact.load_adapter(build(name), tmp_path / "peft")
    assert_near(run(name, model), expected, 2e-5)
    if case not in (*DOUBLED, "tied table"):
        grads = [zoo.gradients(own, run(name, own)).values() for own in (model, theirs)]
        assert sum(map(torch.numel, trainable(model))) == sum(map(torch.numel, trainable(theirs)))
        if "alpha_pattern" not in options and name != "qwen3_moe":  # another scale than the config's goes into B
            assert_near(*(torch.cat([grad.flatten() for grad in own]).sort().values for own in grads), 1e-4)

    (pool := pyfact.AdapterPool(build(name))).load("a", tmp_path / "peft")
    assert_near(run(name, InPool(pool, build(name))), expected, 2e-5)
    pyfact.save_adapter(model, tmp_path / "ours")
    again = pyfact.load_adapter(build(name), tmp_path / "ours")
    assert torch.equal(run(name, again), run(name, model))
    assert torch.equal(run(name, pyfact.remove_adapter(again)), plain)
    pyfact.export_lora(model, tmp_path / "back")
    assert_near(run(name, peft.PeftModel.from_pretrained(build(name), tmp_path / "back")), expected, 2e-5)
    if case in UNMERGEABLE:
        with pytest.raises(ValueError, match="share one weight"):
            pyfact.merge(model)
    else:
        assert_near(run(name, pyfact.merge(model)), expected, 2e-5)


class InPool:
    def __init__(self, pool, like):
        self.pool, self.parameters = pool, like.parameters

    def __call__(self, *args, **kwargs):
        return self.pool(*args, **kwargs, adapter_names="a")


@pytest.mark.parametrize("options", [ON_TABLE, {"modules_to_save": ["embed_tokens"]}], ids=["pair", "saved"])
def test_a_tie_holds_through_training(options, tmp_path):
    save_peft(build("qwen3"), tmp_path, **options | TIED)
    theirs = peft.PeftModel.from_pretrained(build("qwen3"), tmp_path, is_trainable=True).eval()
    model = pyfact.load_adapter(build("qwen3"), tmp_path)
    for own in (model, theirs):
        run("qwen3", own).square().mean().backward()
        torch.optim.SGD(trainable(own), 0.5).step()
    assert_near(run("qwen3", model), run("qwen3", theirs), 2e-5)
    assert pyfact.merge(model).lm_head.weight is model.model.embed_tokens.weight


@pytest.mark.parametrize("name", ["llama", "qwen3"])
@pytest.mark.parametrize("options", [{"trainable_token_indices": [50, 51]}, ON_TABLE], ids=["tokens", "pair"])
def test_added_tokens_need_no_resize_here(name, options, tmp_path):
    build(name).save_pretrained(tmp_path / "base")

    def opened(size=None):
        model = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
        model.resize_token_embeddings(size, mean_resizing=False)
        return model

    ids = torch.tensor([[3, 50, 51, 7]])
    save_peft(opened(52), tmp_path / "peft", **options)
    expected = peft.PeftModel.from_pretrained(theirs := opened(52), tmp_path / "peft")(input_ids=ids).logits
    if name == "llama" and options is ON_TABLE:  # PEFT stores no head then, so its new rows must come from here
        model = opened(52)
        model.lm_head.weight.data.copy_(theirs.lm_head.weight)
    else:
        model = opened()
    assert_near(pyfact.load_adapter(model, tmp_path / "peft")(input_ids=ids).logits, expected, 2e-5)


def rewrite(folder, change, **options):
    file = folder / "adapter_model.safetensors"
    save_file({key: tensor.clone() for key, tensor in change(load_file(file)).items()}, file)
    file = folder / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_bytes()) | options))


OLD_LLAVA = {
    r"model\.model\.language_model\.": "model.language_model.model.",
    r"model\.model\.vision_tower\.(vision_model\.)?": "model.vision_tower.vision_model.",
    r"model\.model\.multi_modal_projector": "model.multi_modal_projector",
}
OLD_VIT = {r"\.layers\.": ".encoder.layer.", r"\.q_proj": ".attention.query", r"\.mlp\.fc2": ".output.dense"}


@pytest.mark.parametrize(
    "name, options, renames",
    [
        ("llava", {"target_modules": ["q_proj"], "modules_to_save": ["multi_modal_projector"]}, OLD_LLAVA),
        ("vit", {"target_modules": ["q_proj", "fc2"], "modules_to_save": ["classifier"]}, OLD_VIT),
    ],
)
def test_the_names_of_transformers_4(name, options, renames, tmp_path):
    save_peft(build(name), tmp_path, **options)
    expected = run(name, peft.PeftModel.from_pretrained(build(name), tmp_path))

    def renamed(key):
        for new, old in renames.items():
            key = re.sub(new, old, key)
        return key

    rewrite(tmp_path, lambda tensors: {renamed(key): tensor for key, tensor in tensors.items()})
    assert_near(run(name, pyfact.load_adapter(build(name), tmp_path)), expected, 2e-5)


OLD_MIXTURES = {
    "mixtral": ("block_sparse_moe", "w1", "w3", "w2"),
    "qwen3_moe": ("mlp", "gate_proj", "up_proj", "down_proj"),
}


def save_old_mixture(name, folder, skipped=()):
    """A pair for the router and for each expert's linears. Gives the model with those added to its weights."""
    model, tensors = build(name).requires_grad_(False), {}
    block, *linears = OLD_MIXTURES[name]
    for index, layer in enumerate(model.model.layers):
        experts = layer.mlp.experts
        weights = {"gate": layer.mlp.gate.weight}
        for expert in range(mixtures.EXPERTS):
            own = *experts.gate_up_proj[expert].chunk(2), experts.down_proj[expert]
            weights |= {f"experts.{expert}.{linear}": weight for linear, weight in zip(linears, own, strict=True)}
        for path, weight in weights.items():
            if not path.endswith(skipped):
                a, b = 0.1 * torch.randn(3, weight.shape[1]), 0.1 * torch.randn(len(weight), 3)
                weight += 2 * b @ a
                prefix = f"base_model.model.model.layers.{index}.{block}.{path}"
                tensors |= {f"{prefix}.lora_A.weight": a, f"{prefix}.lora_B.weight": b}
    peft.LoraConfig(r=3, lora_alpha=6, target_modules=["gate", *linears]).save_pretrained(folder)
    save_file(tensors, folder / "adapter_model.safetensors")
    return model


@pytest.mark.parametrize("name", OLD_MIXTURES)
def test_experts_that_were_linears_in_transformers_4(name, tmp_path):
    expected = run(name, save_old_mixture(name, tmp_path))
    assert_near(run(name, peft.PeftModel.from_pretrained(build(name), tmp_path)), expected, 2e-5)
    assert_near(run(name, pyfact.load_adapter(build(name), tmp_path)), expected, 2e-5)


def test_old_experts_may_lack_a_projection_but_not_an_expert(tmp_path):
    expected = run("mixtral", save_old_mixture("mixtral", tmp_path, skipped=("w1",)))
    assert_near(run("mixtral", pyfact.load_adapter(build("mixtral"), tmp_path)), expected, 2e-5)
    save_old_mixture("mixtral", tmp_path, skipped=("2.w2",))
    with pytest.raises(AdapterError, match="it adapts 3 experts of model.layers.0.mlp.experts.down_proj"):
        pyfact.load_adapter(build("mixtral"), tmp_path)


def test_pissa_needs_the_unquantised_weights(tmp_path):
    save_peft(build("llama"), tmp_path, init_lora_weights="pissa")
    with pytest.raises(AdapterError, match="'pissa', which is found again from the weight .* quantised"):
        pyfact.load_adapter(pyfact.quantize(build("llama")), tmp_path)


def test_a_grouped_convolution_is_named(tmp_path):
    with warnings.catch_warnings(action="ignore"):
        save_peft(build("segformer"), tmp_path, r=128, target_modules=r".*\.0\.mlp\.dwconv\.dwconv")
    with pytest.raises(AdapterError, match="dwconv, and pyfact has no pair for such a Conv2d"):
        pyfact.load_adapter(build("segformer"), tmp_path)


def test_unsorted_tokens_keep_their_rows_under_another_task_model(tmp_path):
    save_peft(build("qwen3"), tmp_path / "peft", trainable_token_indices=[9, 3, 12])
    model = pyfact.load_adapter(build("qwen3"), tmp_path / "peft")
    pyfact.save_adapter(model, tmp_path / "ours")
    ids = torch.tensor([[9, 3, 12, 5]])
    bare = pyfact.load_adapter(build("qwen3").model, tmp_path / "ours")
    assert_near(bare(ids).last_hidden_state, model.model(ids).last_hidden_state, 2e-5)


def test_a_start_that_peft_has_converted_leaves_only_its_settings(tmp_path):
    save_peft(build("llama"), tmp_path)
    expected = run("llama", peft.PeftModel.from_pretrained(build("llama"), tmp_path))
    rewrite(tmp_path, dict, corda_config={"corda_method": "kpm"})
    assert_near(run("llama", pyfact.load_adapter(build("llama"), tmp_path)), expected, 2e-5)
