"""A training step of Llama blocks, and decoding. Weights are random, so that nothing is downloaded."""

import copy
from collections.abc import Iterator

import peft
import torch
import transformers as hf
from torch import Tensor, nn

import pyfact

from .measure import Case, Rival, Setup
from .results import FLOOR, OURS
from .steps import adapted, compiled, frozen, frozen_step, standard_for, step, twin

RANK = 16
TINY = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 64}
FOUR_BLOCKS = {
    "hidden_size": 1024,
    "intermediate_size": 2816,
    "num_hidden_layers": 4,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "vocab_size": 64,
}
SMOLLM2_135M = {
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "vocab_size": 49152,
    "tie_word_embeddings": True,
}


def _peft(base: nn.Module) -> nn.Module:
    config = peft.LoraConfig(r=RANK, target_modules="all-linear")
    return peft.get_peft_model(twin(base), config, autocast_adapter_dtype=False)


def llama_step(setup: Setup) -> dict[str, Rival]:
    base = frozen(setup, hf.LlamaModel(hf.LlamaConfig(**(TINY if setup.tiny else FOUR_BLOCKS), use_cache=False)))
    ids = torch.randint(64, (2, 8) if setup.tiny else (setup.batch // 2, 256), device=setup.device)
    target = setup.random(*ids.shape, base.config.hidden_size).float()

    def plain_loss(model: nn.Module) -> Tensor:
        return (model(input_ids=ids).last_hidden_state.float() - target).square().mean()

    loss, unfused = setup.autocast()(plain_loss), pyfact.FacTConfig(rank=RANK, fuse_blocks=False)
    standard = standard_for(setup, adapted(base, unfused, eager=True), plain_loss)
    floor, lora = frozen_step(setup, base, loss, ["embed_tokens"]), adapted(base, pyfact.FacTConfig("lora", RANK))
    merged = pyfact.merge(copy.deepcopy(lora).float())
    return {
        FLOOR: floor,
        OURS: step(adapted(base, pyfact.FacTConfig(rank=RANK)), loss, *standard),
        "our lora": step(lora, loss, Rival(lambda: plain_loss(merged))),
        "unfused": step(adapted(base, unfused), loss, *standard),
        "compiled": step(compiled(setup, adapted(base, unfused, eager=True)), loss, *standard),
        "peft": step(_peft(base), loss, lambda: floor()[:1]),
    }


def decoding(setup: Setup) -> dict[str, Rival]:
    """`generate`, greedy and with its cache: 32 tokens after a prompt of 16."""
    base = frozen(setup, hf.LlamaForCausalLM(hf.LlamaConfig(**(TINY if setup.tiny else SMOLLM2_135M))))
    prompt, count = torch.randint(3, 64, (1, 16), device=setup.device), 2 if setup.tiny else 32
    # Both are made to give the same tokens, since one near tie would part them for good.
    tokens = torch.randint(3, 64, (prompt.shape[1] + count,)).tolist()

    def logits_of(model: nn.Module) -> Rival:
        model.eval()
        options = {"max_new_tokens": count, "output_logits": True, "return_dict_in_generate": True, "pad_token_id": 0}
        options["prefix_allowed_tokens_fn"] = lambda _, so_far: [tokens[len(so_far)]]
        return Rival(lambda: torch.cat(model.generate(input_ids=prompt, **options).logits))

    ours = {name: adapted(base, pyfact.FacTConfig(kind, RANK)) for name, kind in ((OURS, "tt"), ("our lora", "lora"))}
    rivals = {name: logits_of(model) for name, model in {FLOOR: base, **ours, "peft": _peft(base)}.items()}
    for name, model in ours.items():
        rivals[name].expected = logits_of(pyfact.merge(copy.deepcopy(model).float()))
    rivals["peft"].expected = rivals[FLOOR]
    return rivals


def language_cases(usual: Setup) -> Iterator[Case]:
    for setup in usual.in_each_precision()[:-1] or [usual]:
        tags = {"op": "step", "model": f"four Llama blocks, rank {RANK}"}
        yield Case(f"step-llama-{setup.precision}", setup, llama_step, tags, 5, 12)
        yield Case(f"decoding-{setup.precision}", setup, decoding, {"op": "decoding"}, 5, 12)
