"""The backbone as it was when an adapter went in: to give it back, and to tell what has changed since."""

import copy
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ...compat.modules import buffer_table, child_table, parameter_table
from ..discovery.family import Block
from . import heads as head_tools
from .fingerprint import Fingerprint
from .heads import Head
from .masters import Masters
from .provenance import Provenance
from .records import records_following, vocabulary_of
from .tensors import buffers_by_path, is_cast_of, own_modules, parameters_by_path, tied_among, whole


def _set_apart(head: Head, memo: dict[int, object]) -> Head:
    """A frozen copy, which keeps the storage. The head gets new storage, since a pool may be reading the old one."""
    for parameter in head_tools.parameters_of(head):
        if id(parameter) not in memo:
            memo[id(parameter)] = nn.Parameter(parameter.data, requires_grad=False)
            parameter.data = parameter.data.clone()
    return copy.deepcopy(head, memo)


def _grow(original: Tensor, live: Tensor) -> None:
    """To the live tensor's shape, with its entries where the original has none."""
    grown = live.detach().to(original, copy=True)
    common = tuple(slice(min(sizes)) for sizes in zip(original.shape, live.shape, strict=True))
    grown[common] = original[common]
    original.data = grown


class Seat(NamedTuple):
    table: dict  # a module's children, parameters or buffers
    name: str
    member: object


class Originals:
    def __init__(self, model: nn.Module, blocks: Sequence[Block], fingerprint: Fingerprint) -> None:
        self.fingerprint = fingerprint
        self.provenance = Provenance(model, blocks)
        self.buffers = {path: buffer.detach().to("cpu", copy=True) for path, buffer in buffers_by_path(model).items()}
        self.was_trainable = {path for path, parameter in parameters_by_path(model).items() if parameter.requires_grad}
        self.vocabulary = vocabulary_of(model)  # as the adapter left it; a later resize is the user's, and stays
        self.heads: dict[str, Head] = {}  # the original of each module or parameter that may change, by path
        self.untied: set[str] = set()  # of those, the ones whose place a copy has taken that is tied to nothing
        self.resting: list[Seat] = []  # what has trained, while the originals are in its place

    def covered(self, model: nn.Module) -> set[nn.Parameter]:
        """The model's parameters that have an original."""
        heads = [head_tools.head_at(model, path) for path in self.heads]
        return {parameter for head in heads if head is not None for parameter in head_tools.parameters_of(head)}

    def keep(self, model: nn.Module, paths: Iterable[str], untied: Collection[str] = ()) -> None:
        """Keeps the originals of these modules and parameters, before they change."""
        paths = [path for path in dict.fromkeys(paths) if path not in self.heads]
        to_untie = tied_among(model, [path for path in paths if path in untied])
        memo: dict[int, object] = {}
        for path in sorted(paths, key=lambda path: path not in to_untie):
            head = head_tools.heads_at(model, {path: path})[path]
            if path in to_untie or head_tools.is_quantised(head):
                self.heads[path] = head
                self.untied |= to_untie & {path}
                head_tools.put_head(model, path, head_tools.trainable_copy(head), with_ties=path not in to_untie)
            elif isinstance(head, nn.Module) or (isinstance(head, nn.Parameter) and head not in self.covered(model)):
                self.heads[path] = _set_apart(head, memo)

    def changed_buffers(self, model: nn.Module) -> list[str]:
        buffers = buffers_by_path(model)
        return [path for path in buffers if path in self.buffers and not is_cast_of(buffers[path], self.buffers[path])]

    def changed_parameters(self, model: nn.Module, now: Fingerprint) -> list[str]:
        """Those with an original are compared whole, and the others as far as their samples and sizes show."""
        live = parameters_by_path(model)
        kept = {path: original for path, original in self.heads.items() if isinstance(original, Tensor)}
        readable = [path for path in kept if path in live and not live[path].is_meta]
        changed = [path for path in readable if not is_cast_of(whole(live[path]), kept[path])]
        sources = (*now.differences(self.fingerprint), *now.resized_since(self.fingerprint))
        return list(dict.fromkeys([*changed, *(source.path for source in sources)]))

    def _follow(self, path: str, live: Head, masters: Masters, is_resized: bool) -> Head:
        """The original, after the moves, casts and resizes that the model has had."""
        original = self.heads[path]
        tensors = head_tools.tensors_of(live)
        key, like = next(iter(tensors.items()), ("", None))
        if like is None or like.is_meta:
            return original
        if isinstance(original, Tensor):
            original.data = original.data.to(like)
        elif like.is_floating_point():
            is_quantised = bool(head_tools.quantised_layers(original))
            original.to(like.device, None if is_quantised else masters.dtype_at(path + key, like))
        for key, tensor in head_tools.tensors_of(original).items() if is_resized else ():
            if key in tensors and tensors[key].shape != tensor.shape and self.vocabulary in tensors[key].shape:
                _grow(tensor, tensors[key])
        return original

    @torch.no_grad()
    def put_back(self, model: nn.Module, masters: Masters) -> None:
        """It swaps modules and tensors, and writes into none."""
        is_resized = vocabulary_of(model) != self.vocabulary
        self.vocabulary = vocabulary_of(model)
        live = head_tools.heads_at(model, {path: path for path in self.heads})
        originals = {path: self._follow(path, live[path], masters, is_resized) for path in self.heads}
        with records_following(model):
            for path, original in originals.items():
                head_tools.put_head(model, path, original, with_ties=path not in self.untied)
            changed = self.changed_buffers(model)
            for path, buffer in buffers_by_path(model).items():
                place, _, name = path.rpartition(".")
                owner = model.get_submodule(place)
                if path in self.buffers and (path in changed or getattr(owner, "track_running_stats", False)):
                    if is_resized and self.vocabulary in buffer.shape:
                        _grow(self.buffers[path], buffer)
                    buffer_table(owner)[name] = self.buffers[path].to(buffer, copy=True)

    def _swap(self, model: nn.Module) -> None:
        with records_following(model):
            resting = [Seat(table, name, table[name]) for table, name, _ in self.resting]
            for table, name, member in self.resting:
                table[name] = member
        self.resting = resting

    @contextmanager
    def in_place(self, model: nn.Module, masters: Masters) -> Iterator[None]:
        """The model with its originals, and afterwards with the very modules and tensors that it had."""
        tables: list[dict] = [
            t for _, m in own_modules(model) for t in (child_table(m), parameter_table(m), buffer_table(m)) if t
        ]
        before = [Seat(table, name, member) for table in tables for name, member in table.items()]
        outer = self.resting
        try:
            try:
                self.put_back(model, masters)
            finally:
                self.resting = [seat for seat in before if seat.table[seat.name] is not seat.member]
            yield
        finally:
            self._swap(model)
            self.resting = outer

    @contextmanager
    def trained_in_place(self, model: nn.Module) -> Iterator[None]:
        """Undoes `in_place` for a moment."""
        self._swap(model)
        try:
            yield
        finally:
            self._swap(model)
