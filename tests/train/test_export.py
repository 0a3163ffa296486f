import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers as hf
from PIL import ExifTags, Image

from pyfact.train.commands import export
from pyfact.train.pretrained.classifiers import logits_of
from pyfact.train.pretrained.resizing import fixed_at_size
from pyfact.train.tasks import served
from pyfact.train.tasks.trained import Trained
from tests import zoo
from tests.oracle import ROOT
from tests.train.conftest import COLOURS, save, scene, write_table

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


def predicted(command, adapter, file):
    line = json.loads(command("predict", adapter, file, "--top-k", 9, "--format", "json"))
    return pytest.approx(dict(zip(line["labels"], line["probabilities"], strict=True)), abs=1e-5)


@pytest.mark.filterwarnings("ignore:Already found a `peft_config`")  # it is loaded with the backbone, and then again
@pytest.mark.parametrize("backbone, size", [("vit", 16), ("vit", 24), ("timm_vit", 24)])
def test_other_programs_open_the_exports_unaided(backbone, size, request, finetune, command, colours, tmp_path):
    """The backbone's own head has three classes, and this one two."""
    peft = pytest.importorskip("peft")
    for colour in ("red", "blue"):
        shutil.copytree(colours / colour, tmp_path / "data" / colour)
    finetune(tmp_path / "data", "--model", request.getfixturevalue(backbone), "--image-size", size, "--epochs", 1)
    file = save(tmp_path / "a.png", scene().resize((size, size)))
    expected = predicted(command, tmp_path / "run", file)
    for target in ("merged", "lora"):
        command("export", tmp_path / "run", "--to", target)
        found = hf.pipeline("image-classification", str(tmp_path / f"run-{target}"))(str(file))
        assert {entry["label"]: entry["score"] for entry in found} == expected
    pixels = hf.AutoImageProcessor.from_pretrained(tmp_path / "run-lora")(Image.open(file), return_tensors="pt")
    for opener in (hf.AutoModelForImageClassification, peft.AutoPeftModel):
        model = opener.from_pretrained(tmp_path / "run-lora")
        probabilities = model(**pixels).logits.softmax(1)[0].tolist()
        assert dict(zip(model.config.id2label.values(), probabilities, strict=True)) == expected


@pytest.mark.filterwarnings("ignore:Already found a `peft_config`")
@pytest.mark.parametrize("size", [16, 24])
def test_blips_exports_see_as_it_was_trained_to(size, finetune, command, blip, colours, tmp_path):
    peft = pytest.importorskip("peft")
    rows = [(file, "what colour?", file.parent.name) for file in sorted(colours.glob("*/[01].png"))]
    table = write_table(tmp_path / "t.csv", "image,question,answer", rows)
    finetune(table, "--model", blip, "--method", "lora", "--image-size", size, "--epochs", 1)
    pixels = torch.randn(1, 3, size, size)
    expected = served(Trained(str(tmp_path / "run"))).model.vision_model(pixels, interpolate_pos_encoding=True)[0]
    for target, opener in (("merged", hf.BlipForQuestionAnswering), ("lora", peft.AutoPeftModel)):
        command("export", tmp_path / "run", "--to", target)
        found = opener.from_pretrained(tmp_path / f"run-{target}").vision_model(pixels)[0]
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-4)
    assert (tmp_path / "run-lora" / export.BACKBONE).exists() == (size != 16)


@pytest.mark.parametrize("name", ["clip", "siglip", "deit", "ijepa", "dinov2"])
def test_a_model_is_fixed_at_another_size(name):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 16, "patch_size": 8}
    config = hf.AutoConfig.for_model(name, **({"vision_config": sizes} if name in ("clip", "siglip") else sizes))
    model = zoo.redraw(getattr(hf, type(config).__name__.replace("Config", "ForImageClassification"))(config)).eval()
    pixels = torch.randn(2, 3, 32, 32)
    expected = model(pixels, interpolate_pos_encoding=True).logits
    torch.testing.assert_close(fixed_at_size(model, 32, logits_of)(pixels).logits, expected)


def test_a_model_that_cannot_be_fixed_at_a_size_is_refused(vit):
    def see(model, pixels, stretched):
        return logits_of(model, pixels, stretched) + stretched

    with pytest.raises(ValueError, match="cannot hold a ViTForImageClassification that is fixed at 24 px"):
        fixed_at_size(hf.ViTForImageClassification.from_pretrained(vit), 24, see)


def check_the_manuals_example(command, adapter):
    """On a photo that is stored on its side, and on a transparent one."""
    (example,) = re.findall(r"```python\n(import onnxruntime.*?)```", (ROOT / "docs/commands.md").read_text(), re.S)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    clear = scene().convert("RGBA")
    clear.paste((0, 0, 0, 0), (0, 0, 24, 32))
    for picture, options in ((scene(), {"exif": exif}), (clear, {})):
        picture.resize((24, 24)).save("photo.jpg", "PNG", **options)
        found = {}
        exec(example, found)
        probabilities = torch.from_numpy(found["logits"]).softmax(1)[0].tolist()
        assert dict(zip(sorted(COLOURS), probabilities, strict=True)) == predicted(command, adapter, "photo.jpg")


@pytest.mark.parametrize("method, size", [("tt", 24), pytest.param("uniadapter", 16, marks=pytest.mark.slow)])
def test_onnx_gives_what_predict_does_at_any_batch_size(
    method, size, finetune, command, colours, tmp_path, monkeypatch
):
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
    if size == 24:
        monkeypatch.chdir(tmp_path)
        Path("run-onnx").rename("shop-onnx")
        check_the_manuals_example(command, "run")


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


def test_a_lora_folder_that_no_list_names_is_left_alone(command, run, tmp_path):
    shutil.copy(RELEASED / "adapter_config.json", tmp_path)
    with pytest.raises(SystemExit, match="holds adapter_config.json.*remove it"):
        command("export", run, "--to", "merged", "--out", tmp_path, "--overwrite")
    assert names_in(tmp_path) == {"adapter_config.json"}


@pytest.mark.parametrize("arrived", [0, 2])
def test_a_killed_export_does_not_block_the_next(arrived, command, run, tmp_path):
    command("export", run, "--to", "merged", "--out", tmp_path / "whole")
    out = tmp_path / "out"
    draft = shutil.copytree(tmp_path / "whole", out / ".export.7dc5cf3f.part")
    for file in sorted(draft.iterdir())[:arrived]:
        file.rename(out / file.name)
    for lock in (".lock", ".pyfact-writing.lock"):
        (out / lock).touch()
    command("export", run, "--to", "merged", "--out", out)
    assert names_in(out) == names_in(tmp_path / "whole")
    draft.mkdir()
    with pytest.raises(SystemExit, match="is not empty"):
        command("export", run, "--to", "lora", "--out", out)


@pytest.mark.parametrize("target", export.TARGETS)
@pytest.mark.parametrize("value", [torch.nan, 3e38], ids=["a NaN weight", "outputs that overflow"])
def test_a_broken_model_replaces_no_export(target, value, command, run, tmp_path, monkeypatch):
    def broken(trained):
        task = served(trained)
        task.model.vit.layernorm.weight.data.fill_(value)
        return task

    command("export", run, "--to", "merged", "--out", tmp_path)
    before = {file.name: file.read_bytes() for file in tmp_path.iterdir()}
    monkeypatch.setattr(export, "served", broken)
    with pytest.raises(SystemExit, match="not exporting: .*NaN"):
        command("export", run, "--to", target, "--out", tmp_path, "--overwrite")
    assert {file.name: file.read_bytes() for file in tmp_path.iterdir()} == before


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
