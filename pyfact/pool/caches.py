"""A model's caches: whose rows they hold, and copies with which a call can be run again."""

import copy
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from .rows import MixError

_STAMP = "_pyfact_stamp"
_NEVER_WRITTEN_IN_PLACE = ("DynamicLayer", "DynamicSlidingWindowLayer")


class Stamp(NamedTuple):
    owners: tuple[str, ...]  # the adapter's identity for each row, or one for all
    was_gathered: bool  # one run served all of them


def is_cache(value: object) -> bool:
    """Not all of transformers' caches have one base class."""
    return any(kind.__name__.endswith("Cache") for kind in type(value).__mro__)


def caches_in(values: object) -> list[Any]:
    if isinstance(values, Mapping):
        values = list(values.values())
    return [value for value in values if is_cache(value)] if isinstance(values, list | tuple) else []


def stamp_of(cache: object) -> Stamp | None:
    return vars(cache).get(_STAMP)


def _move_owners(cache: object, indices: object) -> None:
    if (stamp := stamp_of(cache)) and len(stamp.owners) > 1:
        rows = torch.arange(len(stamp.owners))[indices.cpu() if isinstance(indices, torch.Tensor) else indices]  # type: ignore[index]
        vars(cache)[_STAMP] = stamp._replace(owners=tuple(stamp.owners[row] for row in rows.flatten().tolist()))


def _blank(base: type) -> object:
    return object.__new__(_following(base))


@functools.cache
def _following(base: Any) -> type:
    """The cache's class, with a stamp that moves with the rows. Methods on the instance would make a cycle."""

    class Following(base):
        follows_rows = True

        def reorder_cache(self, beam_idx: torch.Tensor) -> None:
            super().reorder_cache(beam_idx)
            _move_owners(self, beam_idx)

        def batch_select_indices(self, indices: torch.Tensor) -> None:
            super().batch_select_indices(indices)
            _move_owners(self, indices)

        def batch_repeat_interleave(self, repeats: int) -> None:
            super().batch_repeat_interleave(repeats)
            if stamp := stamp_of(self):
                _move_owners(self, np.arange(len(stamp.owners)).repeat(repeats))

        def reset(self) -> None:
            super().reset()
            self.__dict__.pop(_STAMP, None)

        def __reduce_ex__(self, protocol: object) -> tuple[object, ...]:
            return _blank, (base,), vars(self)

    Following.__name__ = base.__name__
    return Following


def stamp(caches: Iterable[Any], owners: Sequence[str], copies: int, was_gathered: bool) -> None:
    rows = owners[:1] if len(set(owners)) == 1 else [owner for owner in owners for _ in range(copies)]
    for cache in caches:
        if not hasattr(cache, "follows_rows"):
            cache.__class__ = _following(cache.__class__)
        vars(cache)[_STAMP] = Stamp(owners=tuple(rows), was_gathered=was_gathered)


def check_owners(cache: object, owners: Sequence[str], names: Sequence[str | None]) -> None:
    if (found := stamp_of(cache)) is None:
        return
    rows = max(len(found.owners), len(owners))
    for row in range(rows):
        sample = row * len(owners) // rows
        if found.owners[row * len(found.owners) // rows] != owners[sample]:
            wanted = "the plain model" if names[sample] is None else f"the adapter that is now {names[sample]!r}"
            raise MixError(f"row {row} of the cache was not filled by {wanted}: start that row with a new cache")


def _copy_of(cache: Any) -> Any:
    shared: dict[int, object] = {}
    for part in (cache, *caches_in(getattr(cache, "__dict__", {}))):
        for layer in getattr(part, "layers", ()):
            if type(layer).__name__ in _NEVER_WRITTEN_IN_PLACE:
                shared |= {id(tensor): tensor for tensor in (layer.keys, layer.values)}
    return copy.deepcopy(cache, shared)


def overwrite(cache: Any, source: Any) -> None:
    """The caller holds `cache`, and expects the call to have changed that very object."""
    if isinstance(cache, list):
        cache[:] = source
    else:
        cache.__dict__ = dict(vars(source))


class Backup:
    """The caches among a call's keywords, as they were before it ran."""

    def __init__(self, kwargs: Mapping[str, object], is_needed: bool) -> None:
        self.given = {
            name: value
            for name, value in kwargs.items()
            if is_cache(value) or (name == "state" and isinstance(value, list))  # RWKV's
        }
        self.saved = {name: _copy_of(cache) for name, cache in self.given.items() if is_needed}

    def copies(self) -> dict[str, Any]:
        if len(self.saved) < len(self.given):
            raise MixError("this step's rows lie otherwise than those that filled the cache: start with a new cache")
        return {name: _copy_of(cache) for name, cache in self.saved.items()}

    def restore(self) -> None:
        for name, saved in self.copies().items():
            overwrite(self.given[name], saved)
