"""Runs that are killed, damaged, crowded or short of something."""

import random
import resource
import shutil
import sys
from pathlib import Path

import pytest
import torch

from pyfact.checkpoints import format as adapter_format
from pyfact.train.run import loop
from pyfact.train.run.progress_file import DamagedProgress, History, ProgressFile, read_progress
from pyfact.train.run.run_folder import locked
from tests.oracle import ROOT
from tests.train.conftest import COLOURS, metrics_of, run_pyfact, write_table

RELEASED = Path(__file__).parent / "released"  # written by commit 15c33c0, with the arguments of the test below


def test_the_first_releases_runs_predict_as_they_did_and_a_killed_one_is_kept(command, colours, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASED, tmp_path / "here"))
    shutil.copytree(colours, "colours")
    shutil.copytree(ROOT / "tests/fixtures/authors/vit", "vit")
    printed = command("predict", "finished", *(f"colours/{colour}/0.png" for colour in COLOURS))
    assert printed.split()[2::3] == ["0.9195", "0.8238", "0.7612"]
    arguments = "--model", "vit", "--data", "colours", "--epochs", 3, "--rank", 2, "--lr", 0.05, "--batch-size", 8
    with pytest.raises(SystemExit, match="from another release; pass --overwrite"):  # it held out other files
        command("finetune", *arguments, "--out", "killed")
    assert Path("killed/progress.pt").read_bytes() == (RELEASED / "killed/progress.pt").read_bytes()


def test_damaged_progress_never_gives_other_values(tmp_path):
    file, model = tmp_path / "progress.pt", torch.nn.Linear(16, 16)
    (tmp_path / ".progress.pt.0123abcd.part").write_text("as a killed run left it")
    ProgressFile(file, "run").store(model, torch.optim.SGD(model.parameters()), History([{"loss": 0.5}]), True)
    assert list(tmp_path.iterdir()) == [file]
    intact, expected, refused = file.read_bytes(), read_progress(file), 0
    for position in random.Random(0).sample(range(len(intact)), 150):
        file.write_bytes(intact[:position] + bytes([intact[position] ^ 4]) + intact[position + 1 :])
        try:
            saved = read_progress(file)
        except DamagedProgress:
            refused += 1
        else:
            assert saved["history"] == expected["history"]
            assert all(map(torch.equal, saved["parameters"], expected["parameters"]))
    assert refused > 50


def test_a_run_resumes_with_its_best_epoch_and_refuses_altered_progress(finetune, colours, tmp_path, monkeypatch):
    rows = [(file, file.parent.name, "train") for file in sorted(colours.glob("*/*"))]
    table = write_table(tmp_path / "t.csv", "image,label,split", [*rows, (rows[0][0], "red", "val")])
    options, train_epoch = (table, "--epochs", 3, "--batch-size", 32, "--augment"), loop.Training.epoch
    monkeypatch.setattr(loop, "best_epoch", lambda task, records: 1)
    finetune(*options, out=tmp_path / "unbroken")

    def dying(training, epoch, advance):
        if epoch == 2:
            raise SystemExit("killed")
        return train_epoch(training, epoch, advance)

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="killed"):
        patch.setattr(loop.Training, "epoch", dying)
        finetune(*options)
    altered = shutil.copytree(tmp_path / "run", tmp_path / "altered")
    finetune(*options)
    saved = torch.load(altered / "progress.pt")
    saved["best"][0] += 1
    torch.save(saved, altered / "progress.pt")
    with pytest.raises(SystemExit, match="progress.pt is damaged.*--overwrite"):
        finetune(*options, out=altered)
    finetune(*options, "--overwrite", out=altered)
    for folder in (tmp_path / "run", altered):
        tensors = (adapter_format.read(path).tensors for path in (folder, tmp_path / "unbroken"))
        torch.testing.assert_close(*tensors, rtol=0, atol=0)
        assert metrics_of(folder)["history"][-1]["loss"] == metrics_of(tmp_path / "unbroken")["history"][-1]["loss"]


def test_a_diverged_run_does_not_bar_the_next(finetune, colours):
    with pytest.raises(SystemExit, match="lower --lr"):
        finetune(colours, "--lr", 1e6, "--epochs", 12, "--batch-size", 32)
    assert finetune(colours)[1]["accuracy"] == 1


def test_a_folder_takes_one_run_at_a_time(finetune, command, run, colours, tmp_path):
    with locked(tmp_path / "run"):
        with pytest.raises(SystemExit, match="in use by another run"):
            finetune(colours, "--overwrite")
        with pytest.raises(SystemExit, match="in use by another run"):
            command("export", run, "--to", "lora", "--out", tmp_path / "run", "--overwrite")
    assert not (tmp_path / "run").exists()


def test_a_failed_write_gets_one_line_and_keeps_the_earlier_run(finetune, command, run, colours, tmp_path):
    out, limits = shutil.copytree(run, tmp_path / "run"), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))  # writes fail as on a full disk
    try:
        with pytest.raises(SystemExit, match=r"^error: [^\n]*too large[^\n]*$"):
            finetune(colours, "--overwrite")
        with pytest.raises(SystemExit, match=r"^error: [^\n]*too large[^\n]*$"):
            command("export", run, "--to", "merged", "--out", tmp_path / "merged")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert {file.name: file.read_bytes() for file in out.iterdir()} == {f.name: f.read_bytes() for f in run.iterdir()}


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_output_to_a_full_disk_leaves_nothing_to_fail_at_exit(run, colours, monkeypatch):
    with open("/dev/full", "w") as full, monkeypatch.context() as patch:  # closing it is that last flush
        patch.setattr(sys, "stdout", full)
        with pytest.raises(SystemExit, match="^error: .*No space left on device$"):
            run_pyfact("predict", run, colours)


@pytest.mark.parametrize("allocate", [lambda *_: torch.empty(2**60, dtype=torch.uint8), lambda *_: bytearray(2**60)])
def test_exhausted_memory_gets_one_line(allocate, finetune, colours, monkeypatch):
    monkeypatch.setattr(loop.Training, "epoch", allocate)
    with pytest.raises(SystemExit, match="^error: out of memory; lower --batch-size"):
        finetune(colours)


def test_the_environment_does_not_change_a_run(finetune, command, colours, tmp_path, monkeypatch):
    _, plain = finetune(colours, "--epochs", 1, out=tmp_path / "plain")
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "bf16")
    monkeypatch.setenv("ACCELERATE_GRADIENT_ACCUMULATION_STEPS", "64")
    _, metrics = finetune(colours, "--epochs", 1)
    assert "ACCELERATE_MIXED_PRECISION=bf16 is ignored" in command.notes
    assert [epoch["loss"] for epoch in metrics["history"]] == [epoch["loss"] for epoch in plain["history"]]
