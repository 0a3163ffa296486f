"""Image classification."""

import inspect
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedModel

from .backbones import add_drop_path, load_pretrained, preprocess_for, vision_config
from .images import Preprocess
from .labelled import Example, Labelled
from .loop import Metrics, Runner, Task
from .settings import Settings

DEFAULTS = {"model": "facebook/dinov2-small", "method": "tt", "lr": 3e-3}
DIGIT_PATCHES = 4  # the digits are 8 pixels wide, so more patches add little but time


def load_classifier(name: str, classes: Sequence[str]) -> PreTrainedModel:
    return load_pretrained("AutoModelForImageClassification", name, ("classifier",), id2label=dict(enumerate(classes)))


def logits_of(model: PreTrainedModel, pixels: Tensor) -> Tensor:
    resizes = "interpolate_pos_encoding" in inspect.signature(model.forward).parameters
    needs = resizes or model.config.model_type == "clip"
    return model(pixel_values=pixels, **({"interpolate_pos_encoding": True} if needs else {})).logits


class Classification(Task[Example]):
    kind = "classification"

    def __init__(self, model: PreTrainedModel, preprocess: Preprocess, data: Labelled) -> None:
        super().__init__()
        self.model, self.preprocess, self.train_set, self.test_set = model, preprocess, data.train, data.test
        self.index_of = {label: index for index, label in enumerate(data.classes)}

    def collate(self, examples: Sequence[Example]) -> dict[str, Tensor]:
        return {
            "pixels": torch.stack([self.preprocess(picture) for picture, _ in examples]),
            "labels": torch.tensor([self.index_of[label] for _, label in examples]),
        }

    def loss(self, batch: dict[str, Tensor]) -> Tensor:
        return F.cross_entropy(logits_of(self.model, batch["pixels"]), batch["labels"])

    def correct(self, batch: dict[str, Tensor]) -> list[bool]:
        return (logits_of(self.model, batch["pixels"]).argmax(1) == batch["labels"]).tolist()

    def evaluate(self, runner: Runner[Example]) -> Metrics:
        return {"accuracy": sum(runner.map(self.correct, self.test_set)) / len(self.test_set)}


def classification_task(settings: Settings, data: Labelled) -> Classification:
    """The pretrained model with a new head, not yet adapted."""
    torch.manual_seed(settings.seed)
    model = load_classifier(str(settings.model), data.classes)
    for name, head in model.named_children():
        if name.endswith("classifier"):  # a checkpoint's own head would be kept if its size happened to fit
            for parameter in head.parameters():
                torch.nn.init.zeros_(parameter)
    if settings.data == "digits" and model.config.model_type != "swin":
        settings = settings.with_defaults(image_size=DIGIT_PATCHES * vision_config(model).patch_size)
    add_drop_path(model, settings.drop_path)
    return Classification(model, preprocess_for(model, settings), data)
