"""Train an adapter for each of two shops, then answer for both in one batch, on one copy of the language model.

python examples/adapter_pool.py [MODEL]
"""

import argparse
from pathlib import Path

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import pyfact

FOLDER = Path("runs/examples/shops")
PROMPT = "Our shop is open"
HOURS = {"bakery": "from dawn until noon", "bar": "on Friday nights only"}


def memorise(model: nn.Module, tokens: Tensor, steps: int) -> None:
    optimizer = torch.optim.AdamW([parameter for parameter in model.parameters() if parameter.requires_grad], lr=3e-3)
    model.train()
    for _ in range(steps):
        model(input_ids=tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=20)
    options = parser.parse_args()
    torch.manual_seed(0)

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)

    # Each adapter is trained on its own, and saved. These could as well come from other runs, or from PEFT.
    for shop, hours in HOURS.items():
        pyfact.apply(model, pyfact.FacTConfig(format="lora", rank=4))
        tokens = tokenizer(f"{PROMPT} {hours}{tokenizer.eos_token}", return_tensors="pt").input_ids
        memorise(model, tokens, options.steps)
        pyfact.save_adapter(model, FOLDER / shop)
        pyfact.remove_adapter(model)  # the plain model again

    # A pool takes the plain model, and any number of adapters, each under a name.
    pool = pyfact.AdapterPool(model)
    for shop in HOURS:
        pool.load(shop, FOLDER / shop)

    # Each row of a batch names its adapter. None is the plain model.
    names = ["bar", "bakery", None]
    prompts = tokenizer([PROMPT] * len(names), return_tensors="pt")
    replies = pool.generate(**prompts, adapter_names=names, max_new_tokens=8, do_sample=False)
    for name, reply in zip(names, tokenizer.batch_decode(replies, skip_special_tokens=True), strict=True):
        print(f"{name or 'no adapter'}: {reply}")


if __name__ == "__main__":
    main()
