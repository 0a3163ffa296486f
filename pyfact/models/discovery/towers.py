"""The name of the encoder that a block belongs to."""

import re
from collections.abc import Sequence

from torch import nn

from ...compat.transformers import is_transformers_model

_BY_WORD = {
    "vision": re.compile("vision|visual|image|video|pixel|patches|backbone"),
    "audio": re.compile("audio|speech|input_features|input_values"),
    "text": re.compile("text|language"),
}


def _modality(words: str) -> str | None:
    return next((tower for tower, pattern in _BY_WORD.items() if pattern.search(words)), None)


def _declared_modality(model: nn.Module) -> str | None:
    """`input_ids` and "text" are transformers' defaults, which say little."""
    modalities = getattr(model, "input_modalities", "text")
    listed = [modalities] if isinstance(modalities, str) else list(modalities)
    return _modality(str(model.main_input_name)) or (None if "text" in listed else _modality(listed[0]))


def tower_of(path: str, ancestors: Sequence[nn.Module], has_cross_attention: bool) -> str:
    """The nearest module above the block that tells a modality decides."""
    if has_cross_attention and "decoder" in path.lower():
        return "decoder"
    for name, ancestor in reversed(list(zip(["", *path.lower().split(".")], ancestors, strict=False))):
        if is_transformers_model(ancestor):
            return _declared_modality(ancestor) or _modality(name.replace("backbone", "")) or "text"
        if type(ancestor).__module__.startswith(("timm.models", "torchvision.models")):
            return "vision"
        if tower := _modality(name.replace("backbone", "")):
            return tower
    is_convolutional = any(isinstance(module, nn.Conv2d | nn.Conv3d) for module in ancestors[0].modules())
    return "vision" if is_convolutional else "text"
