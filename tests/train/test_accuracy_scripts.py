"""The scripts behind the pages on accuracy, on tiny models and made-up idx files."""

import gzip
import json
import shutil
from collections import Counter

import numpy as np
import pytest
import torch
import transformers as hf

from benchmarks.accuracy import common, defaults, int8, language, questions, vtab
from benchmarks.report.accuracy import accuracy_table, by_method, defaults_table, search_table, vtab_table
from benchmarks.report.int8 import training_table
from benchmarks.report.language import loss_table
from pyfact.train.settings import Settings
from tests import words, zoo
from tests.train.conftest import COLOURS, metrics_of


@pytest.fixture
def data(tmp_path):
    """Training images are dark and test images bright, so that a test can tell which a run was given."""
    for split, lowest in (("train", 0), ("t10k", 200)):
        pixels = np.random.default_rng(0).integers(lowest, lowest + 50, (40, 28, 28), dtype=np.uint8)
        (tmp_path / f"{split}-images-idx3-ubyte.gz").write_bytes(gzip.compress(bytes(16) + pixels.tobytes()))
        (tmp_path / f"{split}-labels-idx1-ubyte.gz").write_bytes(gzip.compress(bytes(8) + bytes(range(10)) * 4))
    return tmp_path


def arguments(model, data, **sizes):
    options = {"model": model, "data": data, "out": data / "runs.json", "image_size": 16, "epochs": 1} | sizes
    return [str(part) for name, value in options.items() for part in (f"--{name.replace('_', '-')}", value)]


def runs_in(data):
    return json.loads((data / "runs.json").read_bytes())["runs"]


def test_the_default_is_compared_with_the_best_scale_and_other_rates(data, monkeypatch):
    def train(settings, _):
        if settings.scale == 100:
            raise FloatingPointError
        assert (settings.init == "authors") == (settings.scale is not None)
        return None, {"accuracy": settings.lr + (settings.scale or 0) / 20 + settings.seed / 10}

    monkeypatch.setattr(common, "train_classifier", train)
    given = [*arguments("model", data, seeds=2), "--only", "Fashion"]
    defaults.main(given)
    cells = defaults_table({"runs": runs_in(data)}).splitlines()[2].strip("| ").split(" | ")
    assert cells[1:4] == ["**5.1** (0.1, 10.1)", "**5.3** (0.3, 10.3)", "**8.0** (3.0, 13.0)"]
    assert cells[4] == "**55.1** (50.1, 60.1) at 10"
    with pytest.raises(SystemExit, match="another protocol"):
        defaults.main([*given, "--epochs", "2"])


@pytest.mark.slow
def test_the_vtab_row_chooses_on_val200_and_scores_the_test_list_once(vit, colours, tmp_path, monkeypatch):
    task = tmp_path / "task"
    task.mkdir()
    lists = {"train800": range(6), "val200": range(6, 8), "train800val200": range(8), "test": range(7, 11)}
    for name, indices in lists.items():
        lines = [f"{colours / own / f'{index}.png'} {label}" for label, own in enumerate(COLOURS) for index in indices]
        (task / f"{name}.txt").write_text("\n".join(lines))
    scored, evaluate = [], vtab.Classification.evaluate

    def watched(task, runner, examples):
        scored.append(len(examples))
        return evaluate(task, runner, examples)

    monkeypatch.setattr(vtab.Classification, "evaluate", watched)
    sizes = "--epochs", "2", "--search-epochs", "1", "--image-size", "16", "--search-image-size", "16"
    places = "--out", str(tmp_path / "runs.json"), "--adapters", str(tmp_path)
    vtab.main([str(task), "--model", str(vit), *sizes, *places, "--only", "TT|probe"])
    assert Counter(scored) == {6: 4, 9: 3, 3: 3}  # the trials, the new test pictures, and the copies
    runs = runs_in(tmp_path)
    trials = {name.rpartition("/")[2]: run["accuracy"] for name, run in runs.items() if name.startswith("val/")}
    best = max(trials, key=trials.get)
    rows = {"task-tt": ("int8", 2), "task-tt-in-bf16": ("bf16", 2), "task-tt-for-15-epochs": ("int8", 15)}
    for folder, (precision, epochs) in rows.items():
        settings = metrics_of(tmp_path / folder)["settings"]
        assert settings.items() >= {**vtab.METHODS["TT"][1][best], "precision": precision, "epochs": epochs}.items()
    assert runs["test/Linear probe"]["accuracy"] == 1
    assert vtab_table({"runs": runs}).count(f"| {best} |") == 3


def test_the_search_for_a_rate_walks_to_the_best(tmp_path, monkeypatch):
    monkeypatch.setattr(language, "train", lambda _, settings, data: {"loss": abs(settings.lr - 0.03)})
    log = common.RunLog(tmp_path / "runs.json", {})
    assert language.best_rate(log, "TT", Settings(lr=1e-3), None) == 0.03
    header = search_table(log.read(), str, float).splitlines()[0]
    assert header == "| method | 0.0003 | 0.001 | 0.003 | 0.01 | 0.03 | 0.1 |"


