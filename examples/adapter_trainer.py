"""Sort reviews into good and bad with `AdapterTrainer`: transformers' `Trainer`, whose checkpoints hold no backbone.

python examples/adapter_trainer.py [MODEL]
"""

import argparse
from pathlib import Path

from transformers import (
    AutoModelForSequenceClassification,
    AutoTokenizer,
    EvalPrediction,
    PreTrainedTokenizerBase,
    TrainingArguments,
    set_seed,
)

import pyfact

FOLDER = Path("runs/examples/reviews")
VERDICTS = {
    "bad": ["was awful", "was a waste of money", "let me down", "was not good"],
    "good": ["was wonderful", "was worth the money", "made my day", "was not bad"],
}
TRAINING_SUBJECTS = ["film", "meal", "hotel", "book", "concert", "flight"]
TEST_SUBJECTS = ["play", "coffee", "tour"]


def reviews(subjects: list[str], tokenizer: PreTrainedTokenizerBase) -> list[dict[str, object]]:
    """A row of token ids and a class number for each review. Put your own texts here."""
    rows = []
    for label, verdicts in enumerate(VERDICTS.values()):
        texts = [f"the {subject} {verdict}" for subject in subjects for verdict in verdicts]
        rows += [{**tokenizer(text), "labels": label} for text in texts]
    return rows


def scores(prediction: EvalPrediction) -> dict[str, float]:
    return {"accuracy": (prediction.predictions.argmax(-1) == prediction.label_ids).mean()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--epochs", type=int, default=10)
    options = parser.parse_args()
    set_seed(0)

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = AutoModelForSequenceClassification.from_pretrained(options.model, id2label=dict(enumerate(VERDICTS)))
    # `apply` freezes the backbone. What still trains is the adapter, which it adds, and the head.
    pyfact.apply(model, pyfact.FacTConfig(format="tt", rank=8))

    arguments = TrainingArguments(
        FOLDER / "checkpoints",
        num_train_epochs=options.epochs,
        learning_rate=5e-3,  # an adapter wants about a hundred times the rate of full fine-tuning
    )
    trainer = pyfact.AdapterTrainer(
        model,
        arguments,
        train_dataset=reviews(TRAINING_SUBJECTS, tokenizer),
        eval_dataset=reviews(TEST_SUBJECTS, tokenizer),
        processing_class=tokenizer,
        compute_metrics=scores,
    )
    before = trainer.evaluate()
    trainer.train()  # resume_from_checkpoint=True goes on from the last checkpoint
    after = trainer.evaluate()
    print(f"accuracy before training: {before['eval_accuracy']:.1%}")
    print(f"accuracy after training: {after['eval_accuracy']:.1%}")

    # The adapter's folder brings its head and the names of the classes. A checkpoint loads in the same way.
    trainer.save_model(FOLDER / "final")
    deployed = AutoModelForSequenceClassification.from_pretrained(options.model)
    pyfact.load_adapter(deployed, FOLDER / "final")
    for text in ("the coffee was wonderful", "the tour let me down"):
        label = deployed(**tokenizer(text, return_tensors="pt")).logits.argmax().item()
        print(f"{text}: {deployed.config.id2label[label]}")


if __name__ == "__main__":
    main()
