"""What the tasks that label pictures share, with one class to a picture or with any number of labels."""

import functools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import ClassVar

import numpy as np
import torch
import transformers
from torch import Tensor, nn
from torchvision.transforms import InterpolationMode, v2
from transformers import PreTrainedModel

from ..data.examples import Example, Splits
from ..media.clips import read_image
from ..media.folders import images_in
from ..media.preprocessing import Preprocess, Preprocessing, preprocess_for, stored_preprocessing
from ..notes import note, printable
from ..pretrained.backbones import add_drop_path, is_timm, patch_size
from ..pretrained.classifiers import DEFAULT_MODEL, class_layers, load_classifier, logits_of, name_classes, restart_head
from ..pretrained.resizing import check_size, fixed_at_size, set_input_size
from ..results.printer import Cell, Printer
from ..settings import Settings
from ..threads import in_threads
from .classes import check_known, classes_of, gaps, note_slips
from .feed import Batch
from .on_media import MediaFeed, MediaTask
from .runner import groups_of
from .task import Inquiry, OnnxGraph, PredictionForm
from .trained import Trained

DIGIT_PATCHES = 4  # the digits are 8 pixels wide, so more patches add little but time
CROP_AREA = (0.6, 1.0)
PREDICTED_AT_ONCE = 32


class PictureFeed(MediaFeed[Example]):
    def __init__(self, preprocess: Preprocessing, classes: Sequence[str], augment: bool) -> None:
        super().__init__(preprocess, functools.partial(read_image, preprocess=preprocess))
        self.index_of = {name: index for index, name in enumerate(classes)}
        crop = v2.RandomResizedCrop(preprocess.size, CROP_AREA, interpolation=InterpolationMode.BICUBIC)
        self.augmentation = v2.Compose([crop, v2.RandomHorizontalFlip()]) if augment else None

    def targets(self, examples: Sequence[Example]) -> Tensor:
        raise NotImplementedError

    def collate(self, examples: Sequence[Example], fetched: Sequence[object], training: bool) -> Batch:
        pictures = self.pixels(examples, fetched)
        if training and self.augmentation is not None:
            pictures = list(map(self.augmentation, pictures))
        return {"pixels": self.preprocess.normalize(torch.stack(pictures)), "labels": self.targets(examples)}


class _Logits(nn.Module):
    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__()
        self.model = model

    def forward(self, pixel_values: Tensor) -> Tensor:
        return logits_of(self.model, pixel_values)


def _files(paths: Sequence[Path], printer: Printer) -> Iterator[Path]:
    for path in paths:
        try:
            files = images_in(path) if path.is_dir() else [path]
        except OSError as error:
            printer.failure(str(error))
            continue
        if not files:
            printer.failure(f"{path} holds no images")
        yield from files


def file_of(example: Example, index: int) -> str:
    return printable(example.media) if isinstance(example.media, Path) else f"image {index}"


