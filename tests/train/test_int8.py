"""`--precision int8`."""

import json

import pytest
import torch

from pyfact.checkpoints import format as adapter_format
from pyfact.train.commands import vtab
from pyfact.train.run import loop
from pyfact.weights.int8 import Int8Weight
from tests.train.conftest import metrics_of


@pytest.mark.slow_if(has_bf16=[False])
@pytest.mark.parametrize("has_bf16", [True, False])
def test_a_run_trains_in_int8_resumes_and_serves(has_bf16, finetune, command, colours, tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "has_native_bf16", lambda: has_bf16)
    options, train_epoch, seen = (colours, "--epochs", 3, "--precision", "int8"), loop.Training.epoch, []

    def watched(training, epoch, advance):
        seen.append((sum(isinstance(p, Int8Weight) for p in training.task.parameters()), training.runner.bf16))
        if len(seen) == 5:
            raise SystemExit("killed")
        return train_epoch(training, epoch, advance)

    monkeypatch.setattr(loop.Training, "epoch", watched)
    finetune(*options, out=tmp_path / "unbroken")
    with pytest.raises(SystemExit, match="killed"):
        finetune(*options)
    finetune(*options)
    assert seen == [(12, has_bf16)] * 7
    run = tmp_path / "run"
    torch.testing.assert_close(*(adapter_format.read(f).tensors for f in (run, tmp_path / "unbroken")), rtol=0, atol=0)
    metrics = metrics_of(run)
    assert metrics["precision"] == "int8" and metrics["history"][-1]["loss"] < metrics["history"][0]["loss"]
    assert json.loads(command("evaluate", run, "--data", colours))["accuracy"] == metrics["accuracy"]
    assert "red" in command("predict", run, colours / "red" / "0.png")
    command("export", run, "--to", "merged", "--out", tmp_path / "merged")
    assert (tmp_path / "merged" / "model.safetensors").exists()


def test_int8_is_not_sharded(finetune, colours):
    with pytest.raises(SystemExit, match="int8 cannot be sharded"):
        finetune(colours, "--precision", "int8", "--shard")


def test_vtab_takes_a_precision(command, tmp_path, monkeypatch):
    def stop(settings, *_):
        raise SystemExit(settings.precision)

    monkeypatch.setattr(vtab, "run_vtab", stop)
    with pytest.raises(SystemExit, match="int8"):
        command("vtab", tmp_path, "--precision", "int8")
