"""A held-out score is taken on what the adapter has not trained on."""

import json
import os
import shutil

import pytest

from pyfact.checkpoints.format import MAX_DESCRIPTION_BYTES
from pyfact.train.commands import finetune as finetuning
from pyfact.train.commands.reading import trained_on
from pyfact.train.data import digests
from pyfact.train.data.digests import Digests, TrainedOn, digest_of
from pyfact.train.data.examples import CLASSES, Example, Splits
from pyfact.train.data.holdout import Holdout, Overlap
from pyfact.train.tasks.blip import Row
from pyfact.train.tasks.trained import Trained
from tests.train.conftest import divided, metrics_of, read, save, scene, swatch

# What the release held out of `colours`, by its shuffle.
SHUFFLED_OUT = {"8.png", "9.png"}


def texts(numbers, label=lambda number: str(number % 2)):
    """Examples whose content is their own name."""
    return [Example(f"text {number}", label(number)) for number in numbers]


def contents(examples):
    return {example.content for example in examples}


def holdout_for(data, before=()):
    return Holdout(Digests(data.all), TrainedOn(frozenset(digest_of(example.content) for example in before)))


@pytest.fixture
def splits_used(monkeypatch):
    """Those that each run trains with."""
    used, fit = [], finetuning.fit
    monkeypatch.setattr(
        finetuning, "fit", lambda *args, **options: (used.append(args[1].data), fit(*args, **options))[1]
    )
    return used


def test_digests_stay_as_adapters_have_stored_them(tmp_path):
    (tmp_path / "a.png").write_bytes(b"abc")
    (tmp_path / ".DS_Store").write_bytes(b"x")
    assert digest_of("abc").hex() == digest_of(tmp_path / "a.png").hex() == "ba7816bf8f01"  # of SHA-256's test vector
    assert digest_of(tmp_path) == digest_of(("abc",))


def test_an_example_keeps_its_side_as_the_data_grows_and_is_reordered():
    small = divided(Splits(CLASSES, "", texts(range(400))))
    large = divided(Splits(CLASSES, "", texts(reversed(range(2000)))))
    assert contents(small.test) <= contents(large.test) and contents(small.train) <= contents(large.train)
    assert len(large.test) == pytest.approx(400, abs=40)


