"""`AdapterPool`: its adapters, and one call from the names to the output."""

import os
import threading
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import nn

from ..checkpoints.adapter import read_any
from ..checkpoints.format import AdapterError
from ..models.blocks.fused import Outcome, listener
from ..models.holder import unwrap
from ..nn import quantised
from . import outputs, probe
from .backbone import PoolBackbone
from .batch import Batch, Entry, Split
from .rows import Inputs, Layout, MixError, Rows, placeholders_of
from .sites import Sites
from .twin import twin_of

Names = Sequence[str | None] | str | None


def _keeps_state(module: nn.Module) -> bool:
    """Qwen2-VL keeps a batch's positions on the model, and some rotary embeddings their frequencies."""
    rope = str(getattr(module, "rope_type", ""))
    return hasattr(module, "rope_deltas") or "dynamic" in rope or "longrope" in rope


class AdapterPool:
    """Serves many adapters from one backbone, with any of them in each row of a batch. It is for inference.

    The pool shares the backbone's tensors and leaves the model as it is. Put that on its device and in its dtype
    first. Any method may be called from several threads at once.
    """

    def __init__(self, model: nn.Module) -> None:
        self._backbone = PoolBackbone(unwrap(model))
        self._model = twin_of(self._backbone.model)
        self._sites, self._placeholders = Sites(self._backbone, self._model), placeholders_of(self._model)
        self._nobody = Split([self._sites.plain], Layout((1,)))
        self._entries: dict[str, Entry] = {}
        self._lock, self._loading = threading.Lock(), threading.RLock()
        self._turn: AbstractContextManager[object] = nullcontext()
        if any(map(quantised.is_bitsandbytes, model.parameters())):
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
        return self._run("__call__", args, kwargs, adapter_names)

    def generate(self, *args: object, adapter_names: Names, **kwargs: object) -> Any:
        """The model's `generate`, with a name for each prompt. A prompt's beams and samples all have its adapter."""
        return self._run("generate", args, kwargs, adapter_names)

    def call(self, method: str, /, *args: object, adapter_names: Names, **kwargs: object) -> Any:
        """Any other method of the model, such as "get_image_features"."""
        return self._run(method, args, kwargs, adapter_names)

    def why_unfused(self, *args: object, adapter_names: Names, **kwargs: object) -> dict[str, str]:
        """Runs this batch, and gives the reason for each block that did not run fused, by its path."""
        outcomes: dict[nn.Module, list[Outcome]] = {}
        listener.outcomes = outcomes
        try:
            self(*args, adapter_names=adapter_names, **kwargs)
        finally:
            listener.outcomes = None
        unseen = [Outcome(None, "the kernels know no layout for it, or these inputs do not reach it")]
        return {
            block.path: outcome.reason
            for block in self._sites.blocks
            for outcome in outcomes.get(block.module, unseen)
            if outcome.reason
        }

    def _entries_for(self, names: Names, inputs: Inputs) -> list[Entry]:
        if names is None or isinstance(names, str):
            names = [names]
        elif not isinstance(names, Sequence):
            raise TypeError(
                f"adapter_names must be a list with a name or None for each row, not {type(names).__name__}"
            )
        elif len(names) not in inputs.sizes and (inputs.sizes or not names):
            rows = " or ".join(map(str, sorted(inputs.sizes))) or "at least 1"
            raise ValueError(f"adapter_names has {len(names)} entries, for a batch of {rows}")
        with self._lock:
            return [self._entry(name) for name in names or [None]]

    def _run(self, method: str, args: Sequence[object], kwargs: Mapping[str, object], names: Names) -> object:
        function, inputs = getattr(self._model, method), Inputs(args, kwargs, self._placeholders)
        entries = self._entries_for(names, inputs)

        def new_batch() -> Batch:
            return Batch(entries, self._nobody, Rows(len(entries), inputs, method == "generate"))

        def run(batch: Batch, options: Mapping[str, object]) -> object:
            with batch.entered():
                return function(*args, **options)

        with self._turn:
            output = run(batch := new_batch(), kwargs)
            if batch.rows.doubts and not probe.confirm(run, batch, kwargs):
                if any(kwargs.get(name) is not None for name in probe.CACHES):
                    raise MixError("the pool has only now learnt this model's layout: call again, with a new cache")
                output = run(batch := new_batch(), kwargs)
        outputs.pad_classes(output, batch)
        outputs.blank_crossed_pairs(output, batch, kwargs)
        return output
