"""A labelling job: from a table to scores and predictions."""

import csv
import io
import json
import shutil

import pytest
import torch
import torch.nn.functional as F
from PIL import Image, ImageOps

import pyfact
from pyfact.checkpoints import format as adapter_format
from pyfact.train.data.examples import CLASSES, MULTI_LABEL, Example, Splits
from pyfact.train.results.printer import Printer
from pyfact.train.run import loop
from pyfact.train.settings import Settings
from pyfact.train.tasks import TASKS, classification
from pyfact.train.tasks.runner import make_accelerator
from tests.train.conftest import COLOURS, metrics_of, run_pyfact, save, scene, swatch, write_table

NEXT = {"red": "green", "green": "blue", "blue": "red"}


def rows_of(colours, indices, split, name=lambda colour: colour):
    return [(colours / colour / f"{index}.png", name(colour), split) for colour in COLOURS for index in indices]


def lines_of(printed):
    return [json.loads(line) for line in printed.splitlines()]


def task_on(vit, examples, kind=CLASSES, **settings):
    return TASKS[kind](Settings(str(vit), data="", **settings), Splits(kind, "", examples))


def test_validation_data_chooses_the_epoch_and_test_data_never_does(finetune, colours, tmp_path, monkeypatch):
    evaluate, heads = classification.Classification.evaluate, []

    def best_in_epoch_two(task, runner, examples):
        evaluation = evaluate(task, runner, examples)
        if examples is task.data.val or examples is task.data.test:
            heads.append((len(examples), task.model.classifier.weight.detach().clone()))
            evaluation.scores["accuracy"] = [0.6, 0.6, 0.5][len(heads) - 1]
        return evaluation

    monkeypatch.setattr(classification.Classification, "evaluate", best_in_epoch_two)
    rows = rows_of(colours, range(6), "train") + rows_of(colours, range(8, 11), "test")
    for validation, scored, epoch in ((rows_of(colours, (6, 7), "val"), 6, 2), ([], 9, 3)):
        heads.clear()
        table = write_table(tmp_path / "t.csv", "image,label,split", rows + validation)
        line, metrics = finetune(table, "--epochs", 3, "--overwrite")
        assert [count for count, _ in heads] == [scored] * 3
        assert (metrics["best_epoch"], metrics["scored_on"], metrics["test_examples"]) == (epoch, "test", 9)
        assert adapter_format.read(tmp_path / "run").tensors["head.classifier.weight"].equal(heads[epoch - 1][1])
        assert metrics["per_class"]["red"] == {"precision": 1, "recall": 1, "count": 3} and "warning" not in line


def test_the_last_line_warns(finetune, colours):
    line, metrics = finetune(colours, "--lr", 0, "--epochs", 1)
    assert line.endswith("; warning: never predicted: green, red; warning: the score is no better than chance")
    assert metrics["balanced_accuracy"] == pytest.approx(1 / 3)


def test_evaluate_gives_the_runs_scores_and_the_wrong_files(command, run, colours, tmp_path):
    rows = rows_of(colours, [0], "train", NEXT.get) + rows_of(colours, [1, 2], "test")
    table = write_table(tmp_path / "t.csv", "path,label,split", [*rows, (colours / "red/3.png", "blue", "test")])
    printed = command("evaluate", run, "--data", table, "--include-trained", "--out", tmp_path / "scores.json")
    assert "1 of 7 wrong" in printed
    report = json.loads((tmp_path / "scores.json").read_bytes())
    assert (report["accuracy"], report["balanced_accuracy"]) == pytest.approx((6 / 7, 8 / 9))
    (prediction,) = lines_of(command("predict", run, colours / "red/3.png", "--format", "json"))
    probability = pytest.approx(prediction["probabilities"][0], abs=1e-5)
    assert report["wrong"] == [
        {"file": prediction["file"], "label": "blue", "predicted": "red", "probability": probability}
    ]
    assert (tmp_path / "scores.confusion.png").exists()

    with pytest.raises(SystemExit, match="is no earlier evaluation"):
        command("evaluate", run, "--data", table, "--out", table)
    with pytest.raises(SystemExit, match="does not know: pink"):
        command("evaluate", run, "--data", write_table(table, "path,label", [(colours / "red/3.png", "pink")]))


def test_several_labels(finetune, command, colours, tmp_path):
    labels = {"red": "warm;bright", "green": "bright", "blue": ""}
    rows = rows_of(colours, range(9), "train", labels.get) + rows_of(colours, (9, 10), "valid", labels.get)
    line, metrics = finetune(write_table(tmp_path / "t.csv", "image,labels,split", rows), "--epochs", 5, "--balance")
    assert (metrics["mean_average_precision"], metrics["accuracy"], metrics["scored_on"]) == (1, 1, "val")
    assert "which the same data chose" in line
    files = [colours / colour / "0.png" for colour in COLOURS]
    found = lines_of(command("predict", tmp_path / "run", *files, "--format", "json"))
    assert [sorted(line["labels"]) for line in found] == [["bright", "warm"], ["bright"], []]
    assert min(found[0]["probabilities"]) > 0.5
    assert command("predict", tmp_path / "run", files[2]) == f"{files[2]}\t\t\n"


