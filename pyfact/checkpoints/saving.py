"""Saving a model's adapter: with the backbone's checkpoint, the folder is the model."""

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..models.discovery.family import Block, find_blocks
from ..models.state import heads as head_tools
from ..models.state.departures import departures, outer_departures
from ..models.state.fingerprint import Fingerprint, fingerprint_of
from ..models.state.head_search import find_heads
from ..models.state.holder import Holder, require_holders, unwrap
from ..models.state.placement import depths_of
from ..models.state.provenance import Rows
from ..models.state.tensors import distinct_tensors, is_sharded, is_within, joined, tied_among, whole
from ..wording import some
from . import format as adapter_format
from .stored import Kept, Stored, base_name


class _Part(NamedTuple):
    """An adapted module or, without a holder, all that lies outside those."""

    at: str
    module: nn.Module
    holder: Holder | None
    blocks: list[Block]
    heads: dict[str, str]  # paths, by name
    extras: dict[str, Rows]  # by path
    fingerprint: Fingerprint  # of all its parameters


def _parts(model: nn.Module) -> Iterator[_Part]:
    adapted = require_holders(model)
    for at, (root, holder) in adapted.items():
        blocks = find_blocks(root)
        fingerprint = fingerprint_of(root, blocks)
        extras = departures(root, holder, blocks, fingerprint)
        yield _Part(at, root, holder, blocks, holder.head_paths, extras, fingerprint)
    if "" not in adapted:
        blocks = find_blocks(model)
        if extras := outer_departures(model, list(adapted), blocks):
            found = find_heads(model, blocks).values()
            heads = {path: path for path in found if any(is_within(extra, path) for extra in extras)}
            extras = {path: rows for path, rows in extras.items() if not any(is_within(path, head) for head in heads)}
            inside = {id(tensor) for root, _ in adapted.values() for tensor in distinct_tensors(root).values()}
            yield _Part("", model, None, [], heads, extras, fingerprint_of(model, []).without(inside))


def kept_paths(model: nn.Module) -> list[str]:
    """Of the modules and tensors of the model itself that a save holds."""
    return [joined(part.at, path) for part in _parts(model) for path in (*part.heads.values(), *part.extras)]


def _copied(live: Mapping[str, Tensor]) -> dict[str, Tensor]:
    if absent := [name for name, tensor in live.items() if tensor.is_meta]:
        raise ValueError(f"not saving: {some(absent)} is offloaded or on the meta device; save before offloading")
    tensors = {name: whole(tensor).to("cpu", copy=True).contiguous() for name, tensor in live.items()}
    if broken := [name for name, tensor in tensors.items() if not tensor.isfinite().all()]:
        raise ValueError(f"not saving: {some(broken)} holds NaN or infinity")
    return tensors


def _stored(part: _Part) -> Stored:
    module = part.module
    holder = part.holder
    paths = part.heads | {path: path for path in part.extras}
    tied = tied_among(module, list(paths.values()))
    own = head_tools.head_tensors(head_tools.heads_at(module, paths))
    factors = {} if holder is None else holder.state_dict(keep_vars=True)
    frozen = [name for name, t in (factors | own).items() if isinstance(t, nn.Parameter) and not t.requires_grad]
    if holder is not None and not any(factor.requires_grad for factor in factors.values()):
        frozen = [name for name in frozen if name.removeprefix("head.") in part.extras]  # all frozen, for inference
    fingerprint = part.fingerprint.without(set(map(id, own.values())))
    lengths = {}
    for path, rows in part.extras.items():
        if rows is not None:
            table = whole(own[f"head.{path}"])
            lengths[path] = len(table)
            own |= {f"head.{path}": table[rows.to(table.device)], f"rows.{path}": rows}
    kept = [Kept(name, path, name in part.heads, path in tied, lengths.get(path)) for name, path in paths.items()]
    stored = Stored(
        config=None,
        tensors=_copied(factors | own),
        kept=kept,
        frozen=frozen,
        architecture=type(module).__name__.removeprefix("FSDP"),
        base_model=base_name(module),
        fingerprint=fingerprint,
        labels=head_tools.read_labels(module, part.heads),
        problem_type=head_tools.read_problem_type(module, part.heads),
        at=part.at,
    )
    if holder is not None:
        stored.config = holder.config
        stored.placements = holder.placements
        stored.token_tables = holder.token_tables
        stored.depths = depths_of([block for block in part.blocks if block.module in holder.adapted_blocks])
        stored.families = holder.families
        stored.labels = stored.labels or holder.labels
        stored.metadata = holder.metadata
    return stored


def _name_classes(parts: Sequence[_Part], stored: Sequence[Stored], labels: Sequence[str]) -> None:
    heads = [head_tools.heads_at(part.module, part.heads) for part in parts]
    for own, part in zip(heads, stored, strict=True):
        if len(labels) in head_tools.label_counts(own):
            part.labels = list(map(str, labels))
            return
    count = next(filter(None, map(head_tools.class_count, heads)), None)
    raise ValueError(f"{len(labels)} labels were given, but the head has {count} classes")


def save_adapter(
    model: nn.Module,
    folder: str | os.PathLike[str],
    *,
    labels: Sequence[str] | None = None,
    metadata: Mapping[str, object] | None = None,
) -> None:
    """Writes the adapter, the head and all else that the backbone's checkpoint cannot give back, all or nothing.

    `labels` are the class names, by default those of the model's config. `metadata` is any JSON of your own.
    Other files in the folder stay. With a sharded model, every process must make this call.
    """
    model = unwrap(model)
    if not all(holder.switch.on for _, holder in require_holders(model).values()):
        raise ValueError("cannot save inside disable_adapter, where the model has its original head")
    parts = list(_parts(model))
    first, *others = stored = [_stored(part) for part in parts]
    first.others = others
    if labels is not None:
        _name_classes(parts, stored, labels)
    if metadata is not None:
        first.metadata = dict(metadata)
    sharded = is_sharded(model)
    if not sharded or torch.distributed.get_rank() == 0:
        adapter_format.write(first, Path(folder).expanduser())
    if sharded:
        torch.distributed.barrier()
