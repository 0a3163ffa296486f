"""The authors' checkpoints: tiny ones with expected values of our own, and real ones where they are at hand."""

from pathlib import Path
from typing import NamedTuple

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file

import pyfact
from tests import zoo
from tests.checkpoints import authors_formulas as formulas
from tests.oracle import GOLDEN, assert_near, needs_golden


class Source(NamedTuple):
    folder: Path
    vit: str | Path
    blip: str | Path

    def pixels(self, model, batch):
        size = getattr(model.config, "vision_config", model.config).image_size
        return formulas.sine_pixels(batch, 3, size, size)

    def load(self, name):
        return torch.load(self.folder / f"{name}.pt", weights_only=True)

    def expected(self, name):
        return load_file(self.folder / f"{name}_expected.safetensors")


TINY = Source(formulas.FIXTURES, formulas.FIXTURES / "vit", formulas.FIXTURES / "blip")
REAL = Source(GOLDEN, "google/vit-base-patch16-224-in21k", "Salesforce/blip-vqa-base")
sources = pytest.mark.parametrize(
    "source",
    [pytest.param(TINY, id="tiny"), pytest.param(REAL, id="real", marks=[needs_golden, pytest.mark.pretrained])],
)


def assert_matches(results, expected):
    for key, result in results.items():
        if key.startswith("grad."):
            assert_near(result, expected[key], 1e-4, key)
        else:
            torch.testing.assert_close(result.double(), expected[key].double(), rtol=0, atol=1e-4)


@sources
@pytest.mark.parametrize("name, scale", formulas.FACT_SCALES.items())
def test_fact(source, name, scale):
    model = hf.AutoModelForImageClassification.from_pretrained(source.vit, num_labels=10)
    pixels, expected = source.pixels(model, 2), source.expected(name)
    assert_matches(formulas.fact(model, source.load(name), scale, pixels), expected)

    pyfact.import_checkpoint(model, source.folder / f"{name}.pt", scale=scale)
    output = model(pixels, labels=formulas.LABELS)
    output.loss.backward()
    shared, head = model.pyfact.vision.stage0, model.classifier
    grads = shared.u.grad.T, shared.v.grad, head.weight.grad, head.bias.grad
    named = {f"grad.{key}": grad for key, grad in zip(formulas.FACT_GRADIENTS, grads, strict=True)}
    assert_matches({"logits": output.logits} | named, expected)


@sources
def test_uniadapter(source, tmp_path):
    model, expected = hf.BlipForQuestionAnswering.from_pretrained(source.blip), source.expected("uniadapter")
    inputs = source.pixels(model, 1), expected["input_ids"], expected["decoder_input_ids"]
    with_kv = source.load("uniadapter")
    with_kv["model"] |= source.load("uniadapter_kv")["model"]
    torch.save(with_kv, tmp_path / "kv.pt")
    assert_matches(formulas.uniadapter(model, with_kv["model"], *inputs, "_kv"), expected)

    pyfact.import_checkpoint(model, source.folder / "uniadapter.pt", scale=0.1)
    assert_matches(formulas.blip_states(model, *inputs), expected)
    pyfact.save_adapter(pyfact.import_checkpoint(model, tmp_path / "kv.pt"), tmp_path / "ours")
    pyfact.load_adapter(pyfact.remove_adapter(model), tmp_path / "ours")
    assert_matches(formulas.blip_states(model, *inputs, "_kv"), expected)


@pytest.mark.parametrize("name", ["fact_tt.pt", "uniadapter.pt"])
def test_a_checkpoint_for_another_model_changes_nothing(name):
    model = zoo.build("vit")
    with pytest.raises(pyfact.AdapterError, match=f"cannot load .*{name}"):
        pyfact.import_checkpoint(model, TINY.folder / name, scale=1.0)
    assert not hasattr(model, "pyfact")


@pytest.mark.parametrize(
    "content, message",
    [
        ({"weight": torch.zeros(1)}, "has neither"),
        ({"FacTu.weight": torch.zeros(2, 32)}, "missing 'FacTv.weight'"),
        ([1, 2], "holds a list"),
        (torch.nn.Linear(1, 1), "tensors alone"),
        (b"not a checkpoint", "damaged"),
    ],
)
def test_foreign_files_are_refused(content, message, tmp_path):
    file = tmp_path / "foreign.pt"
    file.write_bytes(content) if isinstance(content, bytes) else torch.save(content, file)
    with pytest.raises(pyfact.AdapterError, match=message):
        pyfact.import_checkpoint(zoo.build("vit"), file, scale=1.0)
