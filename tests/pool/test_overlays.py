"""DoRA, trained tokens and adapted experts in a pool give what each gives alone."""

import pytest
import torch

import pyfact
from pyfact import FacTConfig
from tests import architectures, mixtures
from tests.oracle import assert_near

NAMES = ["a", None, "b", "c"]


def check(pool, models, inputs):
    with torch.no_grad():
        alone = {name: model(**inputs) for name, model in models.items()}
    alone = {name: getattr(output, "logits", output) for name, output in alone.items()}
    for names in (NAMES, ["b"] * len(NAMES)):
        output = pool(**inputs, adapter_names=names)
        expected = torch.stack([alone[name][row] for row, name in enumerate(names)])
        assert_near(getattr(output, "logits", output), expected, 2e-5)
    return " ".join(pool.why_unfused(**inputs, adapter_names=NAMES).values())


def filled(build, adapted, configs, folder):
    pool, models = pyfact.AdapterPool(build()), {None: build()}
    for seed, (name, config) in enumerate(zip("abc", configs, strict=True)):
        models[name] = adapted(config, seed=seed)
        pyfact.save_adapter(models[name], folder / name)
        pool.load(name, folder / name)
    return pool, models


@pytest.mark.parametrize("name", ["llama", "qwen3", "gemma2", "gpt2", "timm_beit"])
def test_dora_and_tokens_mix_in_one_run(name, tmp_path):
    tokens = None if name == "timm_beit" else range(3, 30)
    configs = FacTConfig("dora", 3), FacTConfig("dora", 3, tokens=tokens), FacTConfig(rank=4, tokens=tokens)
    adapted = lambda config, seed: architectures.adapted(name, config, seed)  # noqa: E731
    pool, models = filled(lambda: architectures.build(name), adapted, configs, tmp_path)
    why = check(pool, models, architectures.inputs(name, len(NAMES)))
    assert ("on its own" in why) == (name == "timm_beit")


@pytest.mark.parametrize("name, implementation", [("qwen2_moe", "grouped_mm"), ("gpt_oss", "eager")])
def test_adapters_of_experts_run_apart(name, implementation, tmp_path):
    configs = FacTConfig("lora", 3), FacTConfig("dora", 3), FacTConfig("lora", 3)
    adapted = lambda config, seed: mixtures.adapted(name, config, implementation, seed)  # noqa: E731
    pool, models = filled(lambda: mixtures.build(name, implementation), adapted, configs, tmp_path)
    assert "is a bare parameter" in check(pool, models, architectures.text(len(NAMES)))
