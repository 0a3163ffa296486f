"""Image classification, with one class or any number of labels to an image."""

import functools
import inspect
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from sklearn.utils.class_weight import compute_class_weight
from torch import Tensor, nn
from torchvision.transforms import InterpolationMode, v2
from transformers import AutoConfig, PreTrainedModel

from ...models.family import find_blocks
from ..data.examples import MULTI_LABEL, Example, Splits
from ..media.clips import read_image
from ..media.decoded import Decoded
from ..media.preprocessing import Preprocessing, preprocess_for
from ..notes import printable
from ..pretrained.backbones import add_drop_path, classifier_paths, is_timm, load_pretrained, patch_size, quietly
from ..results.scores import THRESHOLD, Evaluation, score_classes, score_labels
from ..run.graphs import Batch
from ..settings import Settings
from .classes import classes_of
from .task import Runner, Task

DEFAULTS = {"model": "facebook/dinov2-small", "method": "tt", "lr": 3e-3, "steady": True}
DIGIT_PATCHES = 4  # the digits are 8 pixels wide, so more patches add little but time
CROP_AREA = (0.6, 1.0)


def load_classifier(name: str, classes: Sequence[str]) -> PreTrainedModel:
    with quietly():
        config = AutoConfig.from_pretrained(name, id2label=dict(enumerate(classes)), num_labels=len(classes))
    if timm_arguments := getattr(config, "model_args", None):
        timm_arguments.pop("num_classes", None)  # timm saves it, and transformers passes it too
    model = load_pretrained("AutoModelForImageClassification", name, config=config)
    try:
        find_blocks(model)
    except ValueError as error:
        if "no transformer block" not in str(error):
            raise
        raise ValueError(
            f"{name} has no transformer blocks to adapt, so choose a vision transformer such as {DEFAULTS['model']}"
        ) from error
    return model


def class_layers(model: PreTrainedModel) -> list[nn.Linear]:
    """The layers that have a row for each class."""
    heads = (model.get_submodule(path).modules() for path in classifier_paths(model))
    return [layer for head in heads for layer in [m for m in head if isinstance(m, nn.Linear)][-1:]]


def logits_of(model: PreTrainedModel, pixels: Tensor) -> Tensor:
    resizes = "interpolate_pos_encoding" in inspect.signature(model.forward).parameters
    needs = resizes or model.config.model_type == "clip"
    return model(pixel_values=pixels, **({"interpolate_pos_encoding": True} if needs else {})).logits


def set_input_size(model: PreTrainedModel, size: int) -> None:
    """timm's models are built for one size, where transformers' adapt in each call."""
    if is_timm(model) and hasattr(model.timm_model, "set_input_size"):
        built_for = model.config.pretrained_cfg["input_size"][-1]
        if size != built_for:
            model.timm_model.set_input_size(img_size=(size, size))
            model.config.model_args = (model.config.model_args or {}) | {"img_size": size}