def test_a_small_class_is_on_both_sides_and_a_single_example_trains():
    data = divided(Splits(CLASSES, "", texts(range(200), lambda n: str(n // 2)) + texts(range(200, 230), str)))
    assert sorted(int(example.label) for example in data.test) == list(range(100))


def test_copies_stay_on_one_side_under_any_name(tmp_path):
    for seed in range(30):
        file = save(tmp_path / "ab"[seed % 2] / f"{seed}.png", scene(seed))
        shutil.copy(file, file.with_name(f"{99 - seed} (1).png"))
    data = divided(read(tmp_path))
    train, test = ({example.media.read_bytes() for example in part} for part in (data.train, data.test))
    assert train.isdisjoint(test) and len(data.test) == 2 * len(test) > 0


def test_what_an_earlier_run_trained_on_is_not_drawn():
    data = Splits(CLASSES, "", texts(range(200)))
    holdout = holdout_for(data, before=texts(range(150)))
    data, overlap = holdout.apart(holdout.divided(data))
    assert contents(data.test) <= contents(texts(range(150, 200))) and len(data.all) == 200
    assert overlap == Overlap(left_out=0, scored=0, is_known=True)


@pytest.mark.parametrize(
    "given, before, expected, overlap",
    [
        # Each is the numbers of the training, validation and test examples.
        (("0123", "345", "2567"), "", ("0123", "4", "567"), (1, 0)),
        (("0123", "345", ""), "4", ("0123", "5", ""), (2, 0)),
        (("0123", "45", "45"), "", ("0123", "", "45"), (0, 0)),
        (("0123", "", "23"), "", ("01", "", "23"), (0, 0)),
        (("0123", "", "0123"), "", ("0123", "", "0123"), (0, 4)),
        (("0123", "", "23"), "23", ("0123", "", "23"), (0, 2)),
    ],
)
def test_given_splits_that_share_examples(given, before, expected, overlap):
    data = Splits(CLASSES, "", *(texts(map(int, numbers)) for numbers in given))
    data, found = holdout_for(data, texts(map(int, before))).apart(data)
    assert [data.train, data.val, data.test] == [texts(map(int, numbers)) for numbers in expected]
    assert (found.left_out, found.scored) == overlap and bool(found.warnings()) == bool(found.scored)


def test_another_question_about_a_picture_may_be_held_out_and_another_caption_not():
    picture, other = scene(0), scene(1)
    for answer, left_out in (("yes", 1), (None, 2)):
        test = [Row(picture, "RED?", answer), Row(picture, "big?", answer), Row(other, "red?", answer)]
        data = Splits("", "", train=[Row(picture, "red?", answer)], test=test)
        assert holdout_for(data).apart(data)[1].left_out == left_out


def test_the_record_fits_its_file_and_says_when_it_is_cut(monkeypatch):
    assert digests.MOST_RECORDED * digests.DIGEST_BYTES * 4 / 3 <= MAX_DESCRIPTION_BYTES / 2
    record = TrainedOn().including(digest_of(str(number)) for number in range(9))
    assert TrainedOn.from_json(record.as_json()) == record
    monkeypatch.setattr(digests, "MOST_RECORDED", 4)
    assert TrainedOn.from_json(record.as_json()) == TrainedOn(frozenset(sorted(record.digests)[:4]), is_complete=False)


def test_evaluate_leaves_out_what_was_trained_on_wherever_it_lies(command, run, colours, tmp_path):
    copy, metrics = shutil.copytree(colours, tmp_path / "copy"), metrics_of(run)
    report = json.loads(command("evaluate", run, "--data", copy))
    assert (report["per_class"], report["warnings"]) == (metrics["per_class"], metrics["warnings"])
    assert (report["trained_left_out"], report["trained_scored"]) == (metrics["train_examples"], 0)
    report = json.loads(command("evaluate", run, "--data", copy, "--include-trained"))
    assert (report["test_examples"], report["trained_scored"]) == (33, metrics["train_examples"])
    assert "were trained on, which flatters the score" in report["warnings"][-1]


def test_the_record_grows_with_each_run(finetune, splits_used, colours, tmp_path):
    data = shutil.copytree(colours, tmp_path / "data")
    for seed, colour in enumerate(["red", "green", "blue"] * 4):
        save(tmp_path / "more" / colour / f"new{seed}.png", swatch(colour, 100 + seed))
    finetune(data, "--eval-data", tmp_path / "more", "--epochs", 1)
    finetune(tmp_path / "more", "--from", tmp_path / "run", "--epochs", 1, out=tmp_path / "second")
    shutil.copytree(tmp_path / "more", data, dirs_exist_ok=True)
    _, metrics = finetune(data, "--from", tmp_path / "second", "--epochs", 1, out=tmp_path / "third")
    first, second, third = ([{e.media.name for e in part} for part in (d.train, d.test)] for d in splits_used)
    assert len(splits_used[0].train) == 33 and third[1] == second[1] and third[1].isdisjoint(first[0] | second[0])
    assert metrics["trained_scored"] == 0 and "trained_on" not in metrics


@pytest.fixture
def unrecorded(run, colours, tmp_path):
    """A run as the release left it, and its data."""
    data, folder = shutil.copytree(colours, tmp_path / "data"), shutil.copytree(run, tmp_path / "old")
    description = json.loads((folder / "adapter.json").read_bytes())
    del description["metadata"]["trained_on"]
    description["metadata"]["settings"]["data"] = str(data)
    (folder / "adapter.json").write_text(json.dumps(description))
    (folder / "metrics.json").write_text(json.dumps({"train_examples": 27, "test_examples": 6}))
    return folder, data


def test_a_run_without_a_record_is_retraced_while_its_data_allows(unrecorded, command):
    folder, data = unrecorded
    expected = TrainedOn(frozenset(digest_of(file) for file in data.glob("*/*") if file.name not in SHUFFLED_OUT))
    assert trained_on(Trained(str(folder))) == expected
    later = (folder / "adapter.json").stat().st_mtime + 60
    os.utime(save(data / "red" / "00.png", scene()), (later, later))
    assert trained_on(Trained(str(folder))) == expected

    (data / "red" / "3.png").unlink()
    (data / "red" / "4.png").unlink()
    report = json.loads(command("evaluate", folder, "--data", data))
    assert report["trained_scored"] is None and "not all that the adapter was trained on" in report["warnings"][-1]
