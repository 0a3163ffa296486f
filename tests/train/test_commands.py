import json
import shutil

import pytest
import torch
from PIL import Image

from pyfact import FacTConfig
from pyfact.checkpoints import format as adapter_format
from pyfact.train.commands import finetune as finetuning
from pyfact.train.commands import vtab
from pyfact.train.run import loop
from pyfact.train.settings import METHODS, Settings
from pyfact.train.tasks import served
from pyfact.train.tasks.trained import Trained
from tests.train.conftest import COLOURS, metrics_of, swatch, write_table, write_video


@pytest.mark.parametrize("method", METHODS)
def test_finetune_then_predict(method, command, vit, colours, tmp_path):
    options = "--method", method, "--epochs", 2, "--batch-size", 13
    printed = command("finetune", "--model", vit, "--data", colours, "--out", tmp_path, *options)
    metrics = metrics_of(tmp_path)
    assert metrics["accuracy"] == 1 and metrics["history"][-1]["loss"] < metrics["history"][0]["loss"]
    assert f"images/s, {metrics['backend']} back end" in printed
    assert f"2 of 2 blocks fused on {metrics['backend']}; {metrics['precision']}" in printed
    assert not (tmp_path / "progress.pt").exists()
    lines = command("predict", tmp_path, *(colours / colour / "0.png" for colour in COLOURS)).splitlines()
    assert [line.split("\t")[1] for line in lines] == list(COLOURS)


def test_a_run_draws_its_curves_and_mistakes(run):
    assert Image.open(run / "curves.png").width > 500 and Image.open(run / "confusion.png").width > 300


def test_lora_is_lora_on_q_and_v_and_an_adapter_of_its_earlier_kind_goes_on(
    finetune, command, timm_vit, colours, tmp_path, monkeypatch
):
    finetune(colours, "--model", timm_vit, "--method", "lora", "--epochs", 1)
    stored = adapter_format.read(tmp_path / "run")
    assert (stored.config.format, stored.config.roles) == ("lora", ("q", "v"))
    assert metrics_of(tmp_path / "run")["trainable_parameters"] == 2 * 2 * (2 * 8 * 24) + 3 * 25

    earlier = FacTConfig("matrix_batch", 8, roles=("q", "v"))
    with monkeypatch.context() as patch:
        patch.setattr(Settings, "adapter_config", lambda *_: earlier)
        _, metrics = finetune(colours, "--method", "lora", out=tmp_path / "old")
    assert json.loads(command("evaluate", tmp_path / "old", "--data", colours))["accuracy"] == metrics["accuracy"]
    finetune(colours, "--from", tmp_path / "old", "--method", "lora", "--epochs", 1, out=tmp_path / "on")
    assert adapter_format.read(tmp_path / "on").config == earlier


@pytest.mark.skipif(torch.cuda.is_available(), reason="the run would take the GPU")
@pytest.mark.parametrize(
    "native, asked, taken", [(True, "auto", "bf16"), (False, "auto", "fp32"), (True, "fp32", "fp32")]
)
def test_auto_takes_bf16_on_a_cpu_that_has_it(native, asked, taken, finetune, colours, tmp_path, monkeypatch):
    monkeypatch.setattr(loop.processor, "is_native", lambda dtype: native or dtype == torch.float32)
    _, metrics = finetune(colours, "--precision", asked, "--epochs", 1)
    assert (metrics["precision"], metrics["accuracy"]) == (taken, 1)
    saved = adapter_format.read(tmp_path / "run").tensors.values()  # none of the weights that were cast for the run
    assert sum(tensor.numel() for tensor in saved) == metrics["trainable_parameters"]


def test_an_earlier_run_is_kept(finetune, run, colours, tmp_path):
    out = shutil.copytree(run, tmp_path / "run")
    with pytest.raises(SystemExit, match="holds an earlier run.*--overwrite"):
        finetune(colours, "--epochs", 1)
    assert len(metrics_of(out)["history"]) == 4
    finetune(colours, "--epochs", 1, "--overwrite")
    assert len(metrics_of(out)["history"]) == 1


