"""Attention takes the kernel that the stock model takes."""

import contextlib

import pytest
import torch
import transformers as hf
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.profiler import ProfilerActivity, profile

import pyfact
from tests.cuda.mocked import models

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


@pytest.mark.parametrize("name", ["torch's choice", "flash", "cudnn"])
def test_so_does_a_decoders_with_its_grouped_queries_and_its_cache(name, launched):
    sizes = {"hidden_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 32}
    stock = hf.LlamaModel(hf.LlamaConfig(**sizes, num_hidden_layers=2, vocab_size=8)).to("cuda", torch.bfloat16)

    def ops(model):
        with SETTINGS[name](), profile(activities=[ProfilerActivity.CPU]) as profiler:
            output = model(torch.zeros(2, 64, dtype=torch.long, device="cuda"))
            output.last_hidden_state.sum().backward()
        assert output.past_key_values.layers[1].keys.shape == (2, 2, 64, 64)
        return [event.name for event in profiler.events()]

    expected = {op for op in ops(stock) if op.startswith("aten::_scaled_dot_product")}
    found = ops(pyfact.apply(stock, pyfact.FacTConfig(rank=4)))
    assert expected and {op for op in found if op.startswith("aten::_scaled_dot_product")} == expected
    assert found.count("pyfact::backward") == 2


def test_a_decoders_mask_is_never_read_on_the_host(launched):
    model = pyfact.apply(models.build("llama").to("cuda", torch.bfloat16), pyfact.FacTConfig(rank=4))
    ids, mask = torch.zeros(2, 8, dtype=torch.long, device="cuda"), torch.ones(2, 1, 8, 8, device="cuda").bool()
    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        model.model(ids, mask).last_hidden_state.sum().backward()
    found = {event.name for event in profiler.events()}
    assert "aten::scaled_dot_product_attention" in found and not {"aten::item", "aten::equal"} & found
