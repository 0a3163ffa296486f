import json

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file

import pyfact
from pyfact import FacTConfig
from tests import architectures, zoo
from tests.oracle import assert_near
from tests.words import tokenizer

peft = pytest.importorskip("peft")


@pytest.mark.slow_unless(name=["vit", "dinov2_swiglu", "bert", "timm_vit", "torchvision_vit"])
@pytest.mark.parametrize(
    "name, config",
    [
        *((name, FacTConfig("tt", (2, 3), scale=0.5)) for name in zoo.BUILDERS),
        *((name, FacTConfig("tucker", (2, 3, 4), scale=0.5)) for name in ("vit", "timm_vit")),
        *((name, FacTConfig("matrix_batch", 2, scale=0.5)) for name in ("vit", "timm_vit", "blip_captioning")),
        *((name, FacTConfig("matrix_batch", 2, roles=("q", "v"))) for name in ("timm_vit", "torchvision_vit")),
        ("torchvision_vit", FacTConfig(roles=("o",))),
    ],
)
def test_peft_gives_the_same_logits(name, config, tmp_path):
    model = zoo.trained(name, config)
    pyfact.export_lora(model, tmp_path)
    loaded = peft.PeftModel.from_pretrained(zoo.build(name), tmp_path).eval()
    torch.testing.assert_close(zoo.run(loaded), zoo.run(model), rtol=0, atol=1e-4)


def test_a_merged_model_is_plain(tmp_path):
    model, pixels = zoo.trained("vit", FacTConfig()), zoo.inputs()[0]
    expected = model(pixels).logits
    pyfact.merge(model).save_pretrained(tmp_path)
    plain, report = hf.AutoModelForImageClassification.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    torch.testing.assert_close(plain(pixels).logits, expected, rtol=0, atol=1e-4)
    program = torch.export.export(model, (pixels,))
    assert "pyfact" not in str(program.graph)
    torch.testing.assert_close(program.module()(pixels).logits, expected, rtol=0, atol=1e-4)


def nudged(model):
    generator = torch.Generator().manual_seed(2)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.2 * torch.randn(parameter.shape, generator=generator)
    return model


