"""The language models of the benchmarks: SmolLM2-135M itself, and larger shapes with random weights."""

import functools
from pathlib import Path

import huggingface_hub
import torch
import transformers as hf
from torch import Tensor, nn

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M"
TINY = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 64}
SMOLLM2_135M = {
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "vocab_size": 49152,
    "tie_word_embeddings": True,
}
LLAMA3_8B = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}
LLAMA2_7B = {
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "vocab_size": 32000,
}
_RUN = 1_000_003  # a prime, so that no two rows of a weight start at the same place in it


def shapes_of(config: hf.LlamaConfig) -> dict[str, torch.Size]:
    """By name. A tied head is left out."""
    with torch.device("meta"):
        return {name: parameter.shape for name, parameter in hf.LlamaForCausalLM(config).named_parameters()}


@functools.cache
def _random_run(dtype: torch.dtype) -> Tensor:
    return (0.02 * torch.randn(_RUN, generator=torch.Generator().manual_seed(0))).to(dtype)


def random_weight(shape: torch.Size, dtype: torch.dtype) -> Tensor:
    """One random run, repeated from a random start: drawing billions would take minutes. A norm's weight is one."""
    if len(shape) == 1:
        return torch.ones(shape, dtype=dtype)
    run = _random_run(dtype).roll(int(torch.randint(_RUN, ())))
    weight = torch.empty(shape, dtype=dtype)
    for part in weight.view(-1).split(_RUN):
        part.copy_(run[: len(part)])
    return weight


def random_llama(sizes: dict[str, int], dtype: torch.dtype) -> nn.Module:
    config = hf.LlamaConfig(**sizes)
    weights = {name: random_weight(shape, dtype) for name, shape in shapes_of(config).items()}
    return hf.LlamaForCausalLM.from_pretrained(None, config=config, state_dict=weights, dtype=dtype)


def has_smollm2() -> bool:
    """False if the Hub is switched off, as in `make gpu`, and the cache lacks it."""
    files = "config.json", "model.safetensors", "tokenizer.json"
    is_cached = all(isinstance(huggingface_hub.try_to_load_from_cache(SMOLLM2, file), str) for file in files)
    return is_cached or not huggingface_hub.is_offline_mode()


def smollm2_tokens(count: int) -> Tensor:
    """Of this project's README and manual."""
    root = Path(__file__).parents[1]
    text = "\n".join(file.read_text("utf-8") for file in (root / "README.md", *sorted(root.glob("docs/*.md"))))
    tokenizer = hf.AutoTokenizer.from_pretrained(SMOLLM2)
    return tokenizer(text, max_length=count, truncation=True, return_tensors="pt").input_ids[0]
