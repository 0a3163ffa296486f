"""What the tasks that label pictures share, with one class to a picture or with any number of labels."""

import functools
from collections.abc import Iterator, Sequence
from pathlib import Path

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
from ..pretrained.classifiers import DEFAULT_MODEL, load_classifier, logits_of
from ..pretrained.resizing import check_size, fixed_at_size, set_input_size
from ..results.printer import Printer
from ..settings import Settings
from ..threads import in_threads
from .feed import Batch
from .labelling import PREDICTED_AT_ONCE, Labelling, Targets
from .on_media import MediaFeed, MediaTask
from .runner import groups_of
from .task import Inquiry, OnnxGraph, PredictionForm
from .trained import Trained

DIGIT_PATCHES = 4  # the digits are 8 pixels wide, so more patches add little but time
CROP_AREA = (0.6, 1.0)


class PictureFeed(MediaFeed[Example]):
    def __init__(self, preprocess: Preprocessing, targets: Targets, augment: bool) -> None:
        super().__init__(preprocess, functools.partial(read_image, preprocess=preprocess))
        self.targets = targets
        crop = v2.RandomResizedCrop(preprocess.size, CROP_AREA, interpolation=InterpolationMode.BICUBIC)
        self.augmentation = v2.Compose([crop, v2.RandomHorizontalFlip()]) if augment else None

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


class PictureTask(MediaTask[Example], Labelling[Example]):
    defaults = {"model": DEFAULT_MODEL, "method": "tt", "lr": 3e-3, "steady": True}
    prediction = PredictionForm(columns=("file", "label", "probability"), needed=("paths",), optional=("top_k",))
    switches = (*MediaTask.switches, "augment", "balance")

    feed: PictureFeed

    def __init__(self, settings: Settings, data: Splits[Example], start: Trained | None = None) -> None:
        super().__init__(settings, data, start)
        self.feed = PictureFeed(self._preprocess, self.targets, settings.augment)

    def pretrained(self, classes: Sequence[str]) -> PreTrainedModel:
        return load_classifier(str(self.settings.model), classes)

    def _new_preprocessing(self) -> Preprocessing:
        settings = self.settings
        patch = patch_size(self.model)
        if settings.data == "digits" and patch and not hasattr(self.model.config, "depths"):
            settings = settings.with_defaults(image_size=DIGIT_PATCHES * patch)
        preprocess = preprocess_for(self.model, settings)
        set_input_size(self.model, preprocess.size)
        if settings.image_size:
            check_size(self.model, preprocess.size, logits_of)
        return preprocess

    def load(self, classes: Sequence[str], start: Trained | None) -> None:
        super().load(classes, start)
        if start is None:
            self._preprocess = self._new_preprocessing()
        else:
            self._preprocess = stored_preprocessing(start.record.get("preprocess"), self.model, self.settings)
            set_input_size(self.model, self._preprocess.size)
        add_drop_path(self.model, self.settings.drop_path)

    def logits(self, batch: Batch) -> Tensor:
        return logits_of(self.model, batch["pixels"])

    def naming(self, example: Example, index: int) -> dict[str, object]:
        return {"file": printable(example.media) if isinstance(example.media, Path) else f"image {index}"}

    def _print_labels(self, pictures: Sequence[tuple[str, Tensor]], top_k: int | None, printer: Printer) -> None:
        files, prepared = zip(*pictures, strict=True)
        pixels = self.preprocess.normalize(torch.stack(prepared)).to(self.model.device)
        for file, probabilities in zip(files, self.probabilities({"pixels": pixels}), strict=True):
            self.print_labels(file, probabilities, top_k, printer)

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
        backbone = super().lora_backbone()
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
