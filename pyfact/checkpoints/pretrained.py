"""`save_pretrained` and a stock Trainer's checkpoint, on a model that has an adapter.

The folder gets the adapter, for `load_adapter`. Its weights hold the update, so that `from_pretrained` and every other
reader give the adapted model; where they cannot, `from_pretrained` refuses the folder.
"""

import functools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..compat import transformers as hf
from ..models.discovery.family import Block
from ..models.merging import Change, changes_of, why_not_mergeable
from ..models.state.holder import Holder
from ..models.state.tensors import HOLDER, is_cast_of, is_sharded, joined, own_modules
from ..nn.frozen import weight_of
from ..nn.overlays import Overlay, RowOverlay
from ..wording import some
from . import peft_folder
from .format import DESCRIPTION, SUBFOLDER
from .saving import save_adapter
from .stored import AdapterError

State = dict[str, Tensor]

_MARK = f"{HOLDER}.merged"  # a few entries of the backbone's own weights, or none if the update is not merged in
_REFUSAL = "these weights lack their adapter, so load the backbone and call pyfact.load_adapter on this folder"


def _keys(module: nn.Module, changes: Sequence[Change], prefix: str) -> list[list[str]]:
    """Of each change's weight in this module's `state_dict`. A tied one has several."""
    paths: dict[nn.Module, list[str]] = {}
    for path, member in own_modules(module):
        paths.setdefault(member, []).append(path)
    return [[prefix + joined(path, c.name) for own in c.modules for path in paths.get(own, ())] for c in changes]


def _sample(change: Change) -> Tensor:
    weight = change.stored if isinstance(change.by, Overlay) else weight_of(change.modules[0])
    return weight.detach()[0].flatten()[:64].to("cpu", copy=True).contiguous()


def _fold(root: nn.Module, holder: Holder, module: nn.Module, state: State, prefix: str) -> bool:
    """Whether the update could be added to the weights in `state`. A weight that trains itself must stay apart."""
    state[prefix + _MARK] = torch.empty(0)
    changes = changes_of(holder)
    trained = holder.originals.covered(root)
    sums = [change for change in changes if not isinstance(change.by, RowOverlay)]
    if why_not_mergeable(root, holder) or any(change.stored in trained for change in sums):
        return False
    for index, (change, keys) in enumerate(zip(changes, _keys(module, changes, prefix), strict=True)):
        if held := [key for key in keys if key in state]:
            state |= dict.fromkeys(held, change.merged(index).cpu())
    state[prefix + _MARK] = _sample(changes[0])
    return True


def _in_the_way(holder: Holder, folder: Path) -> str | None:
    """What the folder holds that new weights would destroy, or that readers would add to them."""
    sources = [file for checkpoint in holder.originals.provenance.checkpoints.values() for file in checkpoint.files]
    if any(Path(file).parent.resolve() == folder.resolve() for file in sources):
        return "the backbone that the adapter needs"
    return "a PEFT adapter" if (folder / peft_folder.DESCRIPTION).exists() else None


def _save_beside(root: nn.Module, holder: Holder, save: hf.Save) -> None:
    """Only one process saves a sharded model, so it cannot gather the adapter. The weights' file has all of it."""
    obstacle = _in_the_way(holder, save.folder)
    if save.is_main_process and not is_sharded(root):
        at_the_top = obstacle or (save.folder / DESCRIPTION).exists()  # where a load looks first
        outermost = save.model if any(module is root for module in save.model.modules()) else root
        save_adapter(outermost, save.folder if at_the_top else save.folder / SUBFOLDER)
    if obstacle:
        saved = "" if is_sharded(root) else "; the adapter is saved there, for pyfact.load_adapter"
        raise ValueError(f"{save.folder} holds {obstacle}, so save the whole model in another folder{saved}")


def _refuse_loading(save: hf.Save) -> None:
    if not hf.is_transformers_model(save.model):
        raise ValueError(
            f"the adapter is saved in {save.folder}, for pyfact.load_adapter, but the weights of this "
            f"{type(save.model).__name__} cannot hold it, so save_pretrained stops here"
        )
    if save.is_main_process:
        hf.refuse_from_pretrained(save.folder, _REFUSAL)


def _on_state_dict(root: nn.Module, holder: Holder, module: nn.Module, state: State, prefix: str, _: object) -> None:
    save = hf.save_under_way()
    if save is None or not (module is save.model or (module is root and root in set(save.model.modules()))):
        return
    if save.is_pretrained or not hf.is_transformers_model(save.model):
        _save_beside(root, holder, save)
    if save.is_pretrained and not _fold(root, holder, module, state, prefix):
        _refuse_loading(save)


