"""Make a chat model prefer a polite reply with TRL's `DPOTrainer`, on one backbone. Needs `pip install trl`.

python examples/trl_dpo.py [MODEL] [--adapter runs/examples/sft/final]
"""

import argparse
from pathlib import Path

import datasets
import torch
import trl
from transformers import AutoModelForCausalLM, AutoTokenizer, set_seed

import pyfact

FOLDER = Path("runs/examples/dpo")
TRAINING_THINGS = ["ticket", "key", "coat", "bag", "map", "phone", "hat", "wallet"]
TEST_THINGS = ["scarf", "passport", "umbrella", "watch"]


class Trainer(pyfact.AdapterTrainer, trl.DPOTrainer):
    """In this order. The reference is the model as it is when training begins, and shares the backbone's tensors."""


def preferences(things: list[str]) -> datasets.Dataset:
    """Put your own pairs here."""
    rows = [
        {
            "prompt": [{"role": "user", "content": f"I have lost my {thing}"}],
            "chosen": [{"role": "assistant", "content": f"I am sorry and will help you find your {thing}"}],
            "rejected": [{"role": "assistant", "content": f"Your {thing} is not my problem"}],
        }
        for thing in things
    ]
    return datasets.Dataset.from_list(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--adapter", help="the folder of a fine-tuned adapter to go on from")
    parser.add_argument("--steps", type=int, default=8)
    options = parser.parse_args()
    set_seed(0)

    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    if options.adapter:
        pyfact.load_adapter(model, options.adapter)
    else:
        pyfact.apply(model, pyfact.FacTConfig(format="tt", rank=8))

    arguments = trl.DPOConfig(
        str(FOLDER / "checkpoints"),
        max_steps=options.steps,
        per_device_train_batch_size=2,
        learning_rate=1e-3,
        gradient_checkpointing=False,
        bf16=False,  # TRL's default asks for a GPU
    )
    trainer = Trainer(
        model,
        args=arguments,
        train_dataset=preferences(TRAINING_THINGS),
        eval_dataset=preferences(TEST_THINGS),
        processing_class=AutoTokenizer.from_pretrained(options.model),
    )
    before = trainer.evaluate()
    trainer.train()
    after = trainer.evaluate()
    print(f"loss before training: {before['eval_loss']:.3f}")  # ln 2, as the model still equals its reference
    print(f"loss after training: {after['eval_loss']:.3f}")
    print(f"chosen replies preferred: {after['eval_rewards/accuracies']:.0%}")
    trainer.save_model(str(FOLDER / "final"))


if __name__ == "__main__":
    main()
