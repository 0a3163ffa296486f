"""Whatever trains is saved, and a load notices another backbone."""

import json

import pytest
import torch
import transformers as hf
from torch import nn

import pyfact
from pyfact import AdapterError, FacTConfig
from tests import architectures, zoo
from tests.architectures import adapted, build, run
from tests.oracle import ROOT, assert_near

TT = FacTConfig(rank=4)
pytestmark = pytest.mark.filterwarnings("error::UserWarning:pyfact", "error::UserWarning:tests")


def nudge(model):
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter) * parameter.requires_grad
    return model


@pytest.mark.parametrize(
    "name, version, towers, heads",
    [
        ("llava", "v1", ["vision"], []),
        ("llava", "v2", ["vision", "text"], []),
        ("upernet", "v1", ["vision"], []),
        ("upernet", "v1-head", ["vision"], ["decode_head"]),
        ("upernet", "v2", ["vision"], ["decode_head", "auxiliary_head"]),
        ("llava", "v3", ["vision", "text"], []),
        ("upernet", "v3", ["vision"], ["decode_head", "auxiliary_head"]),
    ],
)
def test_released_files_keep_their_meaning(name, version, towers, heads, tmp_path):
    """These files are a promise: never write them again. Commit 15c33c0 wrote those of version 1."""
    folder = ROOT / "tests" / "fixtures" / name
    cls = hf.LlavaForConditionalGeneration if name == "llava" else hf.UperNetForSemanticSegmentation
    shape = architectures.inputs(name, 1)["pixel_values"].shape
    inputs = {"pixel_values": torch.arange(float(shape.numel())).sin().view(shape)}
    if name == "llava":
        inputs["input_ids"] = torch.tensor([[architectures.PICTURE_TOKEN] * 4 + [5, 6, 7]])
    assert json.loads((folder / version / "adapter.json").read_bytes())["format_version"] == int(version[1])
    for source in (folder / version, tmp_path):  # and so does a copy in today's format
        model = pyfact.load_adapter(cls.from_pretrained(folder, dtype=torch.float32), source)
        assert list(dict(model.pyfact.named_children())) == towers
        assert list(model.pyfact.head_paths) == heads
        logits = model(**inputs).logits.flatten()
        assert_near(logits[:: len(logits) // 12], torch.tensor(model.pyfact.metadata["logits"]), 1e-5)
        pyfact.save_adapter(model, tmp_path)


def test_a_head_of_two_modules_that_start_at_random(tmp_path):
    build("distilbert").distilbert.save_pretrained(tmp_path / "base")
    first, second = (hf.AutoModelForSequenceClassification.from_pretrained(tmp_path / "base") for _ in range(2))
    pyfact.save_adapter(nudge(pyfact.apply(first, TT)), tmp_path / "adapter")
    assert torch.equal(run("distilbert", pyfact.load_adapter(second, tmp_path / "adapter")), run("distilbert", first))


def test_a_parameter_can_be_part_of_the_head(tmp_path):
    model = nudge(pyfact.apply(zoo.build("clip"), FacTConfig(head=["logit_scale", "text_projection"])))
    pyfact.save_adapter(model, tmp_path)
    loaded = pyfact.load_adapter(zoo.build("clip"), tmp_path)
    assert torch.equal(zoo.run(loaded), zoo.run(model))
    assert pyfact.remove_adapter(loaded).logit_scale == zoo.build("clip").logit_scale != model.logit_scale


def test_what_the_user_unfroze_is_saved(tmp_path):
    model = adapted("llama", TT)
    model.model.norm.requires_grad_()
    pyfact.save_adapter(nudge(model), tmp_path)
    loaded = pyfact.load_adapter(build("llama"), tmp_path)
    assert torch.equal(run("llama", loaded), run("llama", model))
    assert torch.equal(run("llama", pyfact.remove_adapter(loaded)), run("llama", build("llama")))


def test_what_changed_while_frozen_is_saved_and_stays_frozen(tmp_path):
    model = adapted("llama", TT)
    model.model.norm.weight.data += 1
    pyfact.save_adapter(model, tmp_path)
    loaded = pyfact.load_adapter(build("llama"), tmp_path)
    assert torch.equal(run("llama", loaded), run("llama", model)) and not loaded.model.norm.weight.requires_grad
    with pytest.raises(ValueError, match="model.norm.weight changed"), pyfact.disable_adapter(model):
        pass
    assert torch.equal(run("llama", loaded), run("llama", model))
    with pytest.warns(UserWarning, match="model.norm.weight changed"):
        pyfact.remove_adapter(model)


def test_statistics_outside_the_head_are_saved(tmp_path):
    def normed():
        model = zoo.build("timm_vit")
        model.patch_embed.proj = nn.Sequential(model.patch_embed.proj, nn.BatchNorm2d(32))
        return model.eval()

    model = zoo.randomize(pyfact.apply(normed(), TT))
    zoo.run(model.train())
    pyfact.save_adapter(model, tmp_path)
    loaded = pyfact.load_adapter(normed(), tmp_path)
    assert torch.equal(zoo.run(loaded), zoo.run(model.eval()))
    assert torch.equal(zoo.run(pyfact.remove_adapter(loaded)), zoo.run(normed()))


def test_a_lora_export_holds_what_else_trains(tmp_path):
    peft = pytest.importorskip("peft")
    model = zoo.adapted("vit", TT)
    model.vit.layernorm.requires_grad_()
    with pyfact.disable_adapter(nudge(model)):
        pyfact.export_lora(model, tmp_path)
    assert_near(zoo.run(peft.PeftModel.from_pretrained(zoo.build("vit"), tmp_path)), zoo.run(model), 1e-5)


@pytest.mark.parametrize("path", ["model.layers.1.mlp.up_proj", "model.layers.0.input_layernorm", "model.embed_tokens"])
def test_another_backbone_is_noticed(path, tmp_path):
    pyfact.save_adapter(adapted("llama", TT), tmp_path)
    other = build("llama")
    other.get_submodule(path).weight.data *= 1.05
    with pytest.raises(AdapterError, match=rf"weights differ in {path}.weight\."):
        pyfact.load_adapter(other, tmp_path)


def test_an_adapters_own_merge_is_refused(tmp_path):
    model = zoo.randomize(pyfact.apply(build("llama"), FacTConfig(scale=0.01)))
    pyfact.save_adapter(model, tmp_path)
    with pytest.raises(AdapterError, match="If they hold its merge"):
        pyfact.load_adapter(pyfact.merge(model), tmp_path)


def test_another_backbone_with_another_name_is_refused(tmp_path):
    model, other = adapted("llama", TT), build("llama", seed=1)
    model.name_or_path, other.name_or_path = "maker/base", "maker/instruct"
    pyfact.save_adapter(model, tmp_path)
    with pytest.raises(AdapterError, match="trained on the backbone maker/base, and this is maker/instruct"):
        pyfact.load_adapter(other, tmp_path)
    pyfact.load_adapter(other, tmp_path, check_base=False)


@pytest.mark.parametrize("trained, served", [(torch.float32, torch.bfloat16), (torch.bfloat16, torch.float16)])
def test_a_cast_copy_is_the_same_backbone(trained, served, tmp_path):
    model = zoo.randomize(pyfact.apply(build("llama").to(trained), TT))
    pyfact.save_adapter(model, tmp_path)
    assert_near(run("llama", pyfact.load_adapter(build("llama").to(served), tmp_path)), run("llama", model), 0.04)


def test_adapter_names_are_for_a_pool():
    model, ids = adapted("llama", TT), architectures.inputs("llama")["input_ids"]
    for call in (model, model.generate):
        with pytest.raises(ValueError, match="adapter_names"):
            call(input_ids=ids, adapter_names=["a", "b", "c"])
