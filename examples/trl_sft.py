"""Teach a chat model a reply with TRL's `SFTTrainer`. Needs `pip install trl`.

python examples/trl_sft.py [MODEL]
"""

import argparse
from pathlib import Path

import datasets
import torch
import trl
from transformers import AutoModelForCausalLM, AutoTokenizer, set_seed

import pyfact

FOLDER = Path("runs/examples/sft")
TRAINING_TOPICS = ["ferry", "tide", "fog", "mooring", "lighthouse", "anchor", "pier", "buoy"]
TEST_TOPICS = ["trawler", "storm"]
REPLY = "Please ask the harbour office"


class Trainer(pyfact.AdapterTrainer, trl.SFTTrainer):
    """In this order. Its checkpoints hold the adapter alone, and its loss never builds the whole logits."""


def question(topic: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": f"Tell me about the {topic}"}]


def chats(topics: list[str]) -> datasets.Dataset:
    """With a prompt and a completion, TRL learns the completion alone. Put your own rows here."""
    rows = [{"prompt": question(topic), "completion": [{"role": "assistant", "content": REPLY}]} for topic in topics]
    return datasets.Dataset.from_list(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=12)
    options = parser.parse_args()
    set_seed(0)

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    pyfact.apply(model, pyfact.FacTConfig(format="tt", rank=8))  # in place of TRL's peft_config

    arguments = trl.SFTConfig(
        str(FOLDER / "checkpoints"),
        max_steps=options.steps,
        per_device_train_batch_size=4,
        learning_rate=3e-3,  # TT wants about ten times the rate that is usual for LoRA
        gradient_checkpointing=False,
        bf16=False,  # TRL's default asks for a GPU
    )
    trainer = Trainer(
        model,
        arguments,
        train_dataset=chats(TRAINING_TOPICS),
        eval_dataset=chats(TEST_TOPICS),
        processing_class=tokenizer,
    )
    before = trainer.evaluate()
    trainer.train()
    after = trainer.evaluate()
    print(f"loss before training: {before['eval_loss']:.3f}")
    print(f"loss after training: {after['eval_loss']:.3f}")

    trainer.save_model(str(FOLDER / "final"))
    deployed = pyfact.load_adapter(AutoModelForCausalLM.from_pretrained(options.model), FOLDER / "final")
    prompt = tokenizer.apply_chat_template(question(TEST_TOPICS[0]), add_generation_prompt=True, return_tensors="pt")
    reply = deployed.generate(**prompt, max_new_tokens=20)[0, prompt["input_ids"].shape[1] :]
    print(f"reply after training: {tokenizer.decode(reply, skip_special_tokens=True)}")


if __name__ == "__main__":
    main()
