"""Pretrained models from transformers, made ready for a task."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import transformers
from torch import nn
from torchvision.ops import StochasticDepth
from transformers import PreTrainedConfig, PreTrainedModel

from ..models.family import PreNorm, find_blocks
from .images import IMAGENET, Preprocess
from .settings import Settings


@contextmanager
def quietly() -> Iterator[None]:
    """transformers reports a new head as missing weights, which here is the point."""
    before = transformers.logging.get_verbosity()
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(before)


def load_pretrained(class_name: str, name: str, new: tuple[str, ...], **options: object) -> PreTrainedModel:
    """Only the modules in `new` may be absent from the checkpoint."""
    with quietly():
        model, report = getattr(transformers, class_name).from_pretrained(
            name, dtype=torch.float32, ignore_mismatched_sizes=True, output_loading_info=True, **options
        )
    absent = [*report["missing_keys"], *(entry[0] for entry in report["mismatched_keys"])]
    if absent := sorted(key for key in absent if not key.partition(".")[0].endswith(new)):
        raise ValueError(
            f"{name} does not fit {type(model).__name__}: it lacks {len(absent)} weights, such as {absent[0]}"
        )
    return model


def vision_config(model: PreTrainedModel) -> PreTrainedConfig:
    return getattr(model.config, "vision_config", model.config)


def preprocess_for(model: PreTrainedModel, settings: Settings) -> Preprocess:
    """The model's own statistics and size. A folder without a preprocessor config gets ImageNet's statistics."""
    try:
        card = transformers.ImageProcessingMixin.get_image_processor_dict(settings.model)[0]
    except OSError:
        card = {}
    size = card.get("crop_size") or card.get("size") or vision_config(model).image_size
    size = settings.image_size or (min(filter(None, size.values())) if isinstance(size, dict) else size)
    if size < vision_config(model).patch_size:
        raise ValueError(f"the image size {size} is below this model's patch size, {vision_config(model).patch_size}")
    mean, std = card.get("image_mean", IMAGENET[0]), card.get("image_std", IMAGENET[1])
    return Preprocess(size, *(IMAGENET if settings.imagenet_statistics else (tuple(mean), tuple(std))))


def add_drop_path(model: nn.Module, rate: float) -> None:
    """Stochastic depth that grows from 0 to `rate` with depth, as in timm."""
    blocks = find_blocks(model) if rate else []
    for block in blocks:
        layout = block.family.layout
        if not (isinstance(layout, PreNorm) and layout.after_attention and layout.after_mlp):
            raise ValueError(f"drop-path is not available for {block.family.name} models; pass --drop-path 0")
        for path in {layout.after_attention[-1], layout.after_mlp[-1]}:
            drop = StochasticDepth(rate * block.layer / max(1, len(blocks) - 1), "row")
            block.module.set_submodule(path, nn.Sequential(block.module.get_submodule(path), drop))
