"""Which of a layer's rows belong to which sample.

That takes two facts. How many rows each sample has may depend on the data, so it must follow from the inputs of this
very call. Their order depends on the model's code alone, so `probe.py` confirms it once. Where either is in doubt,
`Uncertain` ends the run, and each adapter runs on its own.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, NoReturn

from torch import nn

from ..compat.modules import child_table
from .inputs import ABOUT_TOKENS, Inputs, placeholders_of

_EXPERT = re.compile(r"\bexperts\.")

# What a sample has of a layer's rows. Each is confirmed apart.
Holding = Literal["one", "several", "media", "broadcast"]


class MixError(ValueError):
    """What was asked for has no right answer in this batch, or with this cache."""


class Uncertain(MixError):
    """One run cannot serve all the adapters of this batch."""

    def __init__(self, path: str, reason: str) -> None:
        super().__init__(path, reason)
        self.path = path
        self.reason = reason

    def __str__(self) -> str:
        return f"in {self.path or 'the model'}, {self.reason}"


@dataclass(eq=False)
class Place:
    """A module whose rows must be told apart."""

    path: str
    sees_media: bool
    tokens_first: bool | None = None
    confirmed: set[Holding] = field(default_factory=set)

    def give_up(self, reason: str) -> NoReturn:
        raise Uncertain(self.path, reason)


class RowShares(NamedTuple):
    """Sample i has `counts[i]` equal shares of the rows, in order, once the first two axes are swapped if need be."""

    counts: tuple[int, ...]
    tokens_first: bool = False


def media_modules(model: nn.Module) -> set[nn.Module]:
    """Those of a multimodal language model that see its images or sounds, of which a sample may have any number."""
    if not placeholders_of(model) or not hasattr(model, "get_decoder"):
        return set()
    heads = [child for name, child in model.named_children() if not child_table(child) or "head" in name]
    text = {module for part in (model.get_decoder(), *heads) for module in part.modules()}  # type: ignore[operator]
    return set(model.modules()) - text


class Rows:
    """The layouts of one run of the model. Where both axes could be the batch, `flipped` tries the second."""

    def __init__(self, samples: int, inputs: Inputs, flipped: bool = False) -> None:
        self.samples = samples
        self.inputs = inputs
        self.flipped = flipped
        self.even = RowShares((1,) * samples)
        self.swapped = RowShares((1,) * samples, tokens_first=True)
        self.doubts: dict[tuple[Place, Holding], None] = {}  # in the order in which they arose
        self.guesses: dict[Place, bool] = {}  # of `Place.tokens_first`
        self.sequences: dict[Place, int] = {}
        self.broadcasting: Place | None = None
        self.is_past_first_token = False

    def layout(self, place: Place, shape: Sequence[int]) -> RowShares:
        if _EXPERT.search(place.path):
            place.give_up("a router picks its rows from all the samples")
        if len(shape) < 2:
            place.give_up("its input has no batch axis")
        if place.sees_media and not (shape[0] == self.samples and self.inputs.all_have_media):
            return self._of_media(place, shape)
        if self.inputs.generates and len(shape) == 3:
            self._check_none_left(place, shape[0])
        is_square = len(shape) == 3 and shape[1] == self.samples
        if shape[0] == self.samples and not is_square and not place.tokens_first:
            return self.even
        if self.is_past_first_token and shape[0] == self.samples * self.inputs.copies and not place.tokens_first:
            return self.even
        return self._of_equal_shares(place, shape)

    def _of_equal_shares(self, place: Place, shape: Sequence[int]) -> RowShares:
        if len(self.inputs.sizes) > 1:
            sizes = sorted(self.inputs.sizes)
            place.give_up(f"the inputs have batches of {sizes}, and its own has shape {list(shape)}")
        first_fits = self._divides_equally(shape, 0)
        second_fits = len(shape) == 3 and self._divides_equally(shape, 1)
        tokens_first = place.tokens_first
        if tokens_first is None:
            tokens_first = self.guesses.setdefault(place, second_fits and (self.flipped or not first_fits))
        if not (second_fits if tokens_first else first_fits):
            self._give_up_on_shape(place, shape)
        self._doubt(place, "one" if shape[tokens_first] == self.samples else "several")
        return self.swapped if tokens_first else self.even

    def _divides_equally(self, shape: Sequence[int], axis: int) -> bool:
        """Windows do, if the samples look alike. A flat list of only some tokens may have been picked by value."""
        each, rest = divmod(shape[axis], self.samples)
        return not rest and (each in self.inputs.full_counts or (len(shape) > 2 and not self.inputs.unequal))

    def _of_media(self, place: Place, shape: Sequence[int]) -> RowShares:
        """Pictures that look alike to the model have as many rows, and as many placeholders, as each other."""
        counts = self.inputs.media_counts
        if isinstance(counts, str):
            place.give_up(counts)
        present = tuple(int(count > 0) for count in counts)
        if sum(present) in (1, shape[0]):  # one sample has all the rows, or each that has any has one
            counts = present
        elif unequal := [name for name in self.inputs.unequal if name not in ABOUT_TOKENS]:
            place.give_up(f"the rows of {unequal[0]} differ, so the placeholders do not say how many a sample has here")
        elif len(set(counts)) > 1 and shape[0] / self.samples in self.inputs.clip_lengths:
            place.give_up("its input may hold the blank pictures with which some samples are padded")
        elif shape[1 if shape[0] == 1 and len(shape) > 2 else 0] % sum(counts):
            self._give_up_on_shape(place, shape)
        self._doubt(place, "media")
        return RowShares(counts)

    def broadcast(self, place: Place) -> None:
        """The model gets a row for each sample, where it had one tensor for all."""
        if len(self.inputs.sizes) > 1 or (place.sees_media and not self.inputs.all_have_media):
            place.give_up("its tensor is spread over a batch that may not be the samples")
        self.broadcasting = place
        self._doubt(place, "broadcast")

    def _doubt(self, place: Place, holding: Holding) -> None:
        if holding in place.confirmed:
            return
        if self.is_past_first_token:
            place.give_up("its rows took a new layout after the first token")
        self.doubts[place, holding] = None

    def confirm(self) -> None:
        for place, holding in self.doubts:
            place.tokens_first = self.guesses.get(place, place.tokens_first)
            place.confirmed.add(holding)

    def _check_none_left(self, place: Place, sequences: int) -> None:
        """Whisper goes on with only the samples that have not finished."""
        if sequences < self.sequences.get(place, 0) and not place.tokens_first:
            place.give_up("generate has dropped some samples from the batch, and does not say which")
        self.sequences[place] = sequences

    def _give_up_on_shape(self, place: Place, shape: Sequence[int]) -> NoReturn:
        place.give_up(f"nothing says how its input, of shape {list(shape)}, divides among the {self.samples} samples")
