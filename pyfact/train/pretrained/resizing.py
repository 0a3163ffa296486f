"""A vision model at another image size than its own."""

import copy
from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor
from transformers import PreTrainedModel

from .backbones import is_timm, vision_config


class Seeing(Protocol):
    """Runs a model on pixels. `stretched` asks it to stretch its position embeddings to them."""

    def __call__(self, model: PreTrainedModel, pixels: Tensor, stretched: bool) -> Tensor: ...


_STRETCH = "interpolate_pos_encoding"
_BAD_SIZE = (AssertionError, RuntimeError, ValueError)


def set_input_size(model: PreTrainedModel, size: int) -> None:
    """timm's models are built for one size, where transformers' adapt in each call."""
    if is_timm(model) and hasattr(model.timm_model, "set_input_size"):
        built_for = model.config.pretrained_cfg["input_size"][-1]
        if size != built_for:
            model.timm_model.set_input_size(img_size=(size, size))
            model.config.model_args = (model.config.model_args or {}) | {"img_size": size}


@torch.no_grad()
def check_size(model: PreTrainedModel, size: int, see: Seeing) -> None:
    try:
        see(model, torch.zeros(1, 3, size, size), stretched=True)
    except _BAD_SIZE as error:
        cause = str(error).partition("\n")[0]
        raise ValueError(f"this model cannot take images of {size} px ({cause}); leave out --image-size") from error


def _noting(method: Callable[..., Tensor], results: dict[str, Tensor], path: str) -> Callable[..., Tensor]:
    return lambda *args, **options: results.setdefault(path, method(*args, **options))


def _stretched_tables(model: PreTrainedModel, pixels: Tensor, see: Seeing) -> dict[str, Tensor]:
    """The position embeddings that the model makes for these pixels, by the name of the parameter they come from."""
    made: dict[str, Tensor] = {}
    owners = {path: module for path, module in model.named_modules() if hasattr(type(module), _STRETCH)}
    for path, module in owners.items():
        setattr(module, _STRETCH, _noting(getattr(module, _STRETCH), made, path))
    try:
        see(model, pixels, stretched=True)
    finally:
        for module in owners.values():
            delattr(module, _STRETCH)
    return {
        f"{path}.{name}": table.reshape(*parameter.shape[:-2], -1, parameter.shape[-1])
        for path, table in made.items()
        for name, parameter in owners[path].named_parameters()
        if name.startswith("position_embedding")
    }


def _rebuilt(model: PreTrainedModel, pixels: Tensor, see: Seeing) -> PreTrainedModel:
    config = copy.deepcopy(model.config)
    vision = vision_config(config)
    size = pixels.shape[-1]
    vision.image_size = size if isinstance(vision.image_size, int) else [size, size]
    rebuilt = type(model)(config).eval()
    rebuilt.load_state_dict(model.state_dict() | _stretched_tables(model, pixels, see))
    return rebuilt


@torch.no_grad()
def fixed_at_size(model: PreTrainedModel, size: int, see: Seeing) -> PreTrainedModel:
    """A model whose plain call gives at `size` what this one gives when stretched. It is this one, if that does."""
    pixels = torch.randn(1, 3, size, size, generator=torch.Generator().manual_seed(0))
    wanted = see(model.eval(), pixels, stretched=True)
    for make in (lambda: model, lambda: _rebuilt(model, pixels, see)):
        try:
            candidate = make()
            torch.testing.assert_close(see(candidate, pixels, stretched=False), wanted, rtol=1e-4, atol=1e-5)
            return candidate
        except _BAD_SIZE:
            continue
    raise ValueError(
        f"transformers cannot hold a {type(model).__name__} that is fixed at {size} px; export it --to onnx, or train "
        "without --image-size"
    )
