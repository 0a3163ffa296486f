"""Attention takes the kernel that the stock model takes."""

import contextlib

import pytest
import torch
import transformers as hf
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.profiler import ProfilerActivity, profile

import pyfact

SETTINGS = {
    "torch's choice": contextlib.nullcontext,
    "flash": lambda: sdpa_kernel(SDPBackend.FLASH_ATTENTION),
    "cudnn": lambda: sdpa_kernel(SDPBackend.CUDNN_ATTENTION),
    "efficient": lambda: sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION),
    "math": lambda: sdpa_kernel(SDPBackend.MATH),
    "flash first": lambda: sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION], set_priority=True),
}


def vit(head_width=64, dtype=torch.bfloat16):
    sizes = {"hidden_size": 2 * head_width, "num_attention_heads": 2, "intermediate_size": 32, "num_hidden_layers": 2}
    return hf.ViTForImageClassification(hf.ViTConfig(**sizes, image_size=32, patch_size=4)).to("cuda", dtype)


def step(model):
    model(torch.zeros(2, 3, 32, 32, device="cuda", dtype=model.dtype)).logits.sum().backward()


def attention_ops(model):
    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        step(model)
    return {event.name for event in profiler.events() if event.name.startswith("aten::_scaled_dot_product")}


def test_a_change_of_settings_counts_even_after_a_recording(launched):
    stock = vit()
    model = pyfact.apply(vit(), pyfact.FacTConfig(rank=4))
    taken = set()
    for name, setting in SETTINGS.items():
        with setting():
            expected = attention_ops(stock)
            step(model)
            step(model)
            assert attention_ops(model) == expected, name
        taken.add(min(expected))
    assert len(taken) == 4


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize(
    "head_width, dtype", [(12, torch.float16), (160, torch.bfloat16), (64, torch.float32), (8, torch.float16)]
)
def test_so_do_the_heads_the_dtype_and_deterministic_mode(head_width, dtype, deterministic, launched, request):
    if deterministic:
        torch.use_deterministic_algorithms(True)
        request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    model = vit(head_width, dtype)
    expected = attention_ops(model)
    assert expected and attention_ops(pyfact.apply(model, pyfact.FacTConfig(rank=4))) == expected


@pytest.mark.parametrize("name", ["torch's choice", "flash", "cudnn"])
def test_a_block_stays_one_node(name, launched):
    model = pyfact.apply(vit(), pyfact.FacTConfig(rank=4))
    with SETTINGS[name](), profile(activities=[ProfilerActivity.CPU]) as profiler:
        step(model)
    assert [event.name for event in profiler.events()].count("pyfact::backward") == 2
