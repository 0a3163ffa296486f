"""Pictures into a model's input. `prepare` gives what is kept between epochs, and `normalize` finishes a batch."""

from contextlib import suppress
from dataclasses import asdict, dataclass

import numpy as np
import torch
import transformers
from PIL import Image
from torch import Tensor
from transformers.utils import IMAGE_PROCESSOR_NAME, PROCESSOR_NAME, cached_file

from ..notes import note
from ..pretrained.backbones import is_timm, native_size, patch_size, quietly
from ..settings import Settings

IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
OWN_PROCESSOR = {"processor": "backbone"}


@dataclass(frozen=True)
class Preprocess:
    """A bicubic resize to a square, then normalisation. It is stored with the adapter, for `predict`."""

    size: int
    mean: tuple[float, ...]
    std: tuple[float, ...]

    def prepare(self, picture: Image.Image) -> Tensor:
        square = picture.resize((self.size, self.size), Image.Resampling.BICUBIC)
        return torch.from_numpy(np.array(square)).permute(2, 0, 1).contiguous()

    def normalize(self, prepared: Tensor) -> Tensor:
        mean, std = (torch.tensor(values)[:, None, None] for values in (self.mean, self.std))
        return prepared.float().div_(255).sub_(mean).div_(std)

    def record(self) -> dict[str, object]:
        return asdict(self)

    def as_processor(self, kind: type) -> transformers.BaseImageProcessor:
        size = {"height": self.size, "width": self.size}
        return kind(size=size, resample=3, image_mean=list(self.mean), image_std=list(self.std), do_convert_rgb=True)

    def as_timm_card(self) -> dict[str, object]:
        return {
            "input_size": [3, self.size, self.size],
            "mean": list(self.mean),
            "std": list(self.std),
            "interpolation": "bicubic",
            "crop_pct": 1.0,
            "crop_mode": "squash",
        }


class OwnProcessor:
    """The backbone's image processor, which is what an adapter saved from Python was trained with."""

    def __init__(self, name: str) -> None:
        with quietly():
            self.processor = transformers.AutoImageProcessor.from_pretrained(name)
        self.size = self.prepare(Image.new("RGB", (64, 64))).shape[-1]

    def prepare(self, picture: Image.Image) -> Tensor:
        return self.processor(picture, return_tensors="pt")["pixel_values"][0]

    def normalize(self, prepared: Tensor) -> Tensor:
        return prepared

    def record(self) -> dict[str, object]:
        return dict(OWN_PROCESSOR)

    def as_processor(self, kind: type) -> transformers.BaseImageProcessor:
        """timm's cannot be saved, so it is restated: a resize and a central crop."""
        card = getattr(self.processor, "data_config", None)
        if card is None:
            return self.processor
        edge = int(self.size / card["crop_pct"])
        return transformers.BitImageProcessorPil(
            size={"height": edge, "width": edge} if card["crop_mode"] == "squash" else {"shortest_edge": edge},
            crop_size=self.size,
            resample=Image.Resampling[card["interpolation"].upper()],
            image_mean=list(card["mean"]),
            image_std=list(card["std"]),
        )


Preprocessing = Preprocess | OwnProcessor


def _has_processor(name: str) -> bool:
    for file in (IMAGE_PROCESSOR_NAME, PROCESSOR_NAME):
        with suppress(OSError):
            if cached_file(name, file):
                return True
    return False


def _card(model: transformers.PreTrainedModel, name: str) -> dict:
    """The settings of the backbone's processor. It may have none, but one that cannot be read is an error."""
    if is_timm(model):
        card = getattr(model.config, "pretrained_cfg", None) or model.timm_model.pretrained_cfg
        return {"image_mean": card["mean"], "image_std": card["std"], "size": card["input_size"][-1]}
    if _has_processor(name):
        return transformers.ImageProcessingMixin.get_image_processor_dict(name)[0]
    note(f"{name} has no {IMAGE_PROCESSOR_NAME}, so images are normalised with ImageNet's statistics")
    return {}


def _statistics(card: dict) -> tuple[tuple[float, ...], ...]:
    """For values from 0 to 1, whatever the processor's own scale."""
    given = card.get("image_mean", IMAGENET[0]), card.get("image_std", IMAGENET[1])
    white = round(255 * card.get("rescale_factor", 1 / 255), 9) if card.get("do_rescale", True) else 255
    return tuple(
        tuple((np.broadcast_to(values, 3) / white).tolist())
        for values in (given if card.get("do_normalize", True) else (0, 1))
    )


def preprocess_for(model: transformers.PreTrainedModel, settings: Settings) -> Preprocess:
    """The model's own statistics and size, unless the settings give others."""
    card = _card(model, str(settings.model))
    size = card.get("crop_size") or card.get("size") or native_size(model)
    size = settings.image_size or (min(filter(None, size.values())) if isinstance(size, dict) else size)
    if size < (patch_size(model) or 1):
        raise ValueError(f"the image size {size} is below this model's patch size, {patch_size(model)}")
    return Preprocess(size, *(IMAGENET if settings.imagenet_statistics else _statistics(card)))


def stored_preprocessing(record: dict | None, model: transformers.PreTrainedModel, settings: Settings) -> Preprocessing:
    """What `finetune` recorded, or else the backbone's own."""
    name = str(settings.model)
    if record is not None and record != OWN_PROCESSOR:
        return Preprocess(**record)
    if is_timm(model) or _has_processor(name):
        return OwnProcessor(name)
    return preprocess_for(model, settings)
