"""Linears whose updates do not stack still share one call, so their block stays one node."""

import dataclasses

import peft
import pytest
import torch

import pyfact
from tests import zoo
from tests.oracle import assert_near


def with_a_rank_pattern(folder):
    config = peft.LoraConfig(r=3, target_modules=["q_proj", "k_proj", "v_proj"], rank_pattern={"k_proj": 5})
    peft.get_peft_model(zoo.build("vit"), config).save_pretrained(folder)
    model = pyfact.load_adapter(zoo.build("vit"), folder)
    for layer in model.modules():
        if binding := vars(layer).get("binding"):
            binding.config = dataclasses.replace(binding.config, dropout=0.3)
    return model


@pytest.mark.parametrize("backend", ["cpp", "reference"])
def test_lora_of_unequal_ranks(backend, tmp_path, launches):
    def step():
        torch.manual_seed(0)
        with pyfact.use_backend(backend):
            output = zoo.run(model)
        return [output, *zoo.gradients(model, output).values()]

    model = zoo.randomize(with_a_rank_pattern(tmp_path)).train()
    with zoo.unfused():
        expected = step()
    for _ in range(3):  # the third repeats a kept description
        launches.clear()
        for found, wanted in zip(step(), expected, strict=True):
            assert_near(found, wanted, 2e-5)
        assert launches == [backend] * 4  # two blocks, in two directions
