"""Loading an adapter into a model."""

import copy
import os
import warnings
from collections.abc import Mapping
from contextlib import ExitStack

import torch
from torch import Tensor, nn

from ..models.discovery.family import module_at
from ..models.lifecycle import Model, detach, switched_off
from ..models.state import heads as head_tools
from ..models.state.guards import notice_training
from ..models.state.holder import Holder, find_holder, find_holders, unwrap
from ..models.state.records import records_following, vocabulary_of
from ..models.state.tensors import tied_among
from ..wording import some
from . import format as adapter_format
from . import peft_folder
from .fitting import Backbone, Fitted
from .locating import locator
from .pretrained import check_not_left_behind, join_saves
from .stored import AdapterError, Readable, Stored


@torch.no_grad()
def _write(model: nn.Module, values: Mapping[str, Tensor]) -> None:
    """By path. In place, unless the number of classes or tokens changes."""
    with records_following(model):
        for path, value in values.items():
            live = head_tools.head_at(model, path)
            assert isinstance(live, Tensor)
            if live.shape == value.shape:
                live.copy_(value).grad = None
                continue
            new = value.detach().to(live, copy=True)
            head_tools.put_head(
                model, path, nn.Parameter(new, live.requires_grad) if isinstance(live, nn.Parameter) else new
            )


def _takes_in_place(root: nn.Module, old: Holder, fitted: Fitted) -> bool:
    """Then optimisers and compiled graphs stay valid."""
    assert fitted.fitting is not None
    new = fitted.fitting.holder
    same_ties = old.originals.untied <= fitted.untied and not tied_among(root, list(fitted.untied))
    return old.layout == new.layout and same_ties


def _refill(root: nn.Module, holder: Holder, fitted: Fitted) -> None:
    """What trains and what is frozen stays as it is."""
    assert fitted.fitting is not None
    originals = holder.originals
    originals.keep(root, fitted.heads)
    earlier = {path: head for path, head in originals.heads.items() if path not in fitted.heads}
    buffers = {path: originals.buffers[path] for path in originals.changed_buffers(root)}
    _write(root, head_tools.tensors_by_path(earlier) | buffers)
    holder.take_config(fitted.fitting.holder.config)
    with torch.no_grad():
        for name, factor in holder.named_parameters():
            factor.copy_(fitted.fitting.holder.get_parameter(name)).grad = None


def _attach(root: nn.Module, fitted: Fitted) -> Holder:
    assert fitted.fitting is not None
    holder = fitted.fitting.holder
    stored = fitted.stored
    fitted.fitting.attach(fitted.fingerprint, list(fitted.heads), fitted.untied)
    join_saves(root, holder, fitted.fitting.blocks)
    kept = head_tools.heads_at(root, {kept.name: kept.path for kept in stored.kept})
    for name, tensor in (holder.state_dict(keep_vars=True) | head_tools.head_tensors(kept)).items():
        head_tools.set_trainable(tensor, name not in stored.frozen)
    notice_training(root, holder)
    if new := [path for path in holder.head_paths.values() if path not in fitted.heads]:
        warnings.warn(f"the adapter has no {some(new)}, which starts at random: train it before use", stacklevel=5)
    return holder


def _write_classes(root: nn.Module, stored: Stored, holder: Holder | None) -> None:
    paths = {kept.name: kept.path for kept in stored.kept if kept.is_head}
    labels = stored.labels
    problem_type = stored.problem_type
    counts = head_tools.label_counts(head_tools.heads_at(root, paths))
    if holder is not None and len(holder.original_labels or ()) in counts:
        labels = labels or holder.original_labels
        problem_type = problem_type or holder.original_problem_type
    head_tools.write_labels(root, paths, labels)
    head_tools.write_problem_type(root, paths, problem_type)


def _put_in(root: nn.Module, fitted: Fitted) -> None:
    holder = None
    if fitted.fitting is None:
        outer = head_tools.heads_at(root, {path: path for path in fitted.heads})
        for parameter in [parameter for head in outer.values() for parameter in head_tools.parameters_of(head)]:
            parameter.data = parameter.data.clone()  # a pool may be reading the old storage
    else:
        _, holder = find_holders(root).get("", (root, None))
        if holder is not None and _takes_in_place(root, holder, fitted):
            _refill(root, holder, fitted)
        else:
            if holder is not None:
                detach(root, holder)
            holder = _attach(root, fitted)
    _write(root, head_tools.tensors_by_path(fitted.heads))
    _write_classes(root, fitted.stored, holder)
    if holder is not None:
        holder.labels = fitted.stored.labels
        holder.metadata = copy.deepcopy(fitted.stored.metadata)
        holder.originals.vocabulary = vocabulary_of(root)
        notice_training(root, holder)


def _roots(model: nn.Module, readable: Readable, source: object) -> list[tuple[nn.Module, Readable]]:
    """The module that each part goes into. A lone adapter also fits its backbone in another wrapper, or in none."""
    parts = [readable, *readable.others] if isinstance(readable, Stored) else []
    roots = [module_at(model, part.at) if part.at else model for part in parts]
    found = [(root, part) for root, part in zip(roots, parts, strict=True) if root is not None]
    if len(parts) > 1 and len(found) < len(parts):
        raise AdapterError(
            f"cannot load {source}: it was saved from a model whose {some([part.at for part in parts if part.at])} "
            f"was adapted, with more of that model, and this {type(model).__name__} has no such module"
        )
    if len(parts) > 1 or any(part.at and type(root).__name__ == part.architecture for root, part in found):
        return list(found)
    return [((find_holder(model) or [model])[0], readable)]


def install(model: nn.Module, readable: Readable, source: object, check_base: bool = True) -> None:
    """Checks everything first, so that a failure leaves the model as it was."""
    model = unwrap(model)
    adapted = find_holders(model)
    if not all(holder.switch.on for _, holder in adapted.values()):
        raise AdapterError(f"cannot load {source}: the model is inside disable_adapter")
    parts = [(Backbone(root), part) for root, part in _roots(model, readable, source)]
    with ExitStack() as stack:  # the adapter that is about to go is no part of the backbone
        for root, holder in adapted.values():
            stack.enter_context(switched_off(root, holder))
        fits = [(backbone, backbone.fit(part, source, check_base)) for backbone, part in parts]
    roots = {backbone.model for backbone, fitted in fits if fitted.fitting is not None}
    for root, holder in adapted.values():
        if root not in roots:
            detach(root, holder)
    for backbone, fitted in fits:
        _put_in(backbone.model, fitted)


def read_any(source: str | os.PathLike[str]) -> Readable:
    """One of our folders or one of PEFT's, here or on the Hub."""
    ours, inside = adapter_format.DESCRIPTIONS
    locate, name = locator(source, (ours, peft_folder.DESCRIPTION, inside))
    if name == inside:
        check_not_left_behind(locate(name).parents[1])
    return peft_folder.read(locate) if name == peft_folder.DESCRIPTION else adapter_format.read(source)


def load_adapter(model: Model, folder: str | os.PathLike[str], *, check_base: bool = True) -> Model:
    """Loads one of our adapters or a PEFT LoRA, from a folder or a Hub id, in place of any that the model has.

    The head takes the stored number of classes, and the embedding that of tokens. On any other mismatch this raises,
    and the model is as it was. `check_base=False` accepts a backbone of the same shape with other weights.
    """
    install(model, read_any(folder), folder, check_base)
    return model