@torch.no_grad()
def _check_size(model: PreTrainedModel, size: int) -> None:
    try:
        logits_of(model, torch.zeros(1, 3, size, size))
    except (AssertionError, RuntimeError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        raise ValueError(f"this model cannot take images of {size} px ({cause}); leave out --image-size") from error


class Classification(Task[Example]):
    def __init__(
        self, model: PreTrainedModel, preprocess: Preprocessing, classes: Sequence[str], data: Splits[Example]
    ) -> None:
        super().__init__()
        self.model, self.preprocess, self.data = model, preprocess, data
        self.decoded = Decoded(functools.partial(read_image, preprocess=preprocess))
        self.multi_label = data.kind == MULTI_LABEL
        self.augmentation: v2.Transform | None = None
        self.register_buffer("weights", None)
        if self.multi_label:
            self.criterion = "mean_average_precision"
        self.name_classes(classes)

    @torch.no_grad()
    def name_classes(self, classes: Sequence[str]) -> None:
        """The head gains a row of zeros for each class past those that it has."""
        self.classes, self.index_of = list(classes), {label: index for index, label in enumerate(classes)}
        for layer in class_layers(self.model):
            if added := len(classes) - layer.out_features:
                layer.out_features = len(classes)
                for name, old in list(layer.named_parameters()):
                    setattr(layer, name, nn.Parameter(torch.cat([old, old.new_zeros(added, *old.shape[1:])])))
        self.model.config.id2label, self.model.config.label2id = dict(enumerate(classes)), self.index_of
        if self.multi_label:
            self.model.config.problem_type = "multi_label_classification"

    def class_layers(self) -> list[nn.Linear]:
        return class_layers(self.model)

    def augment(self) -> None:
        crop = v2.RandomResizedCrop(self.preprocess.size, CROP_AREA, interpolation=InterpolationMode.BICUBIC)
        self.augmentation = v2.Compose([crop, v2.RandomHorizontalFlip()])

    def balance(self) -> None:
        """Each class weighs the same in the loss; with several labels, each label's presence and its absence do."""
        targets = self.targets(self.data.train)
        if self.multi_label:
            self.weights = (1 - targets).sum(0).clamp(min=1) / targets.sum(0).clamp(min=1)
        else:
            present = targets.unique()
            weights = compute_class_weight("balanced", classes=present.numpy(), y=targets.numpy())
            self.weights = torch.ones(len(self.classes)).index_put((present,), torch.from_numpy(weights).float())
            self.criterion = "balanced_accuracy"

    def targets(self, examples: Sequence[Example]) -> Tensor:
        if not self.multi_label:
            return torch.tensor([self.index_of[example.labels[0]] for example in examples])
        targets = torch.zeros(len(examples), len(self.classes))
        for row, example in zip(targets, examples, strict=True):
            row[[self.index_of[name] for name in example.labels]] = 1
        return targets

    def collate(self, examples: Sequence[Example]) -> Batch:
        pictures = [self.decoded(example.media) for example in examples]
        if self.training and self.augmentation is not None:
            pictures = list(map(self.augmentation, pictures))
        return {"pixels": self.preprocess.normalize(torch.stack(pictures)), "labels": self.targets(examples)}

    def loss(self, batch: Batch) -> Tensor:
        logits = logits_of(self.model, batch["pixels"])
        if self.multi_label:
            return F.binary_cross_entropy_with_logits(logits.float(), batch["labels"], pos_weight=self.weights)
        # Not divided by the batch's weights, which would differ among the processes.
        return F.cross_entropy(logits, batch["labels"], self.weights, reduction="none").mean()

    def probabilities(self, batch: Batch) -> np.ndarray:
        logits = logits_of(self.model, batch["pixels"]).float()
        return (logits.sigmoid() if self.multi_label else logits.softmax(1)).cpu().numpy()

    def ranked(self, probabilities: np.ndarray, count: int | None = None) -> list[tuple[str, float]]:
        """One image's likeliest labels. Without a count, those that are predicted."""
        count = count or (int((probabilities >= THRESHOLD).sum()) if self.multi_label else 1)
        return [(self.classes[i], float(probabilities[i])) for i in np.argsort(-probabilities, kind="stable")[:count]]

    def evaluate(self, runner: Runner[Example], examples: Sequence[Example]) -> Evaluation:
        probabilities, truth = np.stack(runner.map(self.probabilities, examples)), self.targets(examples).numpy()
        if not np.isfinite(probabilities).all():
            raise FloatingPointError("the model's outputs are not finite; lower --lr or --scale")
        if self.multi_label:
            evaluation = score_labels(self.classes, truth.astype(bool), probabilities)
        else:
            evaluation = score_classes(self.classes, truth, probabilities.argmax(1))
        for index, (example, ranked) in enumerate(zip(examples, map(self.ranked, probabilities), strict=True)):
            if set(dict(ranked)) != set(example.labels):
                evaluation.wrong.append(self._mistake(example, index, dict(ranked)))
        return evaluation

    def _mistake(self, example: Example, index: int, predicted: dict[str, float]) -> dict[str, object]:
        file = printable(example.media) if isinstance(example.media, Path) else f"image {index}"
        if self.multi_label:
            return {"file": file, "labels": list(example.labels), "predicted": list(predicted)}
        ((name, probability),) = predicted.items()
        return {"file": file, "label": example.label, "predicted": name, "probability": round(probability, 6)}


def classification_task(settings: Settings, data: Splits[Example]) -> Classification:
    """The pretrained model with a new head, not yet adapted."""
    torch.manual_seed(settings.seed)
    classes = classes_of(data)
    model = load_classifier(str(settings.model), classes)
    for layer in class_layers(model):  # a checkpoint's own head would be kept if its size happened to fit
        for parameter in layer.parameters():
            nn.init.zeros_(parameter)
    if settings.data == "digits" and (patch := patch_size(model)) and not hasattr(model.config, "depths"):
        settings = settings.with_defaults(image_size=DIGIT_PATCHES * patch)
    preprocess = preprocess_for(model, settings)
    set_input_size(model, preprocess.size)
    if settings.image_size:
        _check_size(model, preprocess.size)
    add_drop_path(model, settings.drop_path)
    return Classification(model, preprocess, classes, data)
