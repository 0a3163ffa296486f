"""A stored adapter checked against a backbone and made to fit it. Nothing here changes the model."""

import copy
import functools
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ..models import lifecycle
from ..models.discovery.family import Block
from ..models.lifecycle import Fitting
from ..models.methods import method_of, tokens
from ..models.state import heads as head_tools
from ..models.state.fingerprint import Fingerprint, fingerprint_of
from ..models.state.head_search import find_heads
from ..models.state.heads import Head
from ..models.state.holder import find_holder
from ..models.state.placement import MOST_ROWS, Placement, check_depths
from ..models.state.provenance import Provenance
from ..models.state.tensors import is_within, whole
from ..numerics import HALVES
from ..wording import some
from .stored import AdapterError, Kept, Readable, Stored, base_name


def _check_tensors(stored: Mapping[str, Tensor], targets: Mapping[str, Tensor]) -> None:
    if missing := [name for name in targets if name not in stored]:
        raise ValueError(f"it is missing {some(missing)}, which this model needs")
    if spare := [name for name in stored if name not in targets]:
        raise ValueError(f"it holds {some(spare)}, for which this model has no place")
    for name, target in targets.items():
        tensor = stored[name]
        if tensor.shape != target.shape:
            raise ValueError(f"{name} has shape {list(tensor.shape)}, but this model needs {list(target.shape)}")
        if tensor.is_floating_point() != target.is_floating_point():
            raise ValueError(f"{name} has dtype {tensor.dtype}, but this model needs {target.dtype}")
        if target.is_meta:
            raise ValueError("the model is on the meta device, or offloaded; load its weights first, and offload last")
        if not tensor.to(target.dtype).isfinite().all():
            raise ValueError(f"{name} holds NaN or infinity")


def _whole_table(kept: Kept, base: Head, tensors: dict[str, Tensor]) -> Tensor:
    """The stored rows, among the backbone's."""
    rows = tensors.pop(f"rows.{kept.name}", None)
    values = tensors.get(f"head.{kept.name}")
    if rows is None or values is None or kept.length is None or not isinstance(base, Tensor):
        raise ValueError(f"it is missing the rows of {kept.path}")
    fits = rows.dtype == torch.int64 and values.shape == (*rows.shape, *base.shape[1:]) and rows.dim() == 1
    if not (fits and 0 < kept.length <= MOST_ROWS and ((rows >= 0) & (rows < kept.length)).all()):
        raise ValueError(f"its rows of {kept.path} do not fit this model's {list(base.shape)}")
    if (rows >= len(base)).sum() < kept.length - len(base):
        raise ValueError(f"it needs {kept.length:,} rows in {kept.path}, and this model has {len(base):,}")
    table = torch.empty(kept.length, *base.shape[1:], dtype=torch.promote_types(base.dtype, values.dtype), device="cpu")
    table[: len(base)] = whole(base)[: kept.length]
    table[rows] = values.to(table.dtype)
    return table


def _wide_copy(head: Head) -> Head:
    """What has trained in fp32 loses nothing on its way in."""
    copied = head_tools.trainable_copy(head)
    for tensor in head_tools.tensors_of(copied).values():
        if tensor.dtype in HALVES:
            tensor.data = tensor.data.float()
    return copied


@dataclass
class Fitted:
    stored: Stored  # with the paths that this model has
    fitting: Fitting | None  # its holder has the stored values, and is not attached
    heads: dict[str, Head]  # private copies with the stored values of all that is kept, by path
    fingerprint: Fingerprint  # of the plain backbone

    @property
    def untied(self) -> set[str]:
        return {kept.path for kept in self.stored.kept if not kept.is_tied}


