"""FacT as an equal LoRA folder for PEFT."""

import json
import os
import shutil
import warnings
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import Tensor, nn

from ..formats import as_pair
from ..models import heads as head_tools
from ..models.holder import Holder
from ..models.lifecycle import current_heads
from ..models.merging import foldable
from ..models.readers import readings_in
from ..nn.binding import Binding
from ..nn.frozen import is_conv1d, like_weight, shape_of
from .adapter import Others
from .files import filling
from .fitting import base_name, some
from .peft_folder import DESCRIPTION, PREFIX

Pair = tuple[Tensor, Tensor]  # (B, A), whose product is the update


def _pair(binding: Binding | None, layer: nn.Module) -> Pair:
    (rows, columns), like = shape_of(layer), like_weight(layer)
    if binding is None:
        return like.new_zeros(rows, 1), like.new_zeros(1, columns)
    pairs = [
        (like.new_zeros(width, 0), like.new_zeros(0, columns))
        if slot is None
        else as_pair(binding.updates([slot]), width, columns)
        for slot, width in zip(binding.slots, binding.widths, strict=True)
    ]
    lefts, rights = zip(*pairs, strict=True)
    return binding.config.scale * torch.block_diag(*lefts), torch.cat(rights)


def _padded(pair: Pair, rank: int) -> Pair:
    missing = rank - len(pair[1])
    return F.pad(pair[0], (0, missing)), F.pad(pair[1], (0, 0, 0, missing))


def _pairs(root: nn.Module, holder: Holder) -> tuple[dict[str, Pair], dict[str, int]]:
    """By PEFT's keys, and the rank of each module that it is to wrap."""
    layers = {path: layer for path, layer in root.named_modules() if "binding" in vars(layer)}
    pairs = {path: _pair(holder.bindings.get(layer), layer) for path, layer in layers.items()}
    ranks = {path: len(pair[1]) for path, pair in pairs.items()}
    for path in [path for path, layer in layers.items() if isinstance(layer, nn.MultiheadAttention)]:
        # PEFT adapts such a module as a whole, with one rank for both its projections.
        output = pairs.pop(f"{path}.out_proj", None) or _pair(None, root.get_submodule(f"{path}.out_proj"))
        ranks[path] = max(ranks[path], ranks.pop(f"{path}.out_proj", 1))
        pairs[path], pairs[f"{path}.base_layer.out_proj"] = (
            _padded(pairs[path], ranks[path]),
            _padded(output, ranks[path]),
        )
    return pairs, ranks


def _wrappable(path: str, module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    if isinstance(module, nn.ModuleList | nn.ModuleDict):
        for name, child in module.named_children():
            yield from _wrappable(f"{path}.{name}", child)
    else:
        yield path, module


def _modules_to_save(root: nn.Module, holder: Holder) -> tuple[dict[str, dict[str, Tensor]], list[str]]:
    """PEFT saves whole modules only. Returns each one's state, and the paths of what it has no place for."""
    others = Others.of(root, holder)
    trained = holder.resting_heads or current_heads(root, holder)
    heads = {holder.head_paths[name]: head for name, head in trained.items()}
    heads |= head_tools.heads_at(root, {path: path for path in (*others.trainable, *others.buffers)})
    states: dict[str, dict[str, Tensor]] = {}
    lost = list(others.frozen)
    for path, head in heads.items():
        owner, _, name = path.rpartition(".")
        if isinstance(head, nn.Module):
            states |= {place: module.state_dict() for place, module in _wrappable(path, head)}
        elif root.get_submodule(owner)._modules or root.get_submodule(owner) in holder.bindings:
            lost.append(path)
        else:
            states.setdefault(owner, root.get_submodule(owner).state_dict())[name] = head
    # PEFT trains a copy of each module, so what is tied to one keeps its old values.
    live = set(map(id, head_tools.head_tensors(current_heads(root, holder)).values()))
    tied = [path for path, parameter in root.named_parameters(remove_duplicate=False) if id(parameter) in live]
    return states, list(dict.fromkeys(lost + [p for p in tied if not p.startswith(tuple(f"{s}." for s in states))]))


def _read_not_called(root: nn.Module, paths: list[str]) -> list[str]:
    return [path for path, reading in readings_in(root, paths).items() if reading.is_named and reading.readers]


@torch.no_grad()
def export_lora(model: nn.Module, folder: str | os.PathLike[str]) -> None:
    """Writes the adapter, its head and whatever else trains as a folder that `peft.PeftModel.from_pretrained` loads.

    It names modules as the installed transformers does, so load it under the same version.
    """
    root, holder = foldable(model, "export as LoRA")
    (pairs, ranks), (states, lost) = _pairs(root, holder), _modules_to_save(root, holder)
    if lost:
        warnings.warn(f"trained or changed, but a PEFT folder has no place for: {some(lost)}", stacklevel=3)
    if read := _read_not_called(root, list(ranks)):
        warnings.warn(
            f"PEFT skips an update wherever the parent reads the weight, as it may for {some(read)}", stacklevel=3
        )
    tensors = {
        f"{path}.lora_{side}.weight": t for path, pair in pairs.items() for side, t in zip("BA", pair, strict=True)
    }
    tensors |= {f"{path}.{key}": tensor for path, state in states.items() for key, tensor in state.items()}
    usual = max(ranks.values(), key=list(ranks.values()).count)
    # PEFT scales by alpha / r, so each alpha equals its rank. Its patterns match the end of a name unless anchored.
    others = {f"^{path}": rank for path, rank in ranks.items() if rank != usual}
    config = {
        "peft_type": "LORA",
        "peft_version": "0.22.0",  # without it, PEFT doubles the out_proj update of an nn.MultiheadAttention
        "base_model_name_or_path": base_name(root),
        "r": usual,
        "lora_alpha": usual,
        "rank_pattern": others,
        "alpha_pattern": others,
        "target_modules": list(ranks),
        "modules_to_save": list(states) or None,
        "fan_in_fan_out": all(map(is_conv1d, holder.bindings)),
    }
    with filling(Path(folder).expanduser()) as draft:
        named = {PREFIX + key: t.to("cpu", copy=True).contiguous() for key, t in tensors.items()}
        save_file(named, draft / "adapter_model.safetensors", {"format": "pt"})
        (draft / DESCRIPTION).write_text(json.dumps(config, indent=2) + "\n")
        shutil.copymode(draft / DESCRIPTION, draft / "adapter_model.safetensors")
