"""Pretrained models from transformers, made ready for a task."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch
import transformers
from torch import nn
from torchvision.ops import StochasticDepth
from transformers import PreTrainedConfig, PreTrainedModel

from ...models.discovery.family import PreNorm, find_blocks
from ..notes import note

USUAL_SIZE = 224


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


def is_timm(model: PreTrainedModel) -> bool:
    return model.config.model_type == "timm_wrapper"


def classifier_paths(model: PreTrainedModel) -> list[str]:
    """The modules that turn features into classes."""
    if is_timm(model):
        names = model.timm_model.pretrained_cfg.get("classifier", "head")
        return [f"timm_model.{name}" for name in ([names] if isinstance(names, str) else names)]
    names = [name for name, _ in model.named_children() if name != "pre_classifier"]
    return [name for name in names if name.endswith("classifier") or name in ("score", "classification_head")]


def load_pretrained(class_name: str, name: str, new: Sequence[str] = (), **options: object) -> PreTrainedModel:
    """Only the classifier and the modules that `new` names may be absent from the checkpoint."""
    try:
        with quietly():
            model, report = getattr(transformers, class_name).from_pretrained(
                name,
                dtype=torch.float32,
                ignore_mismatched_sizes=True,
                output_loading_info=True,
                use_kernels=False,  # on a GPU it would download code from the Hub, for what the fused blocks do
                **options,
            )
    except ValueError as error:
        if not str(error).startswith("Unrecognized configuration class"):  # it goes on to list hundreds
            raise
        raise ValueError(f"{name} does not suit this task: transformers has no {class_name} for it") from error
    absent = [*report["missing_keys"], *(entry[0] for entry in report["mismatched_keys"])]
    heads = [f".{path}." for path in (*new, *classifier_paths(model))]
    if absent := sorted(key for key in absent if not any(head in f".{key}" for head in heads)):
        raise ValueError(
            f"{name} does not fit {type(model).__name__}: it lacks {len(absent)} weights, such as {absent[0]}"
        )
    return model


def unshadowed(name: str) -> str:
    """For a name that was not typed in this command. transformers takes a folder before a Hub id without a word."""
    if Path(name).is_absolute() or not Path(name).is_dir():
        return name
    note(f"the backbone {name} is read from the folder {Path(name).resolve()}, not from the Hub")
    return str(Path(name).resolve())


def vision_config(config: PreTrainedConfig) -> PreTrainedConfig:
    return getattr(config, "vision_config", config)


def native_size(model: PreTrainedModel) -> int:
    size = getattr(vision_config(model.config), "image_size", USUAL_SIZE)
    return size if isinstance(size, int) else min(size)


def patch_size(model: PreTrainedModel) -> int | None:
    size = getattr(vision_config(model.config), "patch_size", None)
    return size if isinstance(size, int) else None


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
