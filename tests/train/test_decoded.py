"""Files are checked before training, and decoded once."""

import shutil
from collections import Counter

import pytest

from pyfact.train.media import clips
from tests.train.conftest import write_table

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