class PictureTask(MediaTask[Example]):
    defaults = {"model": DEFAULT_MODEL, "method": "tt", "lr": 3e-3, "steady": True}
    prediction = PredictionForm(columns=("file", "label", "probability"), optional=("top_k",))
    switches = ("augment", "balance")
    problem_type: ClassVar[str | None] = None  # by which transformers knows how to read the logits
    feed_class: ClassVar[type[PictureFeed]]

    feed: PictureFeed
    weights: Tensor | None  # of the classes in the loss

    def __init__(self, settings: Settings, data: Splits[Example], start: Trained | None = None) -> None:
        super().__init__(settings, data)
        self._owner = start.folder if start else "the adapter"
        preprocess = self._load_new() if start is None else self._load_trained(start)
        name_classes(self.model, self.classes, self.problem_type)
        self.feed = self.feed_class(preprocess, self.classes, settings.augment)
        self.register_buffer("weights", None)

    def _load_new(self) -> Preprocessing:
        settings = self.settings
        self.classes = classes_of(self.data)
        self.model = load_classifier(str(settings.model), self.classes)
        restart_head(self.model, at_random=settings.init == "authors")
        patch = patch_size(self.model)
        if settings.data == "digits" and patch and not hasattr(self.model.config, "depths"):
            settings = settings.with_defaults(image_size=DIGIT_PATCHES * patch)
        preprocess = preprocess_for(self.model, settings)
        set_input_size(self.model, preprocess.size)
        if settings.image_size:
            check_size(self.model, preprocess.size, logits_of)
        add_drop_path(self.model, settings.drop_path)
        return preprocess

    def _load_trained(self, start: Trained) -> Preprocessing:
        """The classes that it knows keep their rows, and any others of the training data follow."""
        self.model = load_classifier(str(self.settings.model), start.stored.labels or ["0", "1"])
        preprocess = stored_preprocessing(start.record.get("preprocess"), self.model, self.settings)
        set_input_size(self.model, preprocess.size)
        add_drop_path(self.model, self.settings.drop_path)
        start.install(self.model)
        known = start.stored.labels or [f"LABEL_{index}" for index in range(self.class_layers()[0].out_features)]
        self.classes = classes_of(self.data, known) if self.data.train else known
        return preprocess

    def class_layers(self) -> list[nn.Linear]:
        return class_layers(self.model)

    def labels(self) -> list[str]:
        return self.classes

    def balance(self) -> None:
        """Sets `weights`, so that rare classes count as much as common ones."""
        raise NotImplementedError

    def start_training(self) -> list[str]:
        note_slips(self.data, self.classes)
        if self.settings.balance:
            self.balance()
        return gaps(self.data, self.classes)

    def check_scorable(self, examples: Sequence[Example]) -> None:
        check_known(examples, self.classes, f"{self._owner} does not know")

    def from_logits(self, logits: Tensor) -> Tensor:
        """The probabilities."""
        raise NotImplementedError

    def predicted_count(self, probabilities: np.ndarray) -> int:
        """How many of one picture's likeliest labels count as predicted."""
        raise NotImplementedError

    def probabilities(self, batch: Batch) -> np.ndarray:
        probabilities = self.from_logits(logits_of(self.model, batch["pixels"]).float()).cpu().numpy()
        if not np.isfinite(probabilities).all():
            raise FloatingPointError("the model's outputs are not finite; lower --lr or --scale")
        return probabilities

    def ranked(self, probabilities: np.ndarray, count: int | None = None) -> dict[str, float]:
        """One picture's likeliest labels. Without a count, those that are predicted."""
        likeliest = np.argsort(-probabilities, kind="stable")[: count or self.predicted_count(probabilities)]
        return {self.classes[index]: float(probabilities[index]) for index in likeliest}

    def _print_labels(self, pictures: Sequence[tuple[str, Tensor]], top_k: int | None, printer: Printer) -> None:
        files, prepared = zip(*pictures, strict=True)
        pixels = self.preprocess.normalize(torch.stack(prepared)).to(self.model.device)
        for file, probabilities in zip(files, self.probabilities({"pixels": pixels}), strict=True):
            ranked = self.ranked(probabilities, top_k)
            record = {"file": file, "labels": list(ranked), "probabilities": [round(p, 6) for p in ranked.values()]}
            rows: list[Sequence[Cell]] = [(file, *pair) for pair in ranked.items()]
            printer.result(record, rows or [(file, "", "")])

    def predict(self, request: Inquiry, printer: Printer) -> None:
        for files in groups_of(list(_files(request.paths, printer)), PREDICTED_AT_ONCE):
            pictures = []
            for file, pixels in zip(files, in_threads(self.feed.decoded.attempt, files), strict=True):
                if isinstance(pixels, str):
                    printer.failure(pixels)
                else:
                    pictures.append((str(file), pixels))
            if pictures:
                self._print_labels(pictures, request.top_k, printer)

    def _stating_preprocessing(self, model: PreTrainedModel) -> PreTrainedModel:
        """A timm model's processor is read from the model's config."""
        if is_timm(model) and isinstance(self.preprocess, Preprocess):
            model.config.pretrained_cfg = model.config.pretrained_cfg | self.preprocess.as_timm_card()
        return model

    def trial_output(self) -> Tensor:
        return logits_of(self.model, self.blank_pixels(1))

    def standalone(self) -> PreTrainedModel:
        return self._stating_preprocessing(fixed_at_size(self.model, self.preprocess.size, logits_of))

    def lora_backbone(self) -> PreTrainedModel:
        """Always one of its own, since no checkpoint's config has these classes."""
        backbone = load_classifier(str(self.settings.model), self.classes)
        name_classes(backbone, self.classes, self.problem_type)
        set_input_size(backbone, self.preprocess.size)
        return self._stating_preprocessing(fixed_at_size(backbone, self.preprocess.size, logits_of))

    def onnx_graph(self) -> OnnxGraph:
        example = self.blank_pixels(2)  # a batch of one would be taken for a constant
        module = _Logits(self._stating_preprocessing(self.model))
        return OnnxGraph(module, inputs={"pixel_values": example}, outputs=["logits"])

    def save_processors(self, folder: Path) -> None:
        self.preprocess.as_processor(transformers.ViTImageProcessor).save_pretrained(folder)
        note(
            "the exported processor cannot treat transparency as pyfact does: put transparent images on white, and "
            "turn photos upright, before it sees them"
        )
