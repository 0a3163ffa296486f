"""Which of a layer's rows belong to which sample.

An input whose first axis is the batch needs no thought. Windows, beams, flattened tokens, packed patches and
[tokens, batch] do: their layout is a doubt until `probe.py` has confirmed it, and what fits no layout is refused.
"""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, NoReturn

from torch import Tensor, nn

# Each kind of media that a language model takes, and the config's name for the token that stands for it in the text.
PLACEHOLDERS = {
    "pixel_values": "image_token_id",
    "pixel_values_videos": "video_token_id",
    "input_features": "audio_token_id",
}
TEXTS = ("input_ids", "inputs_embeds", "inputs")
_EXPERT = re.compile(r"\bexperts\.")


class MixError(ValueError):
    """These adapters cannot share this batch. Each of them works in a batch of its own."""


@dataclass(eq=False)
class Place:
    """A module whose rows must be told apart."""

    path: str
    sees_media: bool
    confirmed: dict[bool, bool] = field(default_factory=dict)  # `tokens_first`, for packed rows and for others

    def refuse(self, reason: str) -> NoReturn:
        raise MixError(f"cannot mix adapters in {self.path}: {reason}. Give each adapter a batch of its own.")


class Layout(NamedTuple):
    """Sample i has `counts[i]` equal shares of the rows, in order, once the first two axes are swapped if need be."""

    counts: tuple[int, ...]
    tokens_first: bool = False


def placeholders_of(model: nn.Module) -> dict[str, int]:
    config = getattr(model, "config", None)
    found = {name: getattr(config, attribute, None) for name, attribute in PLACEHOLDERS.items()}
    return {name: token for name, token in found.items() if isinstance(token, int)}


def media_modules(model: nn.Module) -> set[nn.Module]:
    """Those of a multimodal language model that see its images or sounds, of which a sample may have any number."""
    if not placeholders_of(model) or not hasattr(model, "get_decoder"):
        return set()
    heads = [child for name, child in model.named_children() if not child._modules or "head" in name]
    text = {module for part in (model.get_decoder(), *heads) for module in part.modules()}  # type: ignore[operator]
    return set(model.modules()) - text


class Inputs:
    """What a call's arguments say about its samples."""

    def __init__(self, args: Sequence[object], kwargs: Mapping[str, object], placeholders: Mapping[str, int]) -> None:
        texts = [value for value in (*args[:1], *map(kwargs.get, TEXTS)) if isinstance(value, Tensor)]
        main = texts if texts and placeholders else [*texts, *map(kwargs.get, PLACEHOLDERS)]
        self.sizes = _leading_sizes(main) or _leading_sizes([*args, *kwargs.values()])
        self.text = texts[0] if texts and not texts[0].is_floating_point() else None
        given = [token for name, token in placeholders.items() if kwargs.get(name) is not None]
        self.tokens = given or list(placeholders.values())[:1]
        self.has_pairs = bool(texts) and not placeholders and len(_leading_sizes(main[len(texts) :])) > 0
        self.has_labels = kwargs.get("labels") is not None

    def check_classes(self, place: Place, own: int, given: Sequence[int]) -> None:
        if self.has_labels and any(classes != own for classes in given):
            raise ValueError(
                f"the model's loss is for {own} classes, and a head in {place.path} has another number: leave `labels` "
                "out, and compute the loss from the logits"
            )

    def media_counts(self) -> tuple[int, ...] | str:
        """A tower's rows stand in proportion to the placeholders in each sample's text. Or why that does not help."""
        if self.text is None:
            return "without input_ids, nothing says which sample each image or sound belongs to"
        found = [(self.text == token).sum(1).tolist() for token in self.tokens]
        reduced = {tuple(count // math.gcd(*counts) for count in counts) for counts in found if any(counts)}
        if len(reduced) != 1:
            return "the placeholders in input_ids do not say which sample each image, video or sound belongs to"
        return reduced.pop()


def _leading_sizes(values: Sequence[object]) -> set[int]:
    return {len(value) for value in values if isinstance(value, Tensor) and value.dim()}


class Rows:
    """The layouts of one run of the model. Where both axes could be the batch, `flipped` tries the second."""

    def __init__(self, samples: int, inputs: Inputs, generates: bool, flipped: bool = False) -> None:
        self.samples, self.inputs, self.generates, self.flipped = samples, inputs, generates, flipped
        self.even, self.swapped = Layout((1,) * samples), Layout((1,) * samples, True)
        self.media: tuple[int, ...] | str | None = None
        self.doubts: dict[tuple[Place, bool], bool] = {}  # as `Place.confirmed`
        self.sequences: dict[Place, int] = {}

    def layout(self, place: Place, shape: Sequence[int]) -> Layout:
        if _EXPERT.search(place.path):
            place.refuse("a router picks its rows from all the samples")
        if len(shape) < 2:
            place.refuse("its input has no batch axis")
        if place.sees_media and (packed := self._packed(place, shape)):
            return packed
        if self.generates and len(shape) == 3:
            self._check_none_left(place, shape[0])
        first, second = shape[0] % self.samples == 0, len(shape) == 3 and shape[1] % self.samples == 0
        tokens_first = place.confirmed.get(False)
        if not tokens_first and shape[0] == self.samples and not (second and shape[1] == self.samples):
            return self.even
        if len(self.inputs.sizes) > 1:
            place.refuse(f"the inputs have batches of {sorted(self.inputs.sizes)}, and its own has shape {list(shape)}")
        if tokens_first is None:
            tokens_first = self.doubts.setdefault((place, False), second and (self.flipped or not first))
        if not (second if tokens_first else first):
            self._refuse_shape(place, shape)
        return self.swapped if tokens_first else self.even

    def _packed(self, place: Place, shape: Sequence[int]) -> Layout | None:
        self.media = self.media or self.inputs.media_counts()
        if isinstance(self.media, str):
            place.refuse(self.media)
        in_one_row = shape[0] == 1 and len(shape) > 2
        if self.media == self.even.counts and not in_one_row:
            return None
        if shape[1 if in_one_row and sum(self.media) > 1 else 0] % sum(self.media):
            self._refuse_shape(place, shape)
        self.doubt(place)
        return Layout(self.media)

    def doubt(self, place: Place) -> None:
        """For a layout that has no alternative."""
        if True not in place.confirmed:
            self.doubts[place, True] = False

    def _check_none_left(self, place: Place, sequences: int) -> None:
        """Whisper goes on with only the samples that have not finished."""
        if sequences < self.sequences.get(place, 0) and not place.confirmed.get(False):
            place.refuse("generate has dropped some samples from the batch, and does not say which")
        self.sequences[place] = sequences

    def _refuse_shape(self, place: Place, shape: Sequence[int]) -> NoReturn:
        place.refuse(f"its input, of shape {list(shape)}, does not divide among the {self.samples} samples")
