"""Other backbones, and the preprocessing that goes with each."""

import json
import shutil

import pytest
import torch
import transformers as hf

import pyfact
from pyfact.train.media.preprocessing import preprocess_for
from pyfact.train.pretrained.classifiers import load_classifier
from pyfact.train.settings import Settings
from tests import zoo
from tests.train.conftest import COLOURS, save, scene

PROCESSING = [{}, {"do_normalize": False}, {"image_mean": 0.4, "image_std": 0.3}, {"do_rescale": False}]


def probabilities(command, adapter, file, *options):
    line = json.loads(command("predict", adapter, file, "--top-k", 99, "--format", "json", *options))
    return dict(zip(line["labels"], line["probabilities"], strict=True))


def save_from_python(backbone, folder):
    """Returns what the adapted model gives for `scene()` behind the backbone's processor."""
    model = pyfact.apply(load_classifier(str(backbone), list(COLOURS)), pyfact.FacTConfig(rank=2))
    for parameter in model.pyfact.parameters():
        parameter.data.normal_(std=0.2)
    pyfact.save_adapter(model, folder, labels=list(COLOURS))
    pixels = hf.AutoImageProcessor.from_pretrained(backbone)(scene(), return_tensors="pt").pixel_values
    return pytest.approx(dict(zip(COLOURS, model(pixels).logits.softmax(1)[0].tolist(), strict=True)), abs=1e-5)


@pytest.fixture
def cropping_vit(vit, tmp_path):
    shutil.copytree(vit, tmp_path / "vit")
    hf.BitImageProcessor(size={"shortest_edge": 20}, crop_size=16, image_mean=0.4).save_pretrained(tmp_path / "vit")
    return tmp_path / "vit"


@pytest.mark.parametrize("backbone", ["cropping_vit", "timm_vit"])
def test_an_adapter_from_python_keeps_its_backbones_processor(backbone, request, command, colours, tmp_path):
    expected, file = (
        save_from_python(request.getfixturevalue(backbone), tmp_path / "a"),
        save(tmp_path / "a.png", scene()),
    )
    assert probabilities(command, tmp_path / "a", file) == expected
    options = "--data", colours, "--epochs", 1, "--lr", 0, "--augment"
    command("finetune", "--from", tmp_path / "a", *options, "--out", tmp_path / "b")
    assert probabilities(command, tmp_path / "b", file) == expected
    command("export", tmp_path / "b", "--to", "merged", "--out", tmp_path / "merged")
    exported = hf.pipeline("image-classification", str(tmp_path / "merged"))(str(file))
    assert {entry["label"]: entry["score"] for entry in exported} == expected


def test_an_adapter_from_python_is_served_by_its_problem_type(cropping_vit, command, tmp_path):
    model = pyfact.apply(load_classifier(str(cropping_vit), list(COLOURS)), pyfact.FacTConfig(rank=2))
    for problem_type in ("multi_label_classification", "regression"):
        model.config.problem_type = problem_type
        pyfact.save_adapter(model, tmp_path / problem_type)
    pixels = hf.AutoImageProcessor.from_pretrained(cropping_vit)(scene(), return_tensors="pt").pixel_values
    expected = dict(zip(COLOURS, model(pixels).logits.sigmoid()[0].tolist(), strict=True))
    file = save(tmp_path / "a.png", scene())
    assert probabilities(command, tmp_path / "multi_label_classification", file) == pytest.approx(expected, abs=1e-5)
    with pytest.raises(SystemExit, match="is for regression, which this release has no commands for"):
        command("predict", tmp_path / "regression", file)


def test_an_unreadable_processor_is_an_error(cropping_vit, command, colours, tmp_path):
    save_from_python(cropping_vit, tmp_path / "a")
    (cropping_vit / "preprocessor_config.json").write_text('{"image_mean": [0.5,')
    with pytest.raises(SystemExit, match="preprocessor_config.json"):
        command("predict", tmp_path / "a", colours)
    with pytest.raises(SystemExit, match="preprocessor_config.json"):
        command("finetune", "--model", cropping_vit, "--data", colours, "--out", tmp_path / "run")


@pytest.mark.parametrize("processing", PROCESSING, ids=str)
def test_finetune_normalises_as_the_processor_does(processing, cropping_vit):
    processor = hf.ViTImageProcessor(size={"height": 16, "width": 16}, **processing)
    processor.save_pretrained(cropping_vit)
    model = load_classifier(str(cropping_vit), list(COLOURS))
    preprocess, picture = preprocess_for(model, Settings(str(cropping_vit))), scene().resize((16, 16))
    expected = processor(picture, return_tensors="pt").pixel_values[0]
    torch.testing.assert_close(preprocess.normalize(preprocess.prepare(picture)), expected)


def test_a_timm_model_at_another_size(timm_vit, finetune, command, colours, tmp_path):
    _, metrics = finetune(colours, "--model", timm_vit, "--image-size", 24)
    assert metrics["accuracy"] == 1 and metrics["preprocess"] == {"size": 24, "mean": [0.4] * 3, "std": [0.2] * 3}
    file = save(tmp_path / "a.png", scene())
    expected = probabilities(command, tmp_path / "run", file)
    command("export", tmp_path / "run", "--to", "merged", "--out", tmp_path / "merged")
    exported = hf.pipeline("image-classification", str(tmp_path / "merged"))(str(file))
    assert {entry["label"]: entry["score"] for entry in exported} == pytest.approx(expected, abs=1e-5)


def test_a_resnet_gets_one_sentence(finetune, colours, tmp_path):
    config = hf.ResNetConfig(embedding_size=4, hidden_sizes=[8, 8], depths=[2, 2])
    hf.ResNetForImageClassification(config).save_pretrained(tmp_path / "resnet")
    with pytest.raises(SystemExit, match="^error: .*resnet has no transformer blocks to adapt, so choose [^.]*$"):
        finetune(colours, "--model", tmp_path / "resnet")
    assert not (tmp_path / "run").exists()


def test_a_folder_named_as_the_hub_id_is_never_taken_in_silence(command, run, vit, colours, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    description = shutil.copytree(run, tmp_path / "run") / "adapter.json"
    description.write_text(description.read_text().replace(str(vit), "maker/vit"))
    shutil.copytree(vit, "maker/vit")
    file = colours / "red" / "0.png"
    assert probabilities(command, run, file) == probabilities(command, "run", file)
    assert f"read from the folder {tmp_path / 'maker/vit'}, not from the Hub" in command.notes
    zoo.build("vit", seed=1).save_pretrained("maker/vit")
    with pytest.raises(SystemExit, match="trained on the backbone maker/vit"):
        command("predict", "run", file)


def test_no_kernels_are_fetched_from_the_hub(vit, monkeypatch):
    asked = []
    monkeypatch.setattr(hf.PreTrainedModel, "set_use_kernels", lambda model, wanted, *_, **__: asked.append(wanted))
    load_classifier(str(vit), list(COLOURS))
    assert not any(asked) and len(asked) == 1
