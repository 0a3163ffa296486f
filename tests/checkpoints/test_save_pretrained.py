"""What `save_pretrained` and a stock Trainer write opens with `load_adapter`, and never as the unadapted model."""

import pytest
import torch
import transformers as hf

import pyfact
from pyfact import FacTConfig, UniAdapterConfig
from tests import architectures, zoo
from tests.checkpoints.test_whole_model import nudged
from tests.oracle import assert_near

TT = FacTConfig(rank=2)


@pytest.mark.parametrize("part, brings_state", [("", False), ("", True), ("vit", False), ("vit", True)])
def test_the_weights_hold_the_update(part, brings_state, tmp_path):
    model = zoo.build("vit")
    pyfact.apply(model.get_submodule(part), TT)
    expected = zoo.run(nudged(model))
    model.save_pretrained(tmp_path, state_dict=model.state_dict() if brings_state else None)
    merged = type(model).from_pretrained(tmp_path)
    assert_near(zoo.run(merged), expected, 1e-5)
    assert torch.equal(zoo.run(model), expected)
    assert torch.equal(zoo.run(pyfact.load_adapter(zoo.build("vit"), tmp_path)), expected)
    with pytest.raises(pyfact.AdapterError, match="If they hold its merge"):
        pyfact.load_adapter(merged, tmp_path)


def test_a_transposed_weight(tmp_path):
    model = architectures.adapted("gpt2", TT)
    model.save_pretrained(tmp_path)
    assert_near(*(architectures.run("gpt2", own) for own in (type(model).from_pretrained(tmp_path), model)), 1e-5)


@pytest.mark.parametrize("brings_state", [False, True])
def test_weights_that_cannot_hold_the_adapter_are_refused(brings_state, tmp_path):
    model = zoo.trained("vit", UniAdapterConfig(2))
    model.save_pretrained(tmp_path, state_dict=model.state_dict() if brings_state else None)
    with pytest.raises((OSError, ValueError), match="call pyfact.load_adapter"):
        type(model).from_pretrained(tmp_path)
    assert torch.equal(zoo.run(pyfact.load_adapter(zoo.build("vit"), tmp_path)), zoo.run(model))


class Timm(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.body = zoo.build("timm_vit")

    def forward(self, pixel_values, labels):
        return {"loss": torch.nn.functional.cross_entropy(self.body(pixel_values), labels)}


@pytest.mark.parametrize("build", [lambda: zoo.build("vit"), Timm], ids=["pretrained", "any module"])
def test_a_stock_trainer_resumes_and_leaves_adapters(build, tmp_path):
    def fit(folder, resume=None):
        torch.manual_seed(0)
        model = pyfact.apply(build(), TT)
        options = {"max_steps": 4, "save_steps": 2, "per_device_train_batch_size": 1, "learning_rate": 0.05}
        arguments = hf.TrainingArguments(folder, report_to=[], disable_tqdm=True, use_cpu=True, **options)
        data = [{"pixel_values": pixels, "labels": index} for index, pixels in enumerate(zoo.inputs()[0])]
        hf.Trainer(model, arguments, train_dataset=data).train(resume_from_checkpoint=resume)
        return model

    unbroken = fit(tmp_path / "a")
    resumed = fit(tmp_path / "b", str(tmp_path / "a" / "checkpoint-2"))
    loaded = pyfact.load_adapter(build(), tmp_path / "a" / "checkpoint-4")
    for model in (resumed, loaded):
        torch.testing.assert_close(model.state_dict(), unbroken.state_dict(), rtol=0, atol=0)


def test_resuming_on_the_merged_weights_is_refused(tmp_path):
    from safetensors.torch import load_file

    zoo.trained("vit", TT).save_pretrained(tmp_path, save_original_format=False)
    model = pyfact.apply(hf.ViTForImageClassification.from_pretrained(tmp_path), TT)
    with pytest.raises(ValueError, match="hold their adapter's update"):
        model.load_state_dict(load_file(tmp_path / "model.safetensors"))


def test_a_sentence_transformer_trains_and_saves(tmp_path):
    library = pytest.importorskip("sentence_transformers")
    zoo.build("bert").bert.save_pretrained(tmp_path / "base")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "b"]
    hf.BertTokenizer(vocab={word: index for index, word in enumerate(words)}).save_pretrained(tmp_path / "base")

    def opened(name):
        return library.SentenceTransformer(str(tmp_path / name), device="cpu")

    def encoded(model):
        return model.encode(["a b", "b"], convert_to_tensor=True)

    model = pyfact.apply(opened("base"), TT)
    assert len(model) == len(opened("base"))
    optimiser = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 1.0)
    model(model.tokenizer(["a b"], return_tensors="pt").data)["sentence_embedding"].sin().sum().backward()
    optimiser.step()
    assert not torch.allclose(encoded(model), encoded(opened("base")), atol=1e-3)
    model.save_pretrained(str(tmp_path / "out"))
    assert_near(encoded(opened("out")), encoded(model), 1e-5)
    assert_near(encoded(pyfact.load_adapter(opened("base"), tmp_path / "out")), encoded(model), 1e-6)
