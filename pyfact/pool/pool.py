"""`AdapterPool`: its adapters, and one call from the names to the output."""

import os
import threading
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import nn

from ..checkpoints.loading import read_any
from ..checkpoints.stored import AdapterError
from ..models.blocks.outcomes import Outcome, listener
from ..models.state.holder import unwrap
from ..weights import bitsandbytes
from . import caches, probe
from .apart import run_apart
from .backbone import PoolBackbone
from .batch import Batch, Entry, Split
from .inputs import Inputs
from .request import Request
from .rows import Rows, RowShares, Uncertain
from .sites import Sites
from .twin import twin_of

Names = Sequence[str | None] | str | None


def _keeps_state(module: nn.Module) -> bool:
    """Qwen2-VL keeps a batch's positions on the model, and some rotary embeddings their frequencies."""
    rope = str(getattr(module, "rope_type", ""))
    return hasattr(module, "rope_deltas") or "dynamic" in rope or "longrope" in rope


def _listed(names: Names, inputs: Inputs) -> Sequence[str | None]:
    if names is None or isinstance(names, str):
        return [names]
    if not isinstance(names, Sequence):
        raise TypeError(f"adapter_names must be a list with a name or None for each row, not {type(names).__name__}")
    if len(names) not in inputs.sizes and (inputs.sizes or not names):
        rows = " or ".join(map(str, sorted(inputs.sizes))) or "at least 1"
        raise ValueError(f"adapter_names has {len(names)} entries, for a batch of {rows}")
    return names or [None]


class AdapterPool:
    """Serves many adapters from one backbone, with any of them in each row of a batch. It is for inference.

    The pool shares the backbone's tensors and leaves the model as it is. Put that on its device and in its dtype
    first. Any method may be called from several threads at once.
    """

    def __init__(self, model: nn.Module) -> None:
        self._backbone = PoolBackbone(unwrap(model))
        self._model = twin_of(self._backbone.model)
        self._sites = Sites(self._backbone, self._model)
        self._refuted: probe.Refuted = set()
        self._nobody = Split([self._sites.plain], RowShares((1,)))
        self._entries: dict[str, Entry] = {}
        self._lock, self._loading = threading.Lock(), threading.RLock()
        self._turn: AbstractContextManager[object] = nullcontext()
        if any(map(bitsandbytes.holds, model.parameters())):
            self._turn = self._loading  # an 8-bit layer moves its scales when it is first used, and a load reads them
        elif any(map(_keeps_state, model.modules())):
            self._turn = threading.RLock()
        probe.prepare(self._model)

    def load(self, name: str, source: str | os.PathLike[str], *, check_base: bool = True) -> None:
        """Loads what `load_adapter` would, in place of any adapter of that name. A failure changes nothing."""
        if not isinstance(name, str):
            raise TypeError(f"an adapter's name must be a string, not {type(name).__name__}")
        stored = read_any(source)
        with self._loading:
            fitted = self._backbone.fit(stored, source, check_base)
            try:
                entry, openings = self._sites.entry_for(fitted)
            except ValueError as error:
                raise AdapterError(f"cannot load {source} into a pool: {error}") from error
        with self._lock:
            for opening in openings:
                opening()
            self._entries[name] = entry

    def unload(self, name: str) -> None:
        """Calls that are under way finish with the adapter. Then its memory is freed."""
        with self._lock:
            self._entry(name)
            if self._entries.pop(name, None) is None:
                raise KeyError("None stands for the plain model, which cannot be unloaded")

    @property
    def names(self) -> list[str]:
        with self._lock:
            return list(self._entries)

    def labels(self, name: str | None) -> list[str] | None:
        """The class names of that adapter's head, or, for None, of the model's own."""
        with self._lock:
            labels = self._entry(name).labels
        return None if labels is None else list(labels)

    def __contains__(self, name: object) -> bool:
        return name in self._entries

    def __repr__(self) -> str:
        return f"AdapterPool({type(self._model).__name__}, {len(self._entries)} adapters)"

    def _entry(self, name: str | None) -> Entry:
        if name is None:
            return self._sites.plain
        if name not in self._entries:
            raise KeyError(f"the pool has no adapter named {name!r}")
        return self._entries[name]

    def __call__(self, *args: object, adapter_names: Names, **kwargs: object) -> Any:
        """The model's output, in which row i is that of `adapter_names[i]`. None is the plain model with its own head.

        One name, or None, stands for all the rows. Heads narrower than the batch's widest are padded with -inf.
        """
        return self._run("__call__", args, kwargs, adapter_names)[0]

    def generate(self, *args: object, adapter_names: Names, **kwargs: object) -> Any:
        """The model's `generate`, with a name for each prompt. A prompt's beams and samples all have its adapter."""
        return self._run("generate", args, kwargs, adapter_names)[0]

    def call(self, method: str, /, *args: object, adapter_names: Names, **kwargs: object) -> Any:
        """Any other method of the model, such as "get_image_features"."""
        return self._run(method, args, kwargs, adapter_names)[0]

    def why_unfused(self, *args: object, adapter_names: Names, **kwargs: object) -> dict[str, str]:
        """Runs this batch, and gives the reason for each block that did not run fused, by its path.

        If each adapter had to run on its own, the reason is there too, under the path of the module that was the cause.
        """
        outcomes: dict[nn.Module, list[Outcome]] = {}
        listener.outcomes = outcomes
        try:
            why = self._run("__call__", args, kwargs, adapter_names)[1]
        finally:
            listener.outcomes = None
        unseen = [Outcome(None, "the kernels know no layout for it, or these inputs do not reach it")]
        reasons = {
            block.path: outcome.reason
            for block in self._sites.blocks
            for outcome in outcomes.get(block.module, unseen)
            if outcome.reason
        }
        if why is not None:
            reasons[why.path] = f"each adapter ran on its own: {why.reason}"
        return reasons

    def _run(
        self, method: str, args: Sequence[object], kwargs: Mapping[str, object], names: Names
    ) -> tuple[object, Uncertain | None]:
        """The output, and why each adapter ran on its own, if it did."""
        function = getattr(self._model, method)
        inputs = Inputs(self._model, method, args, kwargs)
        names = _listed(names, inputs)
        with self._lock:
            entries = [self._entry(name) for name in names]
        owners = [entry.identity for entry in entries]
        given = caches.caches_in([*args, *kwargs.values()])
        for cache in given:
            caches.check_owners(cache, owners, names)

        with self._turn:
            if len(set(owners)) == 1:
                with Batch(entries, self._nobody, Rows(len(entries), inputs)).entered():
                    output, why = function(*args, **kwargs), None
            else:
                output, why = self._run_mixed(Request(function, inputs, entries, self._nobody))
        caches.stamp([*given, *caches.caches_in(output)], owners, inputs.copies, was_gathered=why is None)
        return output, why

    def _run_mixed(self, request: Request) -> tuple[object, Uncertain | None]:
        try:
            return probe.run_gathered(request, self._refuted), None
        except Uncertain as error:
            why = Uncertain(error.path, error.reason)  # without the traceback, which holds that run's activations
        return run_apart(request, why), why