class Backbone:
    """It finds the blocks and the fingerprint once, for any number of adapters."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model

    @functools.cached_property
    def blocks(self) -> list[Block]:
        blocks = lifecycle.blocks_to_adapt(self.model)
        if find_holder(self.model) is None:
            lifecycle.check_unadapted(self.model, blocks)
        return blocks

    @functools.cached_property
    def fingerprint(self) -> Fingerprint:
        return fingerprint_of(self.model, self.blocks)

    @functools.cached_property
    def heads(self) -> dict[str, str]:
        return find_heads(self.model, self.blocks)

    @functools.cached_property
    def new_heads(self) -> dict[str, str]:
        """Those that start at random."""
        unloaded = Provenance(self.model, self.blocks).unloaded
        return {name: path for name, path in self.heads.items() if any(is_within(own, path) for own in unloaded)}

    def _check_base(self, stored: Stored, replaced: Mapping[str, Head]) -> None:
        if stored.fingerprint is None:
            return
        ignored = set(map(id, head_tools.head_tensors(replaced).values()))
        differing = self.fingerprint.without(ignored).differences(stored.fingerprint)
        if differing and stored.blocks_as_seen is not None:
            as_seen = fingerprint_of(self.model, stored.blocks_as_seen)
            differing = as_seen.without(ignored).differences(stored.fingerprint)
        if not differing:
            return
        where = some(list(dict.fromkeys(source.path for source in differing)))
        if not stored.holds_all and not any(source.is_in_block for source in differing):
            # Its release did not save what started at random, which may be a pooler that nothing reads.
            warnings.warn(
                f"this backbone's weights differ from those that the adapter was trained on in {where}", stacklevel=7
            )
            return
        name = base_name(self.model)
        is_renamed = name and stored.base_model and name != stored.base_model
        subject = f"it was trained on the backbone {stored.base_model}, and this is {name}, whose"
        raise ValueError(
            f"{subject if is_renamed else 'the backbone is not the one that it was trained on: its'} weights differ "
            f"in {where}. If they hold its merge, they need no adapter; check_base=False loads it all the same"
        )

    def _check_kind(self, stored: Stored) -> None:
        families = sorted({block.family.name for block in self.blocks})
        if not set(stored.families) <= {*families, "transformer"}:
            raise ValueError(
                f"it is for a {'/'.join(stored.families)} backbone ({stored.base_model or 'unnamed'}), "
                f"and this model is a {'/'.join(families)}"
            )
        check_depths(self.model, stored.depths)

    def _located(self, stored: Stored) -> list[Kept]:
        """A head that a library has moved is found by its name."""
        located = []
        for kept in stored.kept:
            is_moved = kept.is_head and head_tools.head_at(self.model, kept.path) is None
            path = self.heads.get(kept.name, kept.path) if is_moved else kept.path
            if head_tools.head_at(self.model, path) is None:
                raise ValueError(f"it holds head.{kept.name}, for which this model has no place: it has no {path}")
            located.append(kept._replace(path=path))
        return located

    def _lacking_heads(self, stored: Stored) -> dict[str, str]:
        """The heads that the file lacks, and that must train and be saved since nothing else has them."""
        if stored.config is None or stored.config.head is not None:
            return {}
        held = [kept.path for kept in stored.kept]

        def lacking(heads: Mapping[str, str]) -> dict[str, str]:
            return {n: p for n, p in heads.items() if not any(is_within(p, own) or is_within(own, p) for own in held)}

        is_for_another = stored.architecture not in (None, type(self.model).__name__)
        if is_for_another and (missing := lacking(self.heads)):
            raise ValueError(
                f"it is missing head.{next(iter(missing))}, which this model needs: it is for a {stored.architecture}"
            )
        return lacking(self.new_heads) if lacking(self.heads) else {}

    def fitting_for(self, stored: Stored, placements: Sequence[Placement], heads: Mapping[str, str]) -> Fitting:
        assert stored.config is not None
        blocks = lifecycle.blocks_beside_head(self.blocks, stored.config)
        return lifecycle.fit(self.model, blocks, stored.config, placements, stored.token_tables, heads)

    def _fit(self, stored: Stored, check_base: bool) -> Fitted:
        stored = copy.copy(stored)
        self._check_kind(stored)
        stored.kept = self._located(stored)
        fitting = None
        if stored.config is not None:
            placements = method_of(stored.config).locate(self.model, self.blocks, stored.placements)
            stored.token_tables = tokens.locate(self.model, stored.token_tables, stored.config.tokens)
            heads = {kept.name: kept.path for kept in stored.kept if kept.is_head} | self._lacking_heads(stored)
            fitting = self.fitting_for(stored, placements, heads)
        originals = head_tools.heads_at(self.model, {kept.name: kept.path for kept in stored.kept})
        tensors = dict(stored.tensors)
        for kept in stored.kept:
            if kept.length is not None:
                tensors[f"head.{kept.name}"] = _whole_table(kept, originals[kept.name], tensors)
        shapes = {name: tensor.shape for name, tensor in tensors.items()}
        copies = {name: head_tools.resized(name, _wide_copy(head), shapes) for name, head in originals.items()}
        factors = {} if fitting is None else fitting.holder.state_dict(keep_vars=True)
        targets = factors | head_tools.head_tensors(copies)
        _check_tensors(tensors, targets)
        if fitting is not None:
            replaced = head_tools.head_tensors(originals)
            fitting.check_overlays({id(replaced[name]): targets[name] for name in replaced.keys() & targets.keys()})
        if stored.damaged:
            raise ValueError("its tensor file is damaged: the contents do not match their checksum")
        classifying = {kept.name: copies[kept.name] for kept in stored.kept if kept.is_head}
        if stored.labels is not None and len(stored.labels) not in head_tools.label_counts(classifying):
            count = head_tools.class_count(classifying)
            raise ValueError(f"it has {len(stored.labels)} labels for a head of {count} classes")
        if check_base:
            self._check_base(stored, originals)
        with torch.no_grad():
            for name, target in targets.items():
                target.copy_(tensors[name])
        return Fitted(stored, fitting, {kept.path: copies[kept.name] for kept in stored.kept}, self.fingerprint)

    def fit(self, readable: Readable, source: object, check_base: bool = True) -> Fitted:
        try:
            return self._fit(readable.for_model(self.model, self.blocks, check_base), check_base)
        except ValueError as error:
            raise AdapterError(f"cannot load {source}: {error}") from error