def test_predict_over_a_folder(command, run, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    names = {"=cmd, x.png": "red", "a/2\n.PNG": "green", "a/b/10.heic": "blue"}
    for name, colour in names.items():
        save(tmp_path / name, swatch(colour))
    (tmp_path / "notes.txt").write_text("x")
    found = lines_of(command("predict", run, ".", "--top-k", 9, "--format", "json"))
    assert {line["file"]: line["labels"][0] for line in found} == names
    for line in found:
        assert line["probabilities"] == sorted(line["probabilities"], reverse=True)
        assert sum(line["probabilities"]) == pytest.approx(1, abs=1e-5)
    rows = list(csv.reader(io.StringIO(command("predict", run, ".", "--top-k", 2, "--format", "csv"))))
    assert rows[:2] == [
        ["file", "label", "probability"],
        ["'=cmd, x.png", "red", f"{found[0]['probabilities'][0]:.4f}"],
    ]
    assert len(rows) == 7

    (tmp_path / "a" / "1.png").write_text("<html>")
    with pytest.raises(SystemExit, match="^1$"):
        run_pyfact("predict", run, "a", "absent.png")
    printed, errors = capsys.readouterr()
    assert [line.split("\t")[:2] for line in printed.splitlines()] == [["a/2\\n.PNG", "green"], ["a/b/10.heic", "blue"]]
    assert "a/1.png" in errors and "absent.png does not exist" in errors


@pytest.mark.parametrize("name", ["a;=1.png", "a\r=1.png", "a\t=1.png"])
def test_no_separator_of_a_spreadsheet_cuts_a_name(name, capsys):
    Printer("csv", [name, "x"])
    assert capsys.readouterr().out == f'"{name}","x"\n'


def test_output_is_utf_8_in_any_locale(run, tmp_path, monkeypatch):
    file, output = save(tmp_path / "赤.png"), io.TextIOWrapper(io.BytesIO(), "ascii")
    monkeypatch.setattr("sys.stdout", output)
    run_pyfact("predict", run, file)
    assert output.buffer.getvalue().decode().startswith(f"{file}\tred\t")


def test_going_on_from_an_adapter_keeps_its_rows_and_adds_classes(command, run, colours, tmp_path):
    shutil.copytree(colours / "red", tmp_path / "data" / "red")
    for index in range(5):
        save(tmp_path / "data" / "amber" / f"{index}.png", Image.new("RGB", (8, 8), (250, 200 + index, 0)))
    arguments = "finetune", "--from", run, "--data", tmp_path / "data", "--out"
    printed = command(*arguments, tmp_path / "still", "--lr", 0, "--epochs", 1)
    assert "warning: trained without images of blue, green" in printed.splitlines()[-1]
    old, new = (adapter_format.read(folder) for folder in (run, tmp_path / "still"))
    assert (new.labels, new.config) == (["blue", "green", "red", "amber"], old.config)
    assert new.metadata["preprocess"] == old.metadata["preprocess"]
    for name, tensor in old.tensors.items():
        assert new.tensors[name][: len(tensor)].equal(tensor) and not new.tensors[name][len(tensor) :].any()
    command(*arguments, tmp_path / "more", "--lr", 0.02, "--batch-size", 4, "--epochs", 2)
    assert metrics_of(tmp_path / "more")["per_class"]["amber"]["recall"] == 1
    with pytest.raises(SystemExit, match="keeps the adapter's config.*leave out --rank"):
        command(*arguments, tmp_path / "other", "--rank", 2)


def test_balance_weighs_classes_equally(vit):
    examples = [Example(scene(seed), label) for seed, label in enumerate("aaab")]
    task = task_on(vit, examples)
    torch.nn.init.normal_(task.model.classifier.weight)
    task.balance()
    batch = task.collate(examples)
    losses = F.cross_entropy(task.model(batch["pixels"]).logits, batch["labels"], reduction="none")
    torch.testing.assert_close(task.loss(batch), (losses[:3].mean() + losses[3]) / 2)

    task = task_on(vit, [Example(scene(), labels) for labels in (("a",), (), (), ())], MULTI_LABEL)
    task.balance()
    task.loss(task.collate(task.data.train)).backward()
    assert task.model.classifier.bias.grad.item() == 0  # at even odds, one presence pulls as hard as three absences


def test_only_training_images_are_augmented(vit):
    picture = ImageOps.flip(Image.linear_gradient("L")).rotate(90)
    examples = [Example(picture, label) for label in "ab"] * 10
    plain = task_on(vit, examples).train().collate(examples)["pixels"]
    task = task_on(vit, examples, augment=True)
    assert task.eval().collate(examples)["pixels"].equal(plain)
    varied = task.train().collate(examples)["pixels"]
    slopes = varied[:, 0, 0, -1] - varied[:, 0, 0, 0]
    assert slopes.min() < 0 < slopes.max() and len(slopes.abs().unique()) > 3


@pytest.mark.parametrize("steady", [True, False])
def test_the_steady_recipe_holds_back_the_head_and_the_shared_factors_and_clips(steady, vit, monkeypatch):
    task = task_on(vit, [Example(swatch(colour), colour) for colour in (*COLOURS, "red")])
    pyfact.apply(task.model, pyfact.FacTConfig())
    task.model.vit.layernorm.weight.zero_()
    task.model.vit.layernorm.bias.fill_(8)  # the head's features
    seen = []

    def step(optimizer):
        seen.append(torch.nn.utils.get_total_norm([p.grad for p in task.parameters() if p.grad is not None]))
        seen.append({id(p): group["lr"] for group in optimizer.param_groups for p in group["params"]})

    monkeypatch.setattr(torch.optim.AdamW, "step", lambda optimizer, *_: step(optimizer))
    loop.fit(make_accelerator(), task, Settings(lr=0.1, epochs=1, steady=steady), scored_epochs=(), quiet=True)
    norm, rates = seen
    assert (norm <= 1 + 1e-6) == steady
    by_name = {name.rpartition(".")[2]: rates[id(p)] for name, p in task.named_parameters() if p.requires_grad}
    head, shared = (1.2 / 32 / 8, 3e-3 * 384 / 32) if steady else (0.1, 0.1)
    assert by_name == pytest.approx({"weight": head, "bias": head, "u": shared, "v": shared, "core": 0.1})
