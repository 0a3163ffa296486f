"""The scripts behind docs/accuracy.md, on tiny models and made-up idx files."""

import gzip
import json
import shutil
from collections import Counter

import numpy as np
import pytest

from benchmarks.accuracy import common, images, int8, questions, recipe
from benchmarks.report.accuracy import accuracy_table, by_method, recipe_table
from benchmarks.report.int8 import training_table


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


@pytest.mark.slow
def test_the_image_protocol_chooses_without_test_images(vit, data, monkeypatch):
    calls, make_task = [], images.Classification

    def watched(settings, split):
        brightness = {np.asarray(example.media).min() >= 200 for example in split.test}
        calls.append((len(split.train), len(split.test), *brightness))
        return make_task(settings, split)

    monkeypatch.setattr(images, "Classification", watched)
    given = arguments(vit, data, train_images=20, test_images=10, seeds=1)
    images.main(given)
    methods = len([*images.METHODS, images.SOLVED_PROBE])
    assert Counter(calls) == {(16, 4, False): 2 * methods, (20, 10, True): methods + 1}
    runs = runs_in(data)
    for method in images.METHODS:
        trials = {run["lr"]: run["accuracy"] for name, run in runs.items() if name.startswith(f"{method}/validation")}
        assert trials[runs[f"{method}/test/0"]["lr"]] == max(trials.values())
    assert runs["Linear probe/test/0"]["parameters"] == 0
    assert runs["Prompt tuning/test/0"]["parameters"] == 2 * images.PROMPTS * 32

    calls.clear()
    images.main(given)
    assert not calls
    with pytest.raises(SystemExit, match="another protocol"):
        images.main([*given, "--epochs", "2"])


def test_the_recipes_are_compared_at_each_rate(data, monkeypatch):
    monkeypatch.setattr(recipe, "train", lambda _, settings, data: {"accuracy": settings.lr + settings.steady / 2})
    recipe.main(arguments("model", data, seeds=2))
    lines = recipe_table({"runs": runs_in(data)}).splitlines()
    assert lines[::3] == ["| learning rate | plain AdamW | the default recipe |", "| 0.01 | 1.0, 1.0 | 51.0, 51.0 |"]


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
    assert losses.pop("UniAdapter, reference back end") == pytest.approx(losses["UniAdapter"], rel=1e-4)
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


def test_the_reference_run_uses_no_kernel_and_saves_no_adapter(blip, data, launches):
    given = arguments(blip, data, train_images=8, test_images=2, train_clips=2, test_clips=2, seeds=1)
    questions.main([*given, "--only", "reference back end"])
    assert set(launches) == {"reference"} and not (data / "runs.adapters").exists()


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