def files_in(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


@pytest.mark.parametrize(
    "name, config", [("phi3", FacTConfig()), ("llama", FacTConfig("matrix_batch")), ("llama", FacTConfig(rank=(4, 8)))]
)
def test_an_export_means_the_same_to_llama_cpp(name, config, tmp_path):
    """It reads only lora_alpha, and divides that by each pair's own rank."""
    model = architectures.adapted(name, config)
    pyfact.export_lora(model, tmp_path)
    alpha = json.loads((tmp_path / "adapter_config.json").read_text())["lora_alpha"]
    tensors = load_file(tmp_path / "adapter_model.safetensors")
    theirs = architectures.build(name)
    for key, a in tensors.items():
        if key.endswith(".lora_A.weight"):
            layer = theirs.get_submodule(key.removeprefix("base_model.model.").removesuffix(".lora_A.weight"))
            layer.weight.data += alpha / len(a) * tensors[key.replace("lora_A", "lora_B")] @ a
    assert_near(architectures.run(name, theirs), architectures.run(name, model), 2e-5)


@pytest.mark.slow_unless(name=["qwen3", "distilbert"])
@pytest.mark.parametrize(
    "name, task, head",
    [
        ("llama", "CausalLM", None),
        ("qwen3", "CausalLM", ["model.embed_tokens"]),  # tied to lm_head
        ("qwen3", "CausalLM", ["lm_head"]),
        ("t5", "Seq2SeqLM", None),
        ("distilbert", "SequenceClassification", None),
        ("beit", "ImageClassification", None),
    ],
)
def test_an_export_opens_by_its_path_alone(name, task, head, tmp_path):
    architectures.build(name).save_pretrained(tmp_path / "base")
    auto = getattr(hf, f"AutoModelFor{task}")
    model = nudged(pyfact.apply(auto.from_pretrained(tmp_path / "base"), FacTConfig(rank=2, scale=0.5, head=head)))
    pyfact.export_lora(model, tmp_path / "out")
    for opener in (auto, peft.AutoPeftModel, getattr(peft, f"AutoPeftModelFor{task}", peft.AutoPeftModel)):
        opened = opener.from_pretrained(str(tmp_path / "out"))
        assert_near(architectures.run(name, opened), architectures.run(name, model), 2e-5, opener.__name__)
    loaded = pyfact.load_adapter(auto.from_pretrained(tmp_path / "base"), tmp_path / "out")
    assert_near(architectures.run(name, loaded), architectures.run(name, model), 2e-5)


def test_a_pipeline_opens_an_export(tmp_path):
    zoo.build("bert").save_pretrained(tmp_path / "base")
    tokenizer().save_pretrained(tmp_path / "base")
    model = nudged(pyfact.apply(hf.BertForSequenceClassification.from_pretrained(tmp_path / "base"), FacTConfig()))
    pyfact.export_lora(model, tmp_path / "out")
    (found,) = hf.pipeline("text-classification", str(tmp_path / "out"), device="cpu")("w1 w7")
    score, index = model(**tokenizer()("w1 w7", return_tensors="pt")).logits[0].softmax(0).max(0)
    assert found == {"label": model.config.id2label[index.item()], "score": pytest.approx(score.item(), abs=1e-5)}


def test_sentence_transformers_loads_an_export(tmp_path):
    library = pytest.importorskip("sentence_transformers")
    zoo.redraw(hf.BertModel(hf.BertConfig(**zoo.SIZE, **zoo.TEXT))).save_pretrained(tmp_path / "base")
    tokenizer().save_pretrained(tmp_path / "base")
    model, theirs = (library.SentenceTransformer(str(tmp_path / "base"), device="cpu") for _ in range(2))
    pyfact.export_lora(nudged(pyfact.apply(model, FacTConfig())), tmp_path / "out")
    theirs.load_adapter(str(tmp_path / "out"))
    assert_near(*(each.encode(["w1 w2"], convert_to_tensor=True) for each in (theirs, model)), 2e-5)
    model.append(torch.nn.Linear(32, 8))
    with pytest.raises(ValueError, match="lies outside 0.model"):
        pyfact.export_lora(model, tmp_path / "out")


@pytest.mark.parametrize("name", ["timm_beit", "eva02"])
def test_a_layer_that_is_read_and_never_called_keeps_its_update(name, tmp_path):
    model = architectures.adapted(name, FacTConfig(rank=2, scale=0.5))
    pyfact.export_lora(model, tmp_path)
    theirs = peft.PeftModel.from_pretrained(architectures.build(name), tmp_path)
    for loaded in (theirs, pyfact.load_adapter(architectures.build(name), tmp_path)):
        assert_near(architectures.run(name, loaded), architectures.run(name, model), 2e-5)
    with pytest.raises(ValueError, match="would skip every update"):
        pyfact.export_lora(architectures.adapted(name, FacTConfig(roles=("q", "k", "v"))), tmp_path)


def test_a_bare_parameter_goes_with_its_module(tmp_path):
    model = zoo.adapted("vit", FacTConfig())
    model.vit.embeddings.cls_token.requires_grad_()
    model.vit.embeddings.patch_embeddings.requires_grad_()
    pyfact.export_lora(nudged(model), tmp_path)
    assert_near(zoo.run(peft.PeftModel.from_pretrained(zoo.build("vit"), tmp_path)), zoo.run(model), 2e-5)


@pytest.mark.parametrize(
    "spoil, message",
    [
        (lambda model: next(model.pyfact.parameters()).data.fill_(torch.nan), "NaN or infinity"),
        (lambda model: model.head.bias.data.fill_(torch.inf), "head.bias holds NaN or infinity"),
        (lambda model: model.cls_token.requires_grad_(), "cls_token has trained"),
        (lambda model: model.blocks[0].mlp.fc1.bias.requires_grad_(), "blocks.0.mlp.fc1.bias has trained"),
    ],
    ids=["factor", "head", "parameter of the root", "bias of an adapted layer"],
)
def test_a_refusal_leaves_the_last_export(spoil, message, tmp_path):
    model = zoo.adapted("timm_vit", FacTConfig())
    pyfact.export_lora(model, tmp_path)
    before = files_in(tmp_path)
    spoil(model)
    with pytest.raises(ValueError, match=message):
        pyfact.export_lora(model, tmp_path)
    assert files_in(tmp_path) == before