def test_a_killed_run_ends_as_an_unbroken_one(command, vit, colours, tmp_path, monkeypatch):
    noise = "--dropout", 0.2, "--drop-path", 0.3
    arguments = "finetune", "--model", vit, "--data", colours, "--epochs", 4, *noise, "--out"
    command(*arguments, tmp_path / "unbroken")
    train_epoch, seen = loop.Training.epoch, []

    def dying(training, epoch, advance):
        seen.append(epoch)
        loss = train_epoch(training, epoch, advance)
        if seen == [0, 1, 2]:
            raise SystemExit("killed")
        return loss

    monkeypatch.setattr(loop.Training, "epoch", dying)
    with pytest.raises(SystemExit, match="killed"):
        command(*arguments, tmp_path / "broken")
    with pytest.raises(SystemExit, match="holds an earlier run"):
        command(*arguments, tmp_path / "broken", "--rank", 2)
    command(*arguments, tmp_path / "broken")
    assert seen == [0, 1, 2, 2, 3]
    resumed, unbroken = (adapter_format.read(tmp_path / name).tensors for name in ("broken", "unbroken"))
    torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)


def test_bad_input_gets_a_message(command, vit, colours, tmp_path):
    shutil.copytree(colours, tmp_path / "data")
    (tmp_path / "data" / "red" / "3.png").write_bytes(b"\x89PNG broken")
    base = "finetune", "--model", vit, "--out", tmp_path / "out", "--data"
    for arguments, message in [
        ((*base, tmp_path / "data"), "cannot be read.*\n.*cannot read the image .*3.png"),
        ((*base, tmp_path / "nothing"), "there is no folder"),
        ((*base, colours / "red"), "one sub-folder per class"),
        ((*base, colours, "--rank", 999), "rank must be from 1 to 128"),
        ((*base, colours, "--method", "cp"), "method must be one of"),
        ((*base, colours, "--epochs", 0), "epochs must be from 1"),
        ((*base, colours, "--image-size", 4), "below this model's patch size"),
        (("predict", colours, colours / "red" / "0.png"), "not a pyfact adapter"),
        (("predict", colours, "missing.png"), "missing.png does not exist"),
    ]:
        with pytest.raises(SystemExit, match=f"error: .*{message}"):
            command(*arguments)


def test_info(command):
    assert "float32: cpp for matrix_batch_linear, pfa" in command("info")


@pytest.fixture
def media(tmp_path):
    """For each colour, an image, a video and a folder of frames."""
    for colour in COLOURS:
        swatch(colour).save(tmp_path / f"{colour}.png")
        write_video(tmp_path / f"{colour}.mp4", [swatch(colour, seed) for seed in range(5)])
        (tmp_path / colour).mkdir()
        for index in range(2):
            swatch(colour, index).save(tmp_path / colour / f"{index}.png")
    return tmp_path


@pytest.fixture
def only_the_end(monkeypatch):
    """A run of many short epochs neither scores nor stores them."""
    monkeypatch.setattr(finetuning, "fit", lambda *args, **_: loop.fit(*args, scored_epochs=(), quiet=True))


def test_questions(command, blip, media, only_the_end):
    rows = [f"{colour}{suffix},what colour?,{colour}" for colour in COLOURS for suffix in (".png", ".mp4", "")]
    (media / "rows.csv").write_text("\n".join(["media,question,answer", *rows]))
    options = "--data", media / "rows.csv", "--eval-data", media / "rows.csv", "--frames", 3, "--out", media / "run"
    command("finetune", "--model", blip, *options, "--epochs", 20, "--lr", 0.02, "--scale", 1)
    assert metrics_of(media / "run")["accuracy"] == 1
    printed = command(
        "predict", media / "run", media / "blue.mp4", "--question", "what colour?", "--plot", media / "w.png"
    )
    assert printed.split("\t")[1:] == ["what colour?", "blue\n"] and Image.open(media / "w.png").width > 300
    (media / "videos").mkdir()
    for colour in ("red", "green"):
        shutil.copy(media / f"{colour}.mp4", media / "videos")
    printed = command("predict", media / "run", media / "videos", "--question", "what colour?", "--format", "json")
    assert [json.loads(line)["answer"] for line in printed.splitlines()] == ["green", "red"]
    (media / "odd.csv").write_text("media,question,answer\nred.png,what colour?,Red.\nblue,what colour?,-blue 3")
    report = json.loads(command("evaluate", media / "run", "--data", media / "odd.csv"))
    assert (report["accuracy"], [wrong["predicted"] for wrong in report["wrong"]]) == (0.5, ["blue"])
    with pytest.raises(SystemExit, match="give --question"):
        command("predict", media / "run", media / "blue.mp4")