@pytest.mark.slow
def test_both_loras_learn_from_equal_tokens_and_parameters(tmp_path):
    torch.manual_seed(0)
    tokenizer = words.tokenizer()
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    zoo.redraw(hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=len(tokenizer), **sizes))).save_pretrained(
        tmp_path / "model"
    )
    tokenizer.save_pretrained(tmp_path / "model")
    for split, numbers in (("train", range(20)), ("test", range(20, 24))):
        rows = [json.dumps({"question": f"w{number}", "answer": "w1 w2 w3"}) for number in numbers]
        (tmp_path / f"{split}.jsonl").write_text("\n".join(rows))
    counts = "--search-rows", "8", "--val-rows", "4", "--train-rows", "16"
    places = "--model", str(tmp_path / "model"), "--out", str(tmp_path / "runs.json")
    language.main([str(tmp_path), *places, *counts, "--only", r"\bLoRA, rank 8|tokens"])
    runs = runs_in(tmp_path)
    ours, theirs, before = (runs[f"test/{name}"] for name in ("LoRA, rank 8", language.PEFT, language.BEFORE))
    assert (ours["parameters"], ours["tokens"]) == (theirs["parameters"], theirs["tokens"])
    assert max(ours["loss"], theirs["loss"]) < before["loss"] - 0.3
    (row,) = (line for line in loss_table({"runs": runs}).splitlines() if language.PEFT in line)
    assert row.endswith(f"| {theirs['loss']:.3f} | {runs[language.SPEEDS][language.PEFT]:.0f} | 1.00 |")


def test_the_constructed_questions(data):
    items, distractors = (common.fashion_mnist(data, split, 40) for split in ("train", "t10k"))
    rows = questions.questions(items, distractors)
    assert Counter(row.answer for row in rows if row.text.startswith("is this")) == {"yes": 5, "no": 5}
    for index, (row, (image, label, _)) in enumerate(zip(rows, items, strict=True)):
        assert [frame is image for frame in row.media] == [place == index % 3 for place in range(3)]
        assert row.answer in (label, "yes" if row.text == f"is this a {label}?" else "no")


@pytest.mark.slow
def test_the_blip_experiment(blip, data):
    given = arguments(blip, data, train_images=20, test_images=6, train_clips=20, test_clips=6, seeds=1)
    questions.main([*given, "--only", "images/"])
    on_images = runs_in(data)
    counts = {name.split("/")[1]: run["parameters"] for name, run in on_images.items()}
    assert counts["Before training"] == 0 and 3 * counts["UniAdapter"] == 2 * counts["Three separate adapters"]
    losses = {name.split("/")[1]: run.get("loss") for name, run in on_images.items()}
    assert len(set(losses.values())) == 4

    questions.main(given)
    runs = runs_in(data)
    assert runs.items() > on_images.items()
    assert runs["clips/Trained on clips, without PFA/0"]["item_weight"] == pytest.approx(1)
    with_pfa = runs["clips/Trained on clips, with PFA/0"]
    assert with_pfa["item_weight"] != pytest.approx(1, abs=1e-3)

    shutil.rmtree(data / "runs.adapters")
    (data / "runs.json").unlink()
    questions.main([*given, "--only", "with PFA"])
    assert [run["loss"] for run in runs_in(data).values()] == [with_pfa["loss"]]


def test_a_log_keeps_what_another_process_adds(tmp_path):
    mine, other = (common.RunLog(tmp_path / "runs.json", {}) for _ in range(2))
    mine.run("slow", lambda: other.run("quick", lambda: {"accuracy": 1.0}) | {"accuracy": 0.5})
    assert {name: run["accuracy"] for name, run in runs_in(tmp_path).items()} == {"quick": 1.0, "slow": 0.5}


def test_the_table_has_the_mean_and_spread_over_seeds():
    runs = {f"a/test/{seed}": {"accuracy": score, "parameters": 1234} for seed, score in enumerate((0.5, 0.6, 0.7))}
    groups = by_method({"runs": runs | {"a/validation/1": {"accuracy": 1.0}}}, r"(.*)/test/\d+")
    assert accuracy_table(groups).endswith("| a | 1,234 | 60.0 ± 10.0 | 50.0, 60.0, 70.0 |")


@pytest.mark.slow
def test_the_int8_experiment_scores_each_adapter_on_both_backbones(vit, data):
    int8.main(arguments(vit, data, train_images=20, test_images=10, seeds=1, epochs=3))  # the head starts at zero
    runs = runs_in(data)
    assert set(runs) == {"bf16/0", "int8/0"} and runs["bf16/0"]["loss"] != runs["int8/0"]["loss"]
    runs["int8/0"] |= {"accuracy": 0.25, "on_plain": 0.5}
    *_, on_int8, on_plain = training_table({"runs": runs}).splitlines()
    assert "int8 backbone | 25.0" in on_int8 and "plain backbone | 50.0" in on_plain
