"""Puts the outputs of each adapter's own run together, as if one run had given them."""

import copy
from collections.abc import MutableMapping, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from ..compat.trees import tree_leaves
from .caches import is_cache
from .inputs import Inputs
from .outputs import pair_scores
from .rows import MixError, Uncertain

_LISTS_BY_SAMPLE = ("pooler_output", "segments")  # of `get_image_features`, and of Whisper
_OF_MEDIA = ("image_", "video_", "audio_")


class Portion(NamedTuple):
    """One run's part of the batch."""

    samples: Sequence[int]
    rows: Sequence[int]  # where they are in that run
    size: int  # of that run's batch


class Withheld(Tensor):
    """Stands for an output, such as a loss, that has no row for each sample. Any use of it raises `MixError`."""

    message: str

    @classmethod
    def __torch_function__(cls, func: object, types: object, args: Any = (), kwargs: Any = None) -> NoReturn:
        leaves = tree_leaves((args, kwargs))
        raise MixError(next(leaf.message for leaf in leaves if isinstance(leaf, Withheld)))

    def __getattr__(self, name: str) -> NoReturn:
        raise (AttributeError if name.startswith("_") else MixError)(self.message)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<withheld: {self.message}>"


class _NoRows(Exception):
    """The runs disagree on a value, and nothing says which part of it is whose."""


class Joiner:
    def __init__(self, portions: Sequence[Portion], inputs: Inputs, why: Uncertain) -> None:
        self.portions = portions
        self.inputs = inputs
        self.why = why
        self.total = sum(len(portion.samples) for portion in portions)
        self.known: dict[int, object] = {}  # results, by the id of the first run's value

    def _message(self, name: str) -> str:
        return (
            f"{name} has no row for each sample, and each adapter ran on its own, because {self.why}. Compute it from "
            "the other outputs, or give each adapter a batch of its own."
        )

    def output(self, values: Sequence[Any]) -> Any:
        try:
            if type(values[0]) is tuple:
                return tuple(self._field("", parts) for parts in zip(*values, strict=True))
            return self._join("", values)
        except _NoRows:
            raise MixError(self._message("the output")) from None

    def cache(self, values: Sequence[Any], is_required: bool) -> Any:
        try:
            return self._state(values)
        except _NoRows:
            if is_required:
                raise MixError(self._message("the cache")) from None
            return None

    def _field(self, name: str, values: Sequence[Any]) -> Any:
        try:
            return self._join(name, values)
        except _NoRows:
            withheld = torch.empty(0).as_subclass(Withheld)
            withheld.message = self._message(name or "this output")
            return withheld

    def _join(self, name: str, values: Sequence[Any]) -> Any:
        first = values[0]
        if id(first) in self.known:
            return self.known[id(first)]
        if first is not None and name.startswith(_OF_MEDIA) and self._has_uneven_media():
            raise _NoRows
        if all(isinstance(value, Tensor) for value in values):
            return self._tensor(name, values)
        if any(type(value) is not type(first) for value in values):
            raise _NoRows
        if isinstance(first, MutableMapping):
            joined = copy.copy(first)
            for key in first:
                joined[key] = self._field(str(key), [value.get(key) for value in values])
            return joined
        if isinstance(first, list | tuple):
            items = self._items(name, values)
            return first._make(items) if hasattr(first, "_make") else type(first)(items)
        if is_cache(first) and first is values[1]:  # the model keeps one, which the last run has overwritten
            raise _NoRows
        return self._state(values) if is_cache(first) else _common(values)

    def _has_uneven_media(self) -> bool:
        """Two pictures for two samples may then both be the first's."""
        return self.inputs.has_media_in_text and not self.inputs.all_have_media

    def _items(self, name: str, values: Sequence[Sequence[Any]]) -> list[Any]:
        lengths = [len(value) for value in values]
        if name in _LISTS_BY_SAMPLE:
            if lengths != [portion.size for portion in self.portions]:
                raise _NoRows
            by_sample = {
                sample: value[row]
                for portion, value in zip(self.portions, values, strict=True)
                for sample, row in zip(portion.samples, portion.rows, strict=True)
            }
            return [by_sample[sample] for sample in range(self.total)]
        if len(set(lengths)) > 1 and not self.inputs.generates:
            raise _NoRows
        # A run that has finished repeats its last step. As in one run, what follows a row's end means nothing.
        steps = range(max(lengths))
        return [self._join(name, [value[min(step, len(value) - 1)] for value in values]) for step in steps]

    def _state(self, values: Sequence[Any]) -> Any:
        """A cache is right as a whole, or of no use."""
        first = values[0]
        if all(value is first for value in values):
            return first
        if any(type(value) is not type(first) for value in values):
            raise _NoRows
        if isinstance(first, Tensor):
            return self._tensor("cache", values) if first.dim() > 1 else _common(values)
        if isinstance(first, list | tuple) and not hasattr(first, "_make"):
            _common([len(value) for value in values])
            return type(first)(self._state(parts) for parts in zip(*values, strict=True))
        if isinstance(first, MutableMapping):
            entries = copy.copy(first)
            entries.update({key: self._state([value.get(key) for value in values]) for key in first})
            return entries
        if is_cache(first) or hasattr(first, "reorder_cache"):  # which its layers have
            joined = copy.copy(first)
            joined.__dict__ = self._state([vars(value) for value in values])
            return joined
        return _common(values)

    def _tensor(self, name: str, values: Sequence[Tensor]) -> Tensor:
        if name in pair_scores(self.inputs) and (name == "logits_per_text") == (self.total in self.inputs.media_sizes):
            return self._by_rows(name, [value.transpose(0, 1) for value in values], 1).transpose(0, 1)
        each = self._rows_each(name, values)
        return _common(values) if each is None else self._by_rows(name, values, each)

    def _rows_each(self, name: str, values: Sequence[Tensor]) -> int | None:
        inputs = self.inputs
        allowed = (1, inputs.copies, inputs.setting("num_return_sequences") or 1) if inputs.generates else (1,)
        pairs = list(zip(self.portions, values, strict=True))
        return next((each for each in allowed if all(v.shape[:1] == (s.size * each,) for s, v in pairs)), None)

    def _by_rows(self, name: str, values: Sequence[Tensor], each: int) -> Tensor:
        shapes = {value.shape[1:] for value in values}
        _common([len(shape) for shape in shapes])
        widest = [max(sizes) for sizes in zip(*shapes, strict=True)]
        fill = self._padding(name, values[0]) if len(shapes) > 1 else 0
        joined = values[0].new_full((self.total, each, *widest), fill)
        for portion, value in zip(self.portions, values, strict=True):
            corner = tuple(slice(size) for size in (self.total, each, *value.shape[1:]))
            joined[corner][list(portion.samples)] = value.unflatten(0, (portion.size, each))[list(portion.rows)]
        return joined.flatten(0, 1)

    def _padding(self, name: str, like: Tensor) -> float:
        if like.is_floating_point() and (name in ("", "scores") or "logits" in name):
            return -torch.inf
        if name == "beam_indices":
            return -1
        if self.inputs.generates and name in ("", "sequences"):
            for token in map(self.inputs.setting, ("pad_token_id", "eos_token_id")):
                if token is not None:
                    return int(torch.as_tensor(token).flatten()[0])
        raise _NoRows


def _common(values: Sequence[Any]) -> Any:
    first = values[0]
    if not all(torch.equal(value, first) if isinstance(first, Tensor) else value == first for value in values[1:]):
        raise _NoRows
    return first
