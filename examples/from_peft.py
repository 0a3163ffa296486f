"""Take a LoRA that PEFT trained, train it on with pyfact, and hand it back to PEFT. Needs `pip install peft`.

python examples/from_peft.py [MODEL]
"""

import argparse
from pathlib import Path

import peft
import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import pyfact

FOLDER = Path("runs/examples/peft")
TEXT = "The night ferry leaves the old harbour at nine and reaches the island before breakfast"


def train(model: nn.Module, tokens: Tensor, steps: int) -> None:
    """The loop is the same for both libraries."""
    optimizer = torch.optim.AdamW([parameter for parameter in model.parameters() if parameter.requires_grad], lr=1e-3)
    model.train()
    for _ in range(steps):
        model(input_ids=tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=5)
    options = parser.parse_args()
    torch.manual_seed(0)
    tokens = AutoTokenizer.from_pretrained(options.model)(TEXT, return_tensors="pt").input_ids

    def backbone() -> nn.Module:
        return AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)

    @torch.no_grad()
    def report(stage: str, model: nn.Module) -> None:
        print(f"loss {stage}: {model.eval()(input_ids=tokens, labels=tokens).loss.item():.4f}")

    # What you have today. To start the same adapter in pyfact, with scale = lora_alpha / r, write
    #     pyfact.apply(backbone(), pyfact.FacTConfig(format="lora", rank=8, scale=2.0, roles=("q", "v")))
    config = peft.LoraConfig(r=8, lora_alpha=16, target_modules=["q_proj", "v_proj"])
    theirs = peft.get_peft_model(backbone(), config)
    report("before training", theirs)
    train(theirs, tokens, options.steps)
    theirs.save_pretrained(FOLDER / "trained")
    report("after training with PEFT", theirs)

    # `load_adapter` reads PEFT's folder, or its id on the Hub. It changes the model in place: there is no wrapper.
    model = backbone()
    pyfact.load_adapter(model, FOLDER / "trained")
    report("after loading into pyfact", model)
    train(model, tokens, options.steps)
    report("after training on with pyfact", model)

    # `export_lora` writes a PEFT folder from any FacT format, so whatever serves your adapters today still can.
    pyfact.export_lora(model, FOLDER / "exported")
    report("back in PEFT", peft.PeftModel.from_pretrained(backbone(), FOLDER / "exported"))


if __name__ == "__main__":
    main()
