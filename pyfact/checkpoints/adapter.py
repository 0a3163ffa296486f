"""Saving a model's adapter, and loading one into a model."""

import dataclasses
import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from ..models import heads as head_tools
from ..models.family import find_blocks
from ..models.fingerprint import Fingerprint, fingerprint_of, whole
from ..models.holder import Holder, find_holder, require_holder, unwrap
from ..models.lifecycle import Model, current_heads, detach, is_sharded
from . import format as adapter_format
from . import peft_folder
from .fitting import Backbone, Fitted, base_name, some
from .format import AdapterError, Stored
from .peft_folder import PeftFolder


def _tensors(holder: Holder, heads: head_tools.Heads) -> dict[str, Tensor]:
    return holder.state_dict(keep_vars=True) | head_tools.head_tensors(heads)


@dataclasses.dataclass
class Others:
    """What has trained or changed beside the adapter and its head, by path."""

    trainable: list[str]
    buffers: list[str]
    frozen: list[str]  # changed, though it does not train now
    fingerprint: Fingerprint  # of the rest

    @staticmethod
    def of(root: nn.Module, holder: Holder) -> "Others":
        own = set(map(id, _tensors(holder, current_heads(root, holder)).values()))
        trainable = {name: p for name, p in root.named_parameters() if p.requires_grad and id(p) not in own}
        rest = fingerprint_of(root, find_blocks(root, holder.coverage.rules)).without(
            own | set(map(id, trainable.values()))
        )
        return Others(
            list(trainable), holder.backbone.changed_buffers(root, own), holder.backbone.changed_parameters(rest), rest
        )


def save_adapter(
    model: nn.Module,
    folder: str | os.PathLike[str],
    *,
    labels: Sequence[str] | None = None,
    metadata: Mapping[str, object] | None = None,
) -> None:
    """Writes the adapter, the head and whatever else trains, all or nothing. Other files in the folder stay.

    `labels` are the class names, by default those of the model's config. `metadata` is any JSON of your own.
    With a sharded model, every process must make this call.
    """
    root, holder = require_holder(model)
    if not holder.switch.on:
        raise ValueError("cannot save inside disable_adapter, where the model has its original head")
    heads, others = current_heads(root, holder), Others.of(root, holder)
    extras = {path: path for path in (*others.trainable, *others.buffers)}
    live = _tensors(holder, heads | head_tools.heads_at(root, extras))
    if absent := [name for name, tensor in live.items() if tensor.is_meta]:
        raise ValueError(f"not saving: {some(absent)} is offloaded or on the meta device; save before offloading")
    tensors = {name: whole(tensor).to("cpu", copy=True).contiguous() for name, tensor in live.items()}
    if broken := [name for name, tensor in tensors.items() if not tensor.isfinite().all()]:
        raise ValueError(f"not saving: {some(broken)} holds NaN or infinity")
    if labels is not None and len(labels) not in head_tools.label_counts(heads):
        raise ValueError(f"{len(labels)} labels were given, but the head has {head_tools.class_count(heads)} classes")
    if others.trainable:
        warnings.warn(
            f"trainable, but in neither the adapter nor its head, so saved by module path: {some(others.trainable)}. "
            "Name them in the config's head if that is meant.",
            stacklevel=2,
        )
    if others.frozen:
        warnings.warn(
            f"changed since the adapter went in, but frozen, so not saved: {some(others.frozen)}", stacklevel=2
        )
    names = (
        head_tools.read_labels(root, holder.head_paths) or holder.labels if labels is None else list(map(str, labels))
    )
    sharded = is_sharded(root)
    if not sharded or torch.distributed.get_rank() == 0:
        stored = Stored(
            holder.config,
            tensors,
            dataclasses.replace(holder.coverage, extras=(*holder.coverage.extras, *extras)),
            holder.families,
            base_name(root),
            others.fingerprint,
            labels=names,
            metadata=holder.metadata if metadata is None else dict(metadata),
        )
        adapter_format.write(stored, Path(folder).expanduser())
    if sharded:
        torch.distributed.barrier()


def _shapes(tensors: Mapping[str, Tensor]) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in tensors.items()}


@torch.no_grad()
def _fill(targets: Mapping[str, Tensor], values: Mapping[str, Tensor]) -> None:
    for name, target in targets.items():
        target.copy_(values[name]).grad = None


def _fill_heads(root: nn.Module, holder: Holder, fitted: Fitted) -> None:
    """In place, unless the number of classes changes."""
    heads, loaded = current_heads(root, holder), fitted.heads_by_name
    for name, head in heads.items():
        targets, values = head_tools.tensors_of(head), head_tools.tensors_of(loaded[name])
        if _shapes(targets) == _shapes(values):
            _fill(targets, values)
        else:
            heads[name] = loaded[name]
        head_tools.set_trainable(heads[name], True)
    head_tools.put_heads(root, holder.head_paths, heads)
    keeps_its_own = holder.original_labels and len(holder.original_labels) in head_tools.label_counts(heads)
    head_tools.write_labels(
        root, holder.head_paths, fitted.labels or (holder.original_labels if keeps_its_own else None)
    )


def _takes_in_place(old: Holder, new: Holder) -> bool:
    """Then optimisers and compiled graphs stay valid."""
    same_places = dataclasses.replace(old.coverage, extras=()) == dataclasses.replace(new.coverage, extras=())
    return old.config == new.config and same_places and old.head_paths.items() <= new.head_paths.items()


def install(model: nn.Module, stored: Stored | PeftFolder, source: object, check_base: bool = True) -> None:
    """Checks everything first, so that a failure leaves the model as it was."""
    root, old = find_holder(model) or (unwrap(model), None)
    if old is not None and not old.switch.on:
        raise AdapterError(f"cannot load {source}: the model is inside disable_adapter")
    backbone = Backbone(root)
    fitted = backbone.fit(stored, source, check_base)
    new = holder = fitted.plan.holder
    if old is not None and _takes_in_place(old, new):
        holder = old
        holder.backbone.restore_buffers(root)
        added = {name: path for name, path in new.head_paths.items() if name not in old.head_paths}
        for name, tensor in head_tools.heads_at(root, added).items():
            holder.original_heads[name] = head_tools.set_trainable(head_tools.trainable_copy(tensor), False)
        holder.head_paths, holder.coverage, holder.labels, holder.metadata = (
            new.head_paths,
            new.coverage,
            new.labels,
            new.metadata,
        )
        _fill(holder.state_dict(keep_vars=True), new.state_dict())
    elif old is not None:
        detach(root, old, keep_head=False)
        fitted.plan.attach(fingerprint_of(root, fitted.plan.blocks))
    else:
        fitted.plan.attach(backbone.fingerprint(new.coverage.rules))
    _fill_heads(root, holder, fitted)


def read_any(source: str | os.PathLike[str]) -> Stored | PeftFolder:
    """One of our folders or one of PEFT's, here or on the Hub."""
    locate, name = adapter_format.locator(source, (adapter_format.DESCRIPTION, peft_folder.DESCRIPTION))
    return adapter_format.read(source) if name == adapter_format.DESCRIPTION else peft_folder.read(locate)


def load_adapter(model: Model, folder: str | os.PathLike[str], *, check_base: bool = True) -> Model:
    """Loads one of our adapters or a PEFT LoRA, from a folder or a Hub id, in place of any that the model has.

    The head takes the stored number of classes. On any other mismatch this raises, and the model is as it was.
    `check_base=False` accepts a backbone of the same shape with other weights.
    """
    install(model, read_any(folder), folder, check_base)
    return model
