"""The commands and the trainer take the GPU, and reach their end there."""

import pytest
import torch
import transformers as hf

import pyfact
from tests import zoo
from tests.cuda.mocked import models
from tests.train.conftest import colours, command, vit  # noqa: F401
from tools import nullgpu

# The mock's checksums mean nothing, so a backbone looks changed.
pytestmark = pytest.mark.filterwarnings("ignore:changed since the adapter went in", "ignore:this backbone's weights")


@pytest.fixture(autouse=True)
def _losses_and_labels_are_zero():
    with nullgpu.reading_zeros():
        yield


@pytest.mark.parametrize("flags", [[], ["--cuda-graph"]], ids=["plain", "graphs"])
def test_finetune_then_predict(flags, command, vit, colours, launched, hub_layers, tmp_path):  # noqa: F811
    replays = nullgpu.count("graph_launches")
    options = "--epochs", 2, "--batch-size", 8, "--out", tmp_path, *flags
    printed = command("finetune", "--model", vit, "--data", colours, *options)
    assert "2 of 2 blocks fused on triton; bf16" in printed
    assert "gradients" in models.kernels(launched)
    assert (nullgpu.count("graph_launches") > replays) == bool(flags)
    assert "0.png" in command("predict", tmp_path, colours / "red" / "0.png")
    assert not hub_layers


def test_info_names_the_card(command):  # noqa: F811
    assert "Null GPU sm_90" in command("info")


@pytest.mark.parametrize("config", [pyfact.FacTConfig(rank=4), pyfact.UniAdapterConfig(16)], ids=["tt", "uniadapter"])
def test_the_trainer_trains_where_two_devices_are_visible(config, launched, tmp_path):
    data = [{"pixel_values": torch.randn(3, 16, 16), "labels": 1} for _ in range(32)]
    arguments = hf.TrainingArguments(str(tmp_path), max_steps=2, bf16=True, report_to=[], disable_tqdm=True)
    trainer = pyfact.AdapterTrainer(pyfact.apply(zoo.build("vit"), config), arguments, train_dataset=data)
    assert trainer.train().global_step == 2
    assert launched
