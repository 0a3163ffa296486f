"""Classifiers of transformers and timm, and their heads."""

import inspect
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from transformers import AutoConfig, PreTrainedConfig, PreTrainedModel

from ...models.discovery.family import find_blocks
from .backbones import classifier_paths, load_pretrained, quietly

DEFAULT_MODEL = "facebook/dinov2-small"
_STRETCH_BY_KEYWORDS = ("clip", "metaclip_2")  # their signatures do not show it


def _config_with(name: str, classes: Sequence[str]) -> PreTrainedConfig:
    with quietly():
        return AutoConfig.from_pretrained(name, id2label=dict(enumerate(classes)), num_labels=len(classes))


def load_text_classifier(name: str, classes: Sequence[str]) -> PreTrainedModel:
    new = ("pooler", "pre_classifier")  # a masked language model's checkpoint has neither
    return load_pretrained("AutoModelForSequenceClassification", name, new, config=_config_with(name, classes))


def load_classifier(name: str, classes: Sequence[str]) -> PreTrainedModel:
    config = _config_with(name, classes)
    if timm_arguments := getattr(config, "model_args", None):
        timm_arguments.pop("num_classes", None)  # timm saves it, and transformers passes it too
    model = load_pretrained("AutoModelForImageClassification", name, config=config)
    try:
        find_blocks(model)
    except ValueError as error:
        if "no transformer block" not in str(error):
            raise
        raise ValueError(
            f"{name} has no transformer blocks to adapt, so choose a vision transformer such as {DEFAULT_MODEL}"
        ) from error
    return model


def class_layers(model: PreTrainedModel) -> list[nn.Linear]:
    """The layers that have a row for each class."""
    heads = (model.get_submodule(path).modules() for path in classifier_paths(model))
    return [layer for head in heads for layer in [m for m in head if isinstance(m, nn.Linear)][-1:]]


def restart_head(model: PreTrainedModel, at_random: bool) -> None:
    """A checkpoint's own head would be kept if its size happened to fit."""
    for layer in class_layers(model):
        if at_random:
            layer.reset_parameters()
        else:
            for parameter in layer.parameters():
                nn.init.zeros_(parameter)


@torch.no_grad()
def name_classes(model: PreTrainedModel, classes: Sequence[str], problem_type: str | None) -> None:
    """The head gains a row of zeros for each class past those that it has."""
    for layer in class_layers(model):
        if added := len(classes) - layer.out_features:
            layer.out_features = len(classes)
            for name, old in list(layer.named_parameters()):
                setattr(layer, name, nn.Parameter(torch.cat([old, old.new_zeros(added, *old.shape[1:])])))
    model.config.id2label = dict(enumerate(classes))
    model.config.label2id = {name: index for index, name in enumerate(classes)}
    model.config.problem_type = problem_type


def logits_of(model: PreTrainedModel, pixels: Tensor, stretched: bool = True) -> Tensor:
    """`stretched` fits the position embeddings to the pixels, in a model that must be asked to."""
    is_in_signature = "interpolate_pos_encoding" in inspect.signature(model.forward).parameters
    must_ask = stretched and (is_in_signature or model.config.model_type in _STRETCH_BY_KEYWORDS)
    return model(pixel_values=pixels, **({"interpolate_pos_encoding": True} if must_ask else {})).logits
