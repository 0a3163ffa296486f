"""Runs `mocked/` on the mock of CUDA. By hand: `python -m tools.nullgpu --devices 2 pytest tests/cuda/mocked`."""

import subprocess
import sys

import pytest
import torch

from tests.oracle import ROOT
from tools import nullgpu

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
    inherited = nullgpu.environment(library, devices, capability)
    environment = {name: value for name, value in inherited.items() if not name.startswith("PYTEST_")}
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *arguments]
    done = subprocess.run(
        command, cwd=ROOT, env=environment, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )
    if done.returncode:
        pytest.fail(done.stdout, pytrace=False)


def test_two_cards_of_sm_90(library):
    passes(library, "tests/cuda/mocked", "-m", "not pretrained", devices=2)
