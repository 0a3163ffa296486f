"""`generate` gives each prompt the tokens and scores of its own adapter."""

import pytest
import torch

import pyfact
from tests import architectures, oracle, zoo
from tests.architectures import PICTURE_TOKEN
from tests.pool.mixes import TOLERANCE, alone, pool_of, save, save_kinds, why_apart

NAMES = ["tt", None, "uniadapter", "tt"]
GREEDY = {"max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False, "return_dict_in_generate": True}


def prompts(name):
    return {key: t for key, t in architectures.inputs(name, len(NAMES)).items() if key != "decoder_input_ids"}


@pytest.mark.parametrize("name", ["llama", "gpt2", "t5", "whisper", "llava", "qwen2_vl", "smolvlm", "trocr"])
def test_greedy_and_beams(name, tmp_path, monkeypatch):
    plain, inputs = architectures.build(name), prompts(name)
    if name == "qwen2_vl":  # for beams, transformers 5.17 counts images by the token before each
        plain.config.vision_start_token_id = 48
        for key, first in (("input_ids", 48), ("mm_token_type_ids", 0)):
            inputs[key] = torch.nn.functional.pad(inputs[key], (1, 0), value=first)
    folders = save_kinds(plain, tmp_path, ("tt", "uniadapter"))
    pool, models = pool_of(plain, folders), {own: alone(plain, folders.get(own)) for own in set(NAMES)}
    for beams in (1, 3):
        options = inputs | GREEDY | {"num_beams": beams, "output_scores": True}
        with monkeypatch.context() as patch:
            patch.delattr("pyfact.pool.pool.run_apart")
            mixed = pool.generate(**options, adapter_names=NAMES)
        expected = {own: model.generate(**options) for own, model in models.items()}
        for row, own in enumerate(NAMES):
            assert torch.equal(mixed.sequences[row], expected[own].sequences[row])
            for ours, theirs in zip(mixed.scores, expected[own].scores, strict=True):
                ours, theirs = (t.view(len(NAMES), -1)[row].nan_to_num(neginf=0) for t in (ours, theirs))
                oracle.assert_near(ours, theirs, TOLERANCE)


def test_blip_answers_with_every_addition_of_the_authors(tmp_path):
    plain, (pixels, ids, mask) = zoo.build("blip_vqa"), zoo.inputs(4)
    configs = {
        "authors": pyfact.UniAdapterConfig(5, 0.5, bias=True, input_norm=True, cross_norm=True, kv_rank=3),
        "apart": pyfact.UniAdapterConfig(20, 1.0, share=False, query_residual=False),
        "tt": pyfact.FacTConfig(rank=4, towers=["decoder"]),
    }
    folders = {name: save(plain, config, tmp_path / name) for name, config in configs.items()}
    names, options = (
        ["authors", "apart", None, "tt"],
        {"pixel_values": pixels, "input_ids": ids, "attention_mask": mask},
    )
    options |= GREEDY | {"output_logits": True}
    mixed = pool_of(plain, folders).generate(**options, adapter_names=names)
    for row, name in enumerate(names):
        expected = alone(plain, folders.get(name)).generate(**options)
        oracle.assert_near(torch.stack(mixed.logits)[:, row], torch.stack(expected.logits)[:, row], TOLERANCE)


def test_samples_follow_the_seed_from_the_first_call(tmp_path):
    """The first call also confirms the layout of the samples' rows, which must draw nothing."""
    plain = architectures.build("llama")
    pool, drawn = pool_of(plain, save_kinds(plain, tmp_path, ("tt", "uniadapter"))), []
    for _ in range(2):
        torch.manual_seed(0)
        tokens = pool.generate(
            **prompts("llama"), adapter_names=NAMES, do_sample=True, num_return_sequences=2, max_new_tokens=4
        )
        drawn.append(torch.cat([tokens.flatten(), torch.randint(1000, (3,))]))
    assert len(tokens) == 2 * len(NAMES) and torch.equal(*drawn)


@pytest.mark.parametrize("name", ["llava", "qwen2_vl"])
def test_a_sample_may_have_any_number_of_images(name, tmp_path):
    plain, names = architectures.build(name), ["tt", "lora", "uniadapter"]
    folders, inputs = save_kinds(plain, tmp_path, names), architectures.inputs(name, 3)
    ids = torch.randint(3, 40, (3, 12))
    ids[0, :4] = ids[0, 5:9] = ids[2, :4] = PICTURE_TOKEN
    inputs |= {"input_ids": ids} | ({"mm_token_type_ids": (ids == PICTURE_TOKEN).int()} if name == "qwen2_vl" else {})
    pool = pool_of(plain, folders)
    mixed = pool(**inputs, adapter_names=names).logits
    assert not why_apart(pool, **inputs, adapter_names=names)
    for row, own in enumerate(names):
        oracle.assert_near(mixed[row], alone(plain, folders[own])(**inputs).logits[row], TOLERANCE)
