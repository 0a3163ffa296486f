import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers as hf

from pyfact.train.commands import export
from tests.train.conftest import save, scene

RELEASED = Path(__file__).parent / "released"


def names_in(folder):
    return {file.name for file in folder.iterdir()}


def test_merged_and_lora(command, run, vit, colours, tmp_path):
    peft, image = pytest.importorskip("peft"), colours / "blue" / "1.png"
    _, label, probability = command("predict", run, image).split()
    for target in ("merged", "lora"):
        command("export", run, "--to", target, "--out", tmp_path / target)
        assert "cannot treat transparency" in command.notes
    (best, *_) = hf.pipeline("image-classification", str(tmp_path / "merged"))(str(image))
    assert (best["label"], best["score"]) == (label, pytest.approx(float(probability), abs=1e-3))
    pixels = torch.randn(2, 3, 16, 16)
    lora = peft.PeftModel.from_pretrained(hf.AutoModelForImageClassification.from_pretrained(vit), tmp_path / "lora")
    merged = hf.AutoModelForImageClassification.from_pretrained(tmp_path / "merged")
    torch.testing.assert_close(lora(pixels).logits, merged(pixels).logits, rtol=0, atol=1e-4)
    with pytest.raises(SystemExit, match="is not empty"):
        command("export", run, "--to", "lora", "--out", tmp_path / "merged")


@pytest.mark.parametrize("method, size", [("tt", 24), ("uniadapter", 16)])
def test_onnx_gives_what_predict_does_at_any_batch_size(method, size, finetune, command, colours, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    finetune(colours, "--method", method, "--image-size", size, "--epochs", 1, "--scale", 1)
    command("export", tmp_path / "run", "--to", "onnx")
    pictures = [scene(seed).resize((size, size)) for seed in range(5)]
    files = [save(tmp_path / f"{index}.png", picture) for index, picture in enumerate(pictures)]
    printed = command("predict", tmp_path / "run", *files, "--top-k", 3, "--format", "json")
    found = [
        dict(zip(line["labels"], line["probabilities"], strict=True)) for line in map(json.loads, printed.splitlines())
    ]
    labels = hf.AutoConfig.from_pretrained(tmp_path / "run-onnx").id2label.values()
    expected = np.array([[line[label] for label in labels] for line in found])
    pixels = hf.AutoImageProcessor.from_pretrained(tmp_path / "run-onnx")(pictures, return_tensors="np").pixel_values
    session = onnxruntime.InferenceSession(tmp_path / "run-onnx" / "model.onnx")
    for batch in (1, 5):
        (logits,) = session.run(["logits"], {"pixel_values": pixels[:batch]})
        np.testing.assert_allclose(torch.from_numpy(logits).softmax(1), expected[:batch], atol=1e-5)


def test_overwriting_removes_an_earlier_export_and_nothing_else(command, run, tmp_path):
    command("export", run, "--to", "merged", "--out", tmp_path / "fresh")
    out, own = tmp_path / "out", {"README.md", "model.onnx", "tokenizer.json"}
    command("export", run, "--to", "lora", "--out", out)
    for name in own:
        (out / name).write_text("mine")
    command("export", run, "--to", "merged", "--out", out, "--overwrite")
    assert names_in(out) == names_in(tmp_path / "fresh") | own
    (out / "model.safetensors").write_text("mine, since")
    with pytest.raises(SystemExit, match="holds model.safetensors.*remove it"):
        command("export", run, "--to", "lora", "--out", out, "--overwrite")
    assert names_in(out) == names_in(tmp_path / "fresh") | own


def test_the_first_releases_lora_export_is_told_from_one_of_pefts(command, run, tmp_path):
    config = json.loads((RELEASED / "adapter_config.json").read_bytes())
    (tmp_path / "adapter_model.safetensors").write_text("tensors")
    (tmp_path / "adapter_config.json").write_text(json.dumps(config | {"task_type": None}))
    with pytest.raises(SystemExit, match="holds adapter_config.json"):
        command("export", run, "--to", "merged", "--out", tmp_path, "--overwrite")
    shutil.copy(RELEASED / "adapter_config.json", tmp_path)
    command("export", run, "--to", "merged", "--out", tmp_path, "--overwrite")
    assert not list(tmp_path.glob("adapter*"))


def test_a_failed_export_changes_nothing(command, run, vit, tmp_path, monkeypatch):
    def failing(model):
        raise OSError("No space left on device")

    command("export", run, "--to", "lora", "--out", tmp_path)
    before = {file.name: file.read_bytes() for file in tmp_path.iterdir()}
    monkeypatch.setattr(export, "merge", failing)
    with pytest.raises(SystemExit, match="No space left"):
        command("export", run, "--to", "merged", "--out", tmp_path, "--overwrite")
    assert {file.name: file.read_bytes() for file in tmp_path.iterdir()} == before
    with pytest.raises(SystemExit, match="holds the adapter's backbone"):
        command("export", run, "--to", "merged", "--out", vit, "--overwrite")
