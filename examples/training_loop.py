"""Teach a vision model to read handwritten digits, with FacT in a plain training loop.

python examples/training_loop.py [MODEL]
"""

import argparse

import torch
from PIL import Image
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset
from transformers import AutoImageProcessor, AutoModelForImageClassification

import pyfact

FOLDER = "runs/examples/digits"
CLASSES = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
TRAINING_IMAGES = 640
TEST_IMAGES = 200


def read_digits(model_name: str, size: int, count: int) -> tuple[Tensor, Tensor]:
    """Pixels as the model wants them, and class numbers. Put your own pictures here."""
    digits = load_digits()
    pictures = [Image.fromarray((grey * 15).astype("uint8")).convert("RGB") for grey in digits.images[:count]]
    processor = AutoImageProcessor.from_pretrained(model_name)
    batch = processor(pictures, size={"height": size, "width": size}, do_center_crop=False, return_tensors="pt")
    return batch.pixel_values, torch.tensor(digits.target[:count])


def pretrained(model_name: str) -> nn.Module:
    """The backbone, with a new head for our classes."""
    return AutoModelForImageClassification.from_pretrained(
        model_name, id2label=dict(enumerate(CLASSES)), ignore_mismatched_sizes=True
    )


@torch.no_grad()
def accuracy(model: nn.Module, pixels: Tensor, labels: Tensor) -> float:
    guesses = model.eval()(pixel_values=pixels).logits.argmax(-1)
    return (guesses == labels).float().mean().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="facebook/dinov2-small")
    parser.add_argument("--image-size", type=int, default=42, help="DINOv2 takes any size, and ViT only its own")
    parser.add_argument("--epochs", type=int, default=3)
    options = parser.parse_args()
    torch.manual_seed(0)

    pixels, labels = read_digits(options.model, options.image_size, TRAINING_IMAGES + TEST_IMAGES)
    loader = DataLoader(TensorDataset(pixels[:TRAINING_IMAGES], labels[:TRAINING_IMAGES]), batch_size=16, shuffle=True)
    test = pixels[-TEST_IMAGES:], labels[-TEST_IMAGES:]

    # `apply` freezes the backbone. What still trains is the adapter, which it adds, and the head.
    model = pyfact.apply(pretrained(options.model), pyfact.FacTConfig(format="tt", rank=8))
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    print(f"training {sum(map(torch.numel, trained)):,} of {model.num_parameters():,} parameters")
    print(f"accuracy before training: {accuracy(model, *test):.1%}")

    optimizer = torch.optim.AdamW(trained)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, max_lr=3e-3, total_steps=options.epochs * len(loader))
    for epoch in range(1, options.epochs + 1):
        model.train()
        for batch_pixels, batch_labels in loader:
            model(pixel_values=batch_pixels, labels=batch_labels).loss.backward()
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
        print(f"accuracy after epoch {epoch}: {accuracy(model, *test):.1%}")

    # The folder holds only what trained. To use it later, load the backbone and then the adapter.
    pyfact.save_adapter(model, FOLDER)
    deployed = pretrained(options.model)
    pyfact.load_adapter(deployed, FOLDER)
    # Merging adds the update to the weights, which leaves a plain transformers model.
    pyfact.merge(deployed)
    print(f"accuracy after loading and merging: {accuracy(deployed, *test):.1%}")


if __name__ == "__main__":
    main()
