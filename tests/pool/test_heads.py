"""Each row gets its own head, whatever that is made of."""

import copy

import peft
import pytest
import torch
import transformers as hf

import pyfact
from pyfact import FacTConfig
from tests import architectures, zoo
from tests.pool.mixes import KINDS, assert_rows, expected_rows, pool_of, save

CLASSES = {"two": ["a", "b"], "five": list("vwxyz")}


def with_classes(plain, root):
    return {name: save(plain, KINDS["tt"], root / name, len(own), own) for name, own in CLASSES.items()}


def check(plain, folders, names, inputs, read=lambda output: output.logits, pool=None, **options):
    expected = expected_rows(plain, folders, names, lambda model: read(model(**inputs)))
    assert_rows(read((pool or pool_of(plain, folders))(**inputs, adapter_names=names)), expected, **options)


def test_narrower_heads_are_padded(tmp_path):
    plain = zoo.build("deit")
    pool = pool_of(plain, folders := with_classes(plain, tmp_path))
    for names in (["two", None, "five"], ["two", None, "two"], ["two"] * 3, ["five", "two", "two"]):
        check(plain, folders, names, {"pixel_values": zoo.inputs(3)[0]}, pool=pool)
    assert [pool.labels(name) for name in (*CLASSES, None)] == [*CLASSES.values(), ["cat", "dog", "émeu"]]
    with pytest.raises(ValueError, match="loss is for 3 classes"):
        pool(pixel_values=zoo.inputs(2)[0], labels=torch.zeros(2).long(), adapter_names=["two", None])


@pytest.mark.parametrize("name, class_axis", [("segformer", 0), ("detr", -1)])
def test_dense_heads_with_other_classes(name, class_axis, tmp_path):
    plain = architectures.build(name)
    check(
        plain, with_classes(plain, tmp_path), ["two", None, "five"], architectures.inputs(name), class_axis=class_axis
    )


@pytest.mark.parametrize(
    "head",
    [
        ["classifier", "vit.embeddings.cls_token", "vit.embeddings.position_embeddings"],
        ["vit.layernorm", "vit.embeddings.patch_embeddings"],
        ["classifier.bias"],
    ],
    ids=["tokens", "norm and convolution", "bias"],
)
def test_named_heads(head, tmp_path):
    plain = zoo.build("vit")
    folders = {name: save(plain, FacTConfig(head=head), tmp_path / name, seed) for seed, name in enumerate("ab", 1)}
    pool = pool_of(plain, folders := folders | with_classes(plain, tmp_path))
    for names in (["a", None, "b", "five"], ["b"] * 4):
        check(plain, folders, names, {"pixel_values": zoo.inputs(4)[0]}, pool=pool)


def test_an_attention_pooling_head(tmp_path):
    plain = zoo.redraw(hf.SiglipVisionModel(hf.SiglipVisionConfig(**zoo.SIZE, **zoo.IMAGE)))
    path = next(path for path, _ in plain.named_modules() if path.endswith("head"))
    config = FacTConfig(head=[f"{path}.{part}" for part in ("attention", "layernorm", "mlp")])
    folders = {name: save(plain, config, tmp_path / name, seed) for seed, name in enumerate("ab", 1)}
    check(plain, folders, ["a", None, "b"], {"pixel_values": zoo.inputs(3)[0]}, lambda output: output.pooler_output)


def test_a_head_that_is_tied_to_the_embeddings(tmp_path):
    plain = architectures.build("qwen3")
    folders = {"tied": save(plain, FacTConfig(head=["lm_head"]), tmp_path)}
    check(plain, folders, ["tied", None, "tied"], architectures.inputs("qwen3"))


PEFT_OPTIONS = {
    "patterns": {"use_rslora": True, "rank_pattern": {"v_proj": 3}, "alpha_pattern": {"q_proj": 5}},
    "saved": {"modules_to_save": ["lm_head", "embed_tokens", "input_layernorm"]},
    "outside": {"target_modules": ["lm_head", "down_proj"]},
    "biases": {"bias": "all"},
}


@pytest.mark.filterwarnings("ignore")
def test_peft_folders_give_what_peft_gives(tmp_path):
    config = hf.Qwen3Config(**architectures._QWEN3, attention_bias=True)
    plain, inputs, expected = zoo.redraw(hf.Qwen3ForCausalLM(config)), architectures.inputs("qwen3", 5), []
    pool = pyfact.AdapterPool(plain)
    for row, (name, options) in enumerate(PEFT_OPTIONS.items()):
        lora = peft.LoraConfig(**{"r": 4, "target_modules": ["q_proj", "v_proj"]} | options)
        theirs = peft.get_peft_model(copy.deepcopy(plain), lora).eval()
        for parameter in theirs.parameters():
            parameter.data += 0.1 * torch.randn_like(parameter) * parameter.requires_grad
        theirs.save_pretrained(tmp_path / name, save_embedding_layers=False)
        pool.load(name, tmp_path / name)
        expected.append(theirs(**inputs).logits[row])
    mixed = pool(**inputs, adapter_names=[*PEFT_OPTIONS, None]).logits
    assert_rows(mixed, [*expected, plain(**inputs).logits[-1]])
    reasons = pool.why_unfused(**inputs, adapter_names="saved")
    assert len(reasons) == 2 and "its own version" in reasons["model.layers.0"]
    assert pool.why_unfused(**inputs, adapter_names="patterns") == {}
