"""FacT as an equal LoRA folder for PEFT."""

import json
import os
import shutil
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import Tensor, nn

from ..models.discovery.readers import readings_in
from ..models.merging import foldable
from ..models.state import heads as head_tools
from ..models.state.holder import unwrap
from ..models.state.tensors import is_within
from ..nn.binding import Binding
from ..nn.dora import DoraBinding
from ..nn.frozen import is_conv1d, like_weight, shape_of, stored_weight, weight_of
from ..nn.overlays import Overlay, PairOverlay, RowOverlay
from ..weights import bits_of
from ..wording import some
from .files import filling
from .lora_overlays import Pair, TokenExport, is_bare, pair_of, pair_tensors
from .peft_folder import DESCRIPTION, PREFIX
from .saving import kept_paths
from .stored import base_name

Bindings = Mapping[nn.Module, Binding]

_WAY_OUT = "pyfact.merge and pyfact.save_adapter keep everything"


def _pair(binding: Binding | None, layer: nn.Module) -> Pair:
    (rows, columns), like = shape_of(layer), like_weight(layer)
    return (like.new_zeros(rows, 1), like.new_zeros(1, columns)) if binding is None else binding.pair(columns)


def _padded(pair: Pair, rank: int) -> Pair:
    missing = rank - pair[1].shape[-2]
    return F.pad(pair[0], (0, missing)), F.pad(pair[1], (0, 0, 0, missing))


def _pairs(layers: Mapping[str, nn.Module], bindings: Bindings) -> tuple[dict[str, Pair], list[str]]:
    """By PEFT's keys, and the modules that it is to wrap."""
    pairs = {path: _pair(bindings.get(layer), layer) for path, layer in layers.items()}
    targets = list(pairs)
    for path, layer in layers.items():
        if isinstance(layer, nn.MultiheadAttention):  # PEFT adapts it as a whole, with both its projections
            output = f"{path}.out_proj"
            pairs[f"{path}.base_layer.out_proj"] = pairs.pop(output) if output in pairs else _pair(None, layer.out_proj)
            targets = [target for target in targets if target != output]
    return pairs, targets


def _uses_dora(layers: Mapping[str, nn.Module], bindings: Bindings, overlays: Mapping[PairOverlay, str]) -> bool:
    every = [*(bindings[layer] for layer in layers.values() if layer in bindings), *(own.binding for own in overlays)]
    kinds = {isinstance(binding, DoraBinding) for binding in every}
    if True not in kinds:
        return False
    if False in kinds:
        raise ValueError(f"cannot export as LoRA: a PEFT folder is DoRA in all its layers or in none; {_WAY_OUT}")
    lacking = [path for path, layer in layers.items() if isinstance(layer, nn.MultiheadAttention)]
    lacking += [f"{path}.{overlay.name}" for overlay, path in overlays.items() if is_bare(overlay)]
    if lacking:
        raise ValueError(f"cannot export as LoRA: PEFT has no DoRA for {some(lacking)}; {_WAY_OUT}")
    return True


def _merged_where_read(root: nn.Module, bindings: Bindings, layers: Mapping[str, nn.Module]) -> dict[str, Tensor]:
    """PEFT adds an update only when a layer is called. So one whose parent may read its weight goes whole."""
    merged = {}
    for path, reading in readings_in(root, layers).items():
        layer = layers[path]
        if not (reading.is_named and reading.readers and layer in bindings):
            continue
        if isinstance(layer, nn.MultiheadAttention) or bits_of(stored_weight(layer)):
            raise ValueError(
                f"cannot export as LoRA: PEFT would skip the update of {path}, whose parent reads its weight; "
                "pyfact.save_adapter keeps it"
            )
        weight = bindings[layer].merged(weight_of(layer))
        merged[f"{path}.weight"] = weight.T if is_conv1d(layer) else weight
    return merged


