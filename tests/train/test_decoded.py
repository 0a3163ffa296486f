"""Files are checked before training, and decoded once."""

import multiprocessing
import pickle
import shutil
from collections import Counter

import pytest
import torch

from pyfact.train.data.examples import Example, Splits
from pyfact.train.media import clips
from pyfact.train.settings import Settings
from pyfact.train.tasks import TASKS, runner
from pyfact.train.tasks.blip import BlipTask, Row
from pyfact.train.tasks.classification import Classification
from pyfact.train.tasks.feed import Workers
from pyfact.train.tasks.on_media import MediaTask
from tests.train.conftest import read, write_table

IMAGE_BYTES = 3 * 16 * 16


def losses(metrics):
    return [epoch["loss"] for epoch in metrics["history"]]


def test_each_file_is_decoded_once_while_there_is_room(finetune, command, colours, monkeypatch):
    opened, open_image = [], clips.open_image
    monkeypatch.setattr(clips, "open_image", lambda file: opened.append(file) or open_image(file))
    _, cached = finetune(colours)
    assert len(opened) == len(set(opened)) == 33
    opened.clear()
    _, bounded = finetune(colours, "--cache-gb", 10.5 * IMAGE_BYTES / 1e9, "--overwrite")
    assert list(Counter(opened).values()).count(1) == 10 and "past --cache-gb" in command.notes
    assert losses(bounded) == losses(cached)


def test_bad_files_are_named_together_or_skipped(finetune, command, colours, tmp_path):
    data = shutil.copytree(colours, tmp_path / "data")
    rows = [(file.relative_to(data), file.parent.name) for file in sorted(data.glob("*/*"))]
    _, clean = finetune(write_table(data / "clean.csv", "file,label", rows), out=tmp_path / "clean")
    (data / "empty.jpg").write_bytes(b"")
    (data / "page.png").write_text("<html>")
    bad = [("empty.jpg", "red"), ("absent.png", "blue"), ("page.png", "only bad")]
    table = write_table(data / "t.csv", "file,label", bad + rows)
    named = r"line 2: .*empty.jpg.*\n.*line 3: .*absent.png does not exist\n.*line 4: .*page.png"
    with pytest.raises(SystemExit, match=rf"3 file.*--skip-bad:\n.*{named}"):
        finetune(table)
    _, metrics = finetune(table, "--skip-bad")
    assert len(metrics["skipped"]) == 3 and all(fault in command.notes for fault in metrics["skipped"])
    assert (losses(metrics), metrics["per_class"]) == (losses(clean), clean["per_class"])


@pytest.fixture(params=["fork", *(pytest.param(name, marks=pytest.mark.slow) for name in ("forkserver", "spawn"))])
def start_method(request):
    before = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method(request.param, force=True)
    yield
    multiprocessing.set_start_method(before, force=True)


def test_workers_give_the_batches_that_the_run_would_make(start_method, finetune, colours, monkeypatch):
    options = colours, "--cache-gb", 10.5 * IMAGE_BYTES / 1e9, "--overwrite"
    _, alone = finetune(*options)
    monkeypatch.setattr(runner, "worker_count", lambda device, batches: int(batches > 1))
    assert losses(finetune(*options)[1]) == losses(alone)


def test_workers_crop_by_the_epochs_seed(vit, colours):
    data = read(colours)
    workers = Workers(Classification(Settings(str(vit), str(colours), augment=True), data).feed, count=1)

    def crops(seed):
        torch.manual_seed(seed)
        return torch.stack([batch["pixels"] for batch in workers.batches([data.train[:4]] * 2, training=True)])

    first, second, again = crops(1), crops(2), crops(1)
    assert first.equal(again) and not first.equal(second) and not first[0].equal(first[1])


@pytest.mark.parametrize("kind", [kind for kind, task in TASKS.items() if issubclass(task, MediaTask)])
def test_a_feed_pickles_without_its_model_or_its_pixels(kind, vit, blip, colours):
    files = sorted(colours.glob("*/*"))
    if issubclass(TASKS[kind], BlipTask):
        model, examples = blip, [Row(file, "what colour?", "red") for file in files]
    else:
        model, examples = vit, [Example(file, file.parent.name) for file in files]
    data = Splits(kind, "", examples)
    feed = TASKS[kind](Settings(str(model), "", augment=True), data).feed
    feed.readable(data, 10**9, skip_bad=False)
    pickled = pickle.dumps(feed)
    assert len(pickled) < len(files) * IMAGE_BYTES / 2
    torch.testing.assert_close(pickle.loads(pickled).batch(examples), feed.batch(examples), rtol=0, atol=0)
