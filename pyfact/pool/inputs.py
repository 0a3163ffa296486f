"""What a call's arguments say about its samples, before the model runs."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor, nn

# Each kind of media that a language model takes, and the config's name for the token that stands for it in the text.
PLACEHOLDERS = {
    "pixel_values": "image_token_id",
    "pixel_values_videos": "video_token_id",
    "input_features": "audio_token_id",
}
TEXTS = ("input_ids", "inputs_embeds", "inputs")
TOKENS = (*TEXTS, "decoder_input_ids", "labels")
ABOUT_TOKENS = ("attention_mask", "decoder_attention_mask", "token_type_ids", "mm_token_type_ids", "position_ids")
# Lists that configure `generate`.
_SETTINGS = ("_token_id", "_tokens", "_ids", "_processor", "_criteria", "_strings", "temperature", "language")


def placeholders_of(model: nn.Module) -> dict[str, int]:
    config = getattr(model, "config", None)
    found = {name: getattr(config, attribute, None) for name, attribute in PLACEHOLDERS.items()}
    return {name: token for name, token in found.items() if isinstance(token, int)}


def _leading_sizes(values: Sequence[object]) -> set[int]:
    return {len(value) for value in values if isinstance(value, Tensor) and value.dim()}


def _may_shape_samples_unequally(name: str, value: object) -> bool:
    """A mask, or a table of sizes, whose rows differ."""
    if isinstance(value, list | tuple):
        return len(value) > 1 and not name.endswith(_SETTINGS)
    if isinstance(value, Tensor) and value.is_floating_point() and "mask" not in name and "size" not in name:
        return False
    if not isinstance(value, Tensor | np.ndarray) or not value.ndim:
        return False
    table: Any = value
    return bool((table != table[:1]).any())


class Inputs:
    def __init__(self, model: nn.Module, method: str, args: Sequence[object], kwargs: Mapping[str, object]) -> None:
        self.args = args
        self.kwargs = kwargs
        self.generates = method == "generate"
        self.defaults = getattr(model, "generation_config", None)
        placeholders = placeholders_of(model)
        texts = [value for value in (*args[:1], *map(kwargs.get, TEXTS)) if isinstance(value, Tensor)]
        media = [*map(kwargs.get, PLACEHOLDERS)]
        self.media_sizes = _leading_sizes(media)
        main = texts if texts and placeholders else [*texts, *media]
        self.sizes = _leading_sizes(main) or _leading_sizes([*args, *kwargs.values()])
        self.text = texts[0] if texts and not texts[0].is_floating_point() else None
        given = [token for name, token in placeholders.items() if kwargs.get(name) is not None]
        self.tokens = given or list(placeholders.values())[:1]
        self.has_media_in_text = bool(texts and given)
        self.has_pairs = bool(texts and self.media_sizes) and not placeholders
        self.has_labels = kwargs.get("labels") is not None

    def setting(self, name: str) -> Any:
        """Of `generate`."""
        configs = self.kwargs.get("generation_config"), self.defaults
        found = [self.kwargs.get(name), *(getattr(config, name, None) for config in configs)]
        return next((value for value in found if value is not None), None)

    @functools.cached_property
    def copies(self) -> int:
        """How many sequences the model continues for each sample."""
        if not self.generates:
            return 1
        return max(self.setting("num_beams") or 1, self.setting("num_return_sequences") or 1)

    def check_classes(self, path: str, own: int, given: Sequence[int]) -> None:
        if self.has_labels and any(classes != own for classes in given):
            raise ValueError(
                f"the model's loss is for {own} classes, and a head in {path} has another number: leave `labels` "
                "out, and compute the loss from the logits"
            )

    @functools.cached_property
    def clip_lengths(self) -> set[int]:
        """Of the arguments that have several frames or pictures to a row."""
        values = (*self.args, *self.kwargs.values())
        return {value.shape[1] for value in values if isinstance(value, Tensor) and value.dim() == 5}

    @functools.cached_property
    def full_counts(self) -> set[int]:
        """The rows that a sample has when all its beams, tokens or frames are there, so that no other has more."""
        tokens = [value for value in (self.text, *map(self.kwargs.get, TOKENS)) if isinstance(value, Tensor)]
        lengths = {1, *self.clip_lengths, *(tensor.shape[1] for tensor in tokens if tensor.dim() > 1)}
        return lengths | {length * self.copies for length in lengths}

    @functools.cached_property
    def unequal(self) -> list[str]:
        """The arguments by which the model could give one sample more rows than another."""
        named = {f"argument {index}": value for index, value in enumerate(self.args)} | dict(self.kwargs)
        return [
            name
            for name, value in named.items()
            if name not in TOKENS and value is not self.text and _may_shape_samples_unequally(name, value)
        ]

    @functools.cached_property
    def media_counts(self) -> tuple[int, ...] | str:
        """The proportions of the placeholders in the samples' texts, or why there are none."""
        if self.text is None:
            return "without input_ids, nothing says which sample each image or sound belongs to"
        found = [(self.text == token).sum(1).tolist() for token in self.tokens]
        reduced = {tuple(count // math.gcd(*counts) for count in counts) for counts in found if any(counts)}
        if len(reduced) != 1:
            return "the placeholders in input_ids do not say which sample each image, video or sound belongs to"
        return reduced.pop()

    @property
    def all_have_media(self) -> bool:
        return not isinstance(self.media_counts, str) and all(self.media_counts)
