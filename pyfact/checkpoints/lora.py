"""FacT as an equal LoRA folder for PEFT."""

import json
import os
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import Tensor, nn

from ..formats import as_pair
from ..models.family import weight_of
from ..models.lifecycle import current_heads
from ..models.merging import fact_layers
from ..nn.factors import Binding, Factors
from .adapter import base_name
from .files import filling

Pair = tuple[Tensor, Tensor]  # (B, A), whose product is the update


def _band(binding: Binding, slot: Factors, rows: int, columns: int) -> Pair:
    left, right = as_pair(binding.updates([slot]), rows, columns)
    return binding.config.scale * left, right


def _pair(binding: Binding | None, weight: Tensor) -> Pair:
    if binding is None:
        return weight.new_zeros(len(weight), 1).float(), weight.new_zeros(1, weight.shape[1]).float()
    rows, columns = len(weight) // len(binding.slots), weight.shape[1]
    empty = weight.new_zeros(rows, 0).float(), weight.new_zeros(0, columns).float()
    lefts, rights = zip(*(empty if s is None else _band(binding, s, rows, columns) for s in binding.slots), strict=True)
    return torch.block_diag(*lefts), torch.cat(rights)


def _padded(pair: Pair, rank: int) -> Pair:
    missing = rank - len(pair[1])
    return F.pad(pair[0], (0, missing)), F.pad(pair[1], (0, 0, 0, missing))


@torch.no_grad()
def export_lora(model: nn.Module, folder: str | os.PathLike[str]) -> None:
    """Writes the adapter and its head as a folder that `peft.PeftModel.from_pretrained` loads.

    It names modules as the installed transformers does, so load it under the same version.
    """
    root, holder, _ = fact_layers(model, "export as LoRA")
    paths = {module: path for path, module in root.named_modules()}
    pairs = {paths[layer]: _pair(vars(layer)["binding"], weight_of(layer)) for layer, _ in holder.classes}
    ranks = {path: len(pair[1]) for path, pair in pairs.items()}
    for path in [path for path in pairs if isinstance(root.get_submodule(path), nn.MultiheadAttention)]:
        # PEFT adapts such a module as a whole, with one rank for both its projections.
        output = pairs.pop(f"{path}.out_proj", None) or _pair(None, root.get_submodule(f"{path}.out_proj").weight)  # type: ignore[arg-type]
        ranks[path] = max(ranks[path], ranks.pop(f"{path}.out_proj", 1))
        pairs[path], pairs[f"{path}.base_layer.out_proj"] = (
            _padded(pairs[path], ranks[path]),
            _padded(output, ranks[path]),
        )

    tensors = {
        f"{path}.lora_{side}.weight": t for path, pair in pairs.items() for side, t in zip("BA", pair, strict=True)
    }
    for name, head in current_heads(root, holder).items():
        tensors |= {f"{holder.head_paths[name]}.{key}": tensor for key, tensor in head.state_dict().items()}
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
        "modules_to_save": list(holder.head_paths.values()) or None,
    }
    with filling(Path(folder).expanduser()) as draft:
        named = {f"base_model.model.{key}": t.to("cpu", copy=True).contiguous() for key, t in tensors.items()}
        save_file(named, draft / "adapter_model.safetensors", {"format": "pt"})
        (draft / "adapter_config.json").write_text(json.dumps(config, indent=2) + "\n")
