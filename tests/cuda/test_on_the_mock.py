"""Runs `mocked/` on the mock of CUDA. By hand: `python -m tools.nullgpu --devices 2 pytest tests/cuda/mocked`."""

import os
import re
import subprocess
import sys

import pytest
import torch

from tests.oracle import ROOT
from tools import nullgpu
from tools.nullgpu import rehearsal

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="the mock is loaded with LD_PRELOAD"),
    pytest.mark.skipif(not (torch.version.cuda or "").startswith("13."), reason="the mock stands in for CUDA 13"),
    pytest.mark.skipif(torch.cuda.is_available(), reason="the other tests run on the real device"),
]


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return nullgpu.build(tmp_path_factory.mktemp("nullgpu"))


def passes(library, *arguments, devices=1, capability=90):
    environment = nullgpu.environment(library, devices, capability)
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *arguments]
    succeeds(command, environment)


def succeeds(command, inherited):
    environment = {name: value for name, value in inherited.items() if not name.startswith("PYTEST_")}
    done = subprocess.run(
        command, cwd=ROOT, env=environment, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )
    if done.returncode:
        pytest.fail(done.stdout, pytrace=False)
    return done.stdout


def test_two_cards_of_sm_90(library):
    passes(library, "tests/cuda/mocked", "-m", "not pretrained", devices=2)


def test_a_card_below_sm_80(library):
    passes(library, "tests/cuda/mocked/old_card.py", capability=75)


@pytest.mark.pretrained
def test_pretrained_models(library):
    passes(library, "tests/cuda/mocked/test_pretrained.py")


def test_make_gpu_starts_with_only_the_listed_packages(tmp_path):
    """`make rehearse-gpu` runs the other parts too."""
    parts = "--parts", "proof", "first", "tune", "train"
    printed = succeeds([sys.executable, "-m", "tools.nullgpu.rehearsal", "--out", tmp_path, *parts], os.environ)
    assert "3 passed" in printed and "of cuBLAS's time" in printed
    assert re.search("not run: train, which needs .*ftfy", printed)
    assert {file.suffix for file in tmp_path.rglob("*.*")} == {".log"}


def test_the_manual_lists_those_packages():
    manual = (ROOT / "docs" / "gpu.md").read_text("utf-8")
    assert f"`{' '.join(rehearsal.PACKAGES)}`" in manual