def _wrappable(path: str, module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    if isinstance(module, nn.ModuleList | nn.ModuleDict):
        for name, child in module.named_children():
            yield from _wrappable(f"{path}.{name}", child)
    else:
        yield path, module


def _with_ties(root: nn.Module, values: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Under every name that they have: PEFT loads into a copy of each module, which is tied to nothing."""
    live = root.state_dict(keep_vars=True)
    by_identity = {id(live[path]): value for path, value in values.items() if path in live}
    return {path: by_identity[id(tensor)] for path, tensor in live.items() if id(tensor) in by_identity} | dict(values)


def _is_inside(path: str, outers: Mapping[str, object]) -> bool:
    return path.startswith(tuple(f"{outer}." for outer in outers))


def _modules_to_save(
    root: nn.Module, trained: head_tools.Heads, wrapped: Collection[nn.Module]
) -> dict[str, dict[str, Tensor]]:
    """PEFT saves whole modules only, and none that holds a pair. Gives the state of each, by its path."""
    values = _with_ties(root, head_tools.tensors_by_path(trained))
    heads = {path: head for path, head in trained.items() if isinstance(head, nn.Module)}
    modules = {place: module for path, head in heads.items() for place, module in _wrappable(path, head)}
    for path in [path for path in values if not _is_inside(path, modules)]:
        place, _, name = path.rpartition(".")
        owner = root.get_submodule(place)
        holds_a_pair = not set(owner.modules()).isdisjoint(wrapped)
        if holds_a_pair or head_tools.quantised_layers(owner) or name not in owner.state_dict():
            raise ValueError(
                f"cannot export as LoRA: {path} has trained or changed, and a PEFT folder has no place for it; "
                f"{_WAY_OUT}"
            )
        modules[place] = owner
    return {
        place: {key: values.get(f"{place}.{key}", tensor) for key, tensor in module.state_dict().items()}
        for place, module in modules.items()
        if not _is_inside(place, modules)
    }


def _receiver(root: nn.Module) -> tuple[str, nn.Module]:
    """The module that will load the folder, and what comes before its paths. Sentence Transformers passes it inward."""
    inner = getattr(root, "transformers_model", None)
    paths = {module: path for path, module in root.named_modules() if path}
    return (f"{paths[inner]}.", inner) if isinstance(inner, nn.Module) and inner in paths else ("", root)


def _check_writable(tensors: Mapping[str, Tensor], prefix: str) -> None:
    if outside := [key for key in tensors if not key.startswith(prefix)]:
        raise ValueError(
            f"cannot export as LoRA: {some(outside)} lies outside {prefix.removesuffix('.')}, which alone would load "
            f"the folder; {_WAY_OUT}"
        )
    if absent := [key for key, tensor in tensors.items() if tensor.is_meta]:
        raise ValueError(f"cannot export as LoRA: {some(absent)} is offloaded or on the meta device")
    if broken := [key for key, tensor in tensors.items() if not tensor.isfinite().all()]:
        raise ValueError(f"cannot export as LoRA: {some(broken)} holds NaN or infinity")


def export_lora(model: nn.Module, folder: str | os.PathLike[str]) -> None:
    """Writes the adapter, its head and whatever else trains as a PEFT LoRA folder, or raises and writes nothing.

    It names modules as the installed transformers does, so load it under the same version.
    """
    export_onto(model, Path(folder).expanduser(), {})


@torch.no_grad()
def export_onto(model: nn.Module, folder: Path, backbone: Mapping[str, Tensor]) -> None:
    """`backbone` is the state that the folder will be loaded onto, where that is not the model's checkpoint."""
    adapted = foldable(model, "export as LoRA")
    with ExitStack() as stack:
        for root, holder in adapted.values():
            stack.enter_context(holder.originals.trained_in_place(root))
        bindings = {layer: binding for _, holder in adapted.values() for layer, binding in holder.bindings.items()}
        overlays = [overlay for _, holder in adapted.values() for overlay in holder.overlays]
        paths = kept_paths(unwrap(model))
        # A wrapper that adds nothing, such as VideoBlip, is left out.
        place = next(iter(adapted))
        place = place if len(adapted) == 1 and all(is_within(path, place) for path in paths) else ""
        root = unwrap(model).get_submodule(place)
        paths = [path.removeprefix(f"{place}.") for path in paths]
        trained = head_tools.heads_at(root, {path: path for path in paths})
        tensors = {path: own for path, own in trained.items() if isinstance(own, Tensor) and path in backbone}
        given = [path for path, tensor in tensors.items() if tensor.equal(backbone[path])]
        _export(root, bindings, overlays, {path: head for path, head in trained.items() if path not in given}, folder)


def _export(
    root: nn.Module, bindings: Bindings, overlays: Sequence[Overlay], trained: dict[str, head_tools.Head], folder: Path
) -> None:
    prefix, receiver = _receiver(root)
    paths = {module: path for path, module in root.named_modules()}
    layers = {path: layer for layer, path in paths.items() if "binding" in vars(layer)}
    others = {overlay: paths[overlay.module] for overlay in overlays if isinstance(overlay, PairOverlay)}
    tables = {paths[overlay.module]: overlay for overlay in overlays if isinstance(overlay, RowOverlay)}
    merged = _merged_where_read(root, bindings, layers)
    wrapped = {path: layer for path, layer in layers.items() if f"{path}.weight" not in merged}
    if not (wrapped or others):
        raise ValueError(
            f"cannot export as LoRA: PEFT would skip every update, since the parents of {some(list(layers))} read "
            f"their weights; {_WAY_OUT}"
        )
    uses_dora = _uses_dora(wrapped, bindings, others)
    pairs, targets = _pairs(wrapped, bindings)
    other_pairs = {overlay: pair_of(overlay) for overlay in others}
    rank = max(a.shape[-2] for _, a in (*pairs.values(), *other_pairs.values()))  # llama.cpp reads only one alpha
    tokens = TokenExport(receiver, tables, list(head_tools.tensors_by_path(trained).values()))
    with_pairs = [*wrapped.values(), *(overlay.module for overlay in others)]
    states = _modules_to_save(root, trained | merged | tokens.whole, with_pairs)
    tensors = dict(tokens.tensors)
    for path, pair in pairs.items():
        tensors |= {f"{path}.lora_{side}.weight": t for side, t in zip("BA", _padded(pair, rank), strict=True)}
    for path, layer in wrapped.items():
        if isinstance(binding := bindings.get(layer), DoraBinding):
            # PEFT writes it without the ending, and then transformers' own loader drops it.
            tensors[f"{path}.lora_magnitude_vector.weight"] = binding.magnitudes(weight_of(layer))
    for overlay, pair in other_pairs.items():
        tensors |= pair_tensors(others[overlay], overlay, _padded(pair, rank), list(others))
    tensors |= {f"{path}.{key}": tensor for path, state in states.items() for key, tensor in state.items()}
    _check_writable(tensors, prefix)
    targets += [path for overlay, path in others.items() if not is_bare(overlay)]
    parameters = [f"{path}.{overlay.name}" for overlay, path in others.items() if is_bare(overlay)]
    config: dict[str, object] = {
        "peft_type": "LORA",
        "peft_version": "0.22.0",  # without it, PEFT doubles the out_proj update of an nn.MultiheadAttention
        "base_model_name_or_path": base_name(root),
        # Every AutoPeftModel class reads this. A task_type would shut out all but one.
        "auto_mapping": {"base_model_class": type(receiver).__name__, "parent_library": type(receiver).__module__},
        "r": rank,
        "lora_alpha": rank,  # the scale is in B already
        "target_modules": [path.removeprefix(prefix) for path in targets],
        "modules_to_save": [path.removeprefix(prefix) for path, state in states.items() if state] or None,
        "fan_in_fan_out": not others and all(map(is_conv1d, wrapped.values())),
    }
    further = {
        "use_dora": uses_dora,
        "target_parameters": [path.removeprefix(prefix) for path in parameters],
        "trainable_token_indices": {path.removeprefix(prefix): ids for path, ids in tokens.indices.items()},
    }
    config |= {name: value for name, value in further.items() if value}  # an older PEFT does not know them
    named = {PREFIX + key.removeprefix(prefix): t.to("cpu", copy=True).contiguous() for key, t in tensors.items()}
    with filling(folder) as draft:
        save_file(named, draft / "adapter_model.safetensors", {"format": "pt"})
        (draft / DESCRIPTION).write_text(json.dumps(config, indent=2) + "\n")
        shutil.copymode(draft / DESCRIPTION, draft / "adapter_model.safetensors")