def test_a_long_answer_is_not_cut_short(finetune, blip, media):
    rows = [(f"{colour}.png", "what colour?", f"{colour} " * 20) for colour in COLOURS]
    finetune(write_table(media / "t.csv", "image,question,answer", rows), "--model", blip, "--epochs", 1)
    assert served(Trained(str(media / "run"))).answer_tokens == 21


def test_retrieval(command, blip, media, only_the_end):
    rows = [
        {"media": colour + suffix, "caption": f"a {colour} square", "split": "test" if suffix == "" else "train"}
        for colour in COLOURS
        for suffix in (".png", ".mp4", "")
    ]
    (media / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    options = "--data", media / "rows.jsonl", "--frames", 3, "--out", media / "run"
    command("finetune", "--model", blip, *options, "--epochs", 30, "--lr", 0.02, "--scale", 1)
    assert [metrics_of(media / "run")[f"R@{k}"] for k in (1, 5, 10)] == [1, 1, 1]
    lines = command(
        "predict", media / "run", media / "red.mp4", "--caption", "a red square", "--caption", "a blue square"
    )
    right, wrong = (float(line.split("\t")[2]) for line in lines.splitlines())
    assert right > 0.5 > wrong
    again = "--data", media / "rows.jsonl", "--epochs", 1, "--lr", 0, "--out", media / "again"
    command("finetune", "--from", media / "run", *again)
    assert (metrics_of(media / "again")["R@1"], metrics_of(media / "again")["settings"]["frames"]) == (1, 3)
    with pytest.raises(SystemExit, match="trained for retrieval, and this is data for classification"):
        command("finetune", "--from", media / "run", "--out", media / "digits")
    with pytest.raises(SystemExit, match="only a classifier exports to ONNX"):
        command("export", media / "run", "--to", "onnx", "--out", media / "onnx")


def test_the_vtab_average_is_over_groups():
    scores = {"cifar": 0.9, "oxford_iiit_pet": 0.7, "eurosat": 0.5, "clevr_count": 0.2, "mine": 0.0}
    summary = vtab.summarize({name: {"accuracy": score, "rank": 8, "scale": 1.0} for name, score in scores.items()})
    assert summary["average"] == pytest.approx(0.5)
    assert "covers 4 of the 19" in vtab.format_table(summary)


def test_the_vtab_recipe(command, vit, colours, tmp_path, monkeypatch):
    lists = {"train800": range(6), "val200": range(6, 8), "train800val200": range(8), "test": range(8, 11)}
    for task in ("dtd", "kitti"):
        (tmp_path / task).mkdir()
        for name, indices in lists.items():
            lines = [
                f"{colours / colour / f'{i}.png'} {label}" for label, colour in enumerate(COLOURS) for i in indices
            ]
            (tmp_path / task / f"{name}.txt").write_text("\n".join(lines))
    out, runs, finetune = tmp_path / "out", [], vtab.finetune
    monkeypatch.setattr(vtab, "finetune", lambda *args, **rest: (runs.append(args[1]), finetune(*args, **rest))[1])
    scales = "--scale", 0.1, "--scale", 10
    arguments = "vtab", tmp_path, "--model", vit, "--epochs", 1, "--image-size", 16, *scales, "--out", out
    printed = command(*arguments)
    assert "average of the group means" in printed and len(runs) == 6
    assert all(f"writing to {folder}\n" in printed for folder in runs)
    search = {scale: metrics_of(out / "dtd" / "search" / f"rank8-scale{scale}") for scale in (0.1, 10)}
    final = metrics_of(out / "dtd")
    assert [(m["train_examples"], m["test_examples"]) for m in (search[10], final)] == [(18, 6), (24, 9)]
    assert final["settings"]["scale"] == max(search, key=lambda scale: search[scale]["accuracy"])
    assert (final["settings"]["dropout"], final["settings"]["drop_path"], final["settings"]["lr"]) == (0.1, 0.1, 1e-3)
    assert Trained(str(out / "dtd")).config.init == "authors" and not final["settings"]["steady"]
    (out / "kitti" / "metrics.json").unlink()
    command(*arguments, "--overwrite")
    assert runs[6:] == [out / "kitti"]


def test_the_start_and_the_recipe_can_be_chosen(finetune, colours):
    _, metrics = finetune(
        colours, "--preset", "vtab", "--epochs", 1, "--image-size", 16, "--init", "xavier", "--steady"
    )
    assert (metrics["settings"]["init"], metrics["settings"]["steady"]) == ("xavier", True)
