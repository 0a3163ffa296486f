"""One call of a pool, which may take several runs of the model."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from . import caches
from .batch import Batch, Entry, Split
from .inputs import Inputs
from .rows import Rows


class Relay:
    """A streamer that holds the prompt back until the first token, by when nearly every doubt has arisen."""

    def __init__(self, streamer: Any) -> None:
        self.streamer = streamer
        self.prompt: Tensor | None = None
        self.has_begun = False

    def put(self, tokens: Tensor) -> None:
        if self.prompt is None:
            self.prompt = tokens
            return
        self._begin()
        self.streamer.put(tokens)

    def end(self) -> None:
        self._begin()
        self.streamer.end()

    def _begin(self) -> None:
        if not self.has_begun:
            self.has_begun = True
            self.streamer.put(self.prompt)


def _own(value: object) -> object:
    """A model may write into a container, as `generate` does when it expands `encoder_outputs`."""
    return copy.copy(value) if isinstance(value, Mapping) else value


class Request:
    """For a batch with more than one adapter."""

    def __init__(
        self, function: Callable[..., object], inputs: Inputs, entries: Sequence[Entry], nobody: Split
    ) -> None:
        self.function = function
        self.inputs = inputs
        self.entries = entries
        self.nobody = nobody
        self.streamer: Any = inputs.kwargs.get("streamer")
        self.relay: Relay | None = None
        self.backup = caches.Backup(inputs.kwargs, is_needed=not self._continues_gathered_run())

    def _continues_gathered_run(self) -> bool:
        """One more token holds no surprise, and a backup would double the cache at every step."""
        text = self.inputs.text
        if self.inputs.generates or text is None or text.shape[1:] != (1,):
            return False
        stamps = [caches.stamp_of(cache) for cache in caches.caches_in(self.inputs.kwargs)]
        return bool(stamps) and all(stamp and stamp.was_gathered for stamp in stamps)

    def batch(self, flipped: bool = False, spared: int | None = None) -> Batch:
        return Batch(self.entries, self.nobody, Rows(len(self.entries), self.inputs, flipped), spared)

    def live_keywords(self) -> dict[str, object]:
        """With the caller's own caches and streamer."""
        if self.streamer is None:
            return dict(self.inputs.kwargs)
        self.relay = Relay(self.streamer)
        return {**self.inputs.kwargs, "streamer": self.relay}

    def trial_keywords(self) -> dict[str, object]:
        """For a run that leaves no trace."""
        return {name: value for name, value in self.inputs.kwargs.items() if name != "streamer"} | self.backup.copies()

    def run(self, batch: Batch, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        with batch.entered():
            return self.function(*map(_own, args), **{name: _own(value) for name, value in kwargs.items()})
