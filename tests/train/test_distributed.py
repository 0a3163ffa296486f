"""Two gloo processes against one."""

import json
import os
import socket
import subprocess
import sys

import pytest
import torch

from pyfact.checkpoints import format as adapter_format
from tests.oracle import ROOT
from tests.train.conftest import metrics_of, write_table

pytestmark = pytest.mark.slow


def launch(launcher, *arguments):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    starts = {
        "torchrun": f"torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}",
        # accelerate starts several CPU processes only through MPI; its GPU route runs torchrun, and falls to gloo.
        "accelerate": "accelerate.commands.launch --multi_gpu --num_processes 2 --main_process_ip 127.0.0.1"
        f" --main_process_port {port}",
    }
    command = [sys.executable, "-m", *starts[launcher].split(), "-m", *map(str, arguments)]
    env = os.environ | {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, env=env, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr[-6000:]
    return done.stdout


def test_gradients_and_saved_adapters(tmp_path):
    assert launch("torchrun", "tests.train.two_processes", tmp_path).count("equal to one process") == 2 * 8


@pytest.mark.skipif(torch.cuda.is_available(), reason="the single process would run on the GPU")
@pytest.mark.parametrize("extra", [[], ["--shard"]])
def test_a_language_model(extra, command, llama, tmp_path):
    """The processes' shares of a batch make unequal numbers of passes."""
    table = write_table(
        tmp_path / "t.csv", "prompt,completion", [(f"w{n}", "w1 w2 " * (n % 7) + "w3") for n in range(20)]
    )
    arguments = "finetune", "--model", llama, "--data", table, "--batch-size", 5, "--tokens-per-pass", 24
    arguments += "--precision", "fp32", "--lr", 0.02
    command(*arguments, "--out", tmp_path / "one")
    launch("torchrun", "pyfact", *arguments, *extra, "--out", tmp_path / "two")
    one, two = (metrics_of(tmp_path / name) for name in ("one", "two"))
    assert two["loss"] == pytest.approx(one["loss"], rel=1e-4) and two["loss"] < two["loss_before"]
    assert two["history"][-1]["loss"] == pytest.approx(one["history"][-1]["loss"], rel=1e-4)


@pytest.mark.skipif(torch.cuda.is_available(), reason="the single process would run on the GPU")
@pytest.mark.parametrize("launcher, method, extra", [("accelerate", "tt", []), ("torchrun", "uniadapter", ["--shard"])])
def test_finetune(launcher, method, extra, command, vit, colours, tmp_path):
    """The last batch has one image, so one process has no share of it."""
    rows = [(file, file.parent.name, "val" if file.stem in ("0", "1") else "train") for file in colours.glob("*/*")]
    table = write_table(tmp_path / "labels.csv", "image,label,split", rows)
    arguments = "finetune", "--model", vit, "--data", table, "--method", method, "--epochs", 2, "--batch-size", 13
    arguments += "--precision", "fp32", "--balance"
    command(*arguments, "--out", tmp_path / "one")
    assert launch(launcher, "pyfact", *arguments, *extra, "--out", tmp_path / "two").count("held-out accuracy") == 1
    one, two = (json.loads((tmp_path / name / "metrics.json").read_bytes()) for name in ("one", "two"))
    assert (one["processes"], two["processes"]) == (1, 2)
    for name in ("loss", "accuracy"):
        assert [epoch[name] for epoch in two["history"]] == pytest.approx(
            [epoch[name] for epoch in one["history"]], 1e-5
        )
    one, two = (adapter_format.read(tmp_path / name).tensors for name in ("one", "two"))
    torch.testing.assert_close(two, one, rtol=1e-3, atol=1e-5)