def _save_pretrained(
    root: nn.Module, holder: Holder, model: Any, /, save_directory: str | os.PathLike[str], *args: object, **kwargs: Any
) -> object:
    """For a caller who brings the `state_dict` along, as accelerate's examples do."""
    save_as_usual = functools.partial(type(model).save_pretrained, model, save_directory, *args)
    if kwargs.get("state_dict") is None:
        return save_as_usual(**kwargs)
    is_main_process = bool(args[0] if args else kwargs.get("is_main_process", True))
    save = hf.Save(model, Path(save_directory), True, is_main_process)
    state = dict(kwargs["state_dict"])
    _save_beside(root, holder, save)
    is_folded = _fold(root, holder, model, state, "")
    result = save_as_usual(**kwargs | {"state_dict": state})
    if not is_folded:
        _refuse_loading(save)
    return result


def _named_modules(root: nn.Module, holder: Holder, /, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Module]]:
    """A model around the adapted one has no hook of ours. Given a `state_dict` to save, it still walks its modules."""
    path = args[1] if len(args) > 1 else ""
    if path and not torch.compiler.is_compiling():
        save = hf.save_under_way()
        state = save.given_state if save is not None else None
        if state is not None and not any(key.endswith(_MARK) for key in state):
            prefix = f"{path}."
            if any(key.startswith(f"{prefix}{HOLDER}.") for key in state):
                state[prefix + _MARK] = torch.empty(0)  # saving the adapter walks the modules too
                _on_state_dict(root, holder, root, state, prefix, None)
    return type(root).named_modules(root, *args, **kwargs)


def _why_not_resumable(root: nn.Module, state: State, prefix: str, merged: Sequence[Sequence[str]]) -> str | None:
    own = root.state_dict(prefix=prefix, keep_vars=True)
    if all(key in own for key in state if key.startswith(prefix)):
        return None if all(state.keys() & keys for keys in merged) else "they are split into several files"
    given = {id(own[key]) for key in state if key in own}
    lacking = [key for key, tensor in own.items() if tensor.requires_grad and id(tensor) not in given]
    return f"transformers saved {some(lacking)} under other names" if lacking else None


def _unmerged(change: Change, loaded: Tensor | None) -> Tensor:
    """The other rows of a table may be those of added tokens, which nothing else has."""
    stored = change.stored
    if not isinstance(change.by, RowOverlay) or loaded is None or loaded.shape != stored.shape:
        return stored
    ids = change.by.tokens.ids
    return loaded.to(stored).index_copy(0, ids.to(stored.device), stored.detach()[ids])


def _on_loading(holder: Holder, root: nn.Module, state: State, prefix: str, *_: object) -> None:
    """A Trainer that resumes must get all that trained, and the update only once."""
    sample = state.pop(prefix + _MARK, None)
    if sample is None:
        return
    changes = changes_of(holder) if len(sample) else []
    merged = _keys(root, changes, prefix)
    if len(sample) and not (changes and is_cast_of(_sample(changes[0]), sample)):
        raise ValueError(
            "these weights hold their adapter's update, and this model is not the backbone that it was trained on: "
            "load that backbone, apply the same config, and then resume. If they are split into several files, "
            "resume with pyfact.AdapterTrainer"
        )
    if reason := _why_not_resumable(root, state, prefix, merged):
        raise ValueError(
            f"load_state_dict cannot restore these weights, since {reason}: on a fresh backbone, resume with "
            "pyfact.AdapterTrainer, or call pyfact.load_adapter on their folder"
        )
    for change, keys in zip(changes, merged, strict=True):
        loaded = next((state[key] for key in keys if key in state), None)
        state |= dict.fromkeys(keys, _unmerged(change, loaded))


def check_not_left_behind(folder: Path) -> None:
    """A later save of a plain model replaces the weights, and leaves the adapter's subfolder."""
    keys = hf.saved_keys(folder)
    if keys and not any(HOLDER in key.split(".") for key in keys):
        raise AdapterError(
            f"the weights in {folder} were saved without the adapter beside them, which may be older; "
            f"to load it anyway, give {folder / SUBFOLDER}"
        )


def join_saves(root: nn.Module, holder: Holder, blocks: Sequence[Block]) -> None:
    above = dict.fromkeys(ancestor for block in blocks for ancestor in block.ancestors)
    savers = [module for module in above if hasattr(type(module), "save_pretrained")]
    for module in dict.fromkeys([root, *savers]):
        holder.hooks.append(module.register_state_dict_post_hook(functools.partial(_on_state_dict, root, holder)))
        if hf.is_transformers_model(module):
            holder.override(module, "save_pretrained", functools.partial(_save_pretrained, root, holder, module))
    holder.override(root, "named_modules", functools.partial(_named_modules, root, holder))
    holder.hooks.append(root.register_load_state_dict_pre_hook(functools.partial(_on_loading, holder)))
