"""Saving a model's adapter, and loading one into a model."""

import copy
import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from ..models import heads as head_tools
from ..models.family import Block, find_blocks
from ..models.holder import Holder, find_holder, require_holder, unwrap
from ..models.lifecycle import Model, blocks_to_adapt, current_heads, detach, is_sharded, make_plan
from . import format as adapter_format
from .format import AdapterError, Stored


def whole(tensor: Tensor) -> Tensor:
    """Gathers a tensor that FSDP has sharded."""
    return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).detach()


def _tensors(holder: Holder, heads: Mapping[str, nn.Module]) -> dict[str, Tensor]:
    return holder.state_dict(keep_vars=True) | head_tools.head_tensors(heads)


def base_name(model: nn.Module) -> str | None:
    for module in model.modules():
        timm_card = getattr(module, "pretrained_cfg", None) or {}
        if name := getattr(module, "name_or_path", None) or timm_card.get("hf_hub_id"):
            return str(name)
    return None


def _base_sample(blocks: Sequence[Block]) -> list[float]:
    """A few frozen weights, to tell apart backbones of the same shape."""
    weights = [whole(block.first_weight) for block in (blocks[0], blocks[-1])]
    return [float(f"{value:.4g}") for weight in weights for value in weight[0, :8].tolist()]


def save_adapter(
    model: nn.Module,
    folder: str | os.PathLike[str],
    *,
    labels: Sequence[str] | None = None,
    metadata: Mapping[str, object] | None = None,
) -> None:
    """Writes the adapter, the head and their description, all or nothing. Other files in the folder stay.

    `labels` are the class names, by default those of the model's config. `metadata` is any JSON of your own.
    With a sharded model, every process must make this call.
    """
    root, holder = require_holder(model)
    if not holder.switch.on:
        raise ValueError("cannot save inside disable_adapter, where the model has its original head")
    heads = current_heads(root, holder)
    live = _tensors(holder, heads)
    tensors = {name: whole(tensor).to("cpu", copy=True).contiguous() for name, tensor in live.items()}
    if broken := [name for name, tensor in tensors.items() if not tensor.isfinite().all()]:
        raise ValueError(f"not saving: {_some(broken)} holds NaN or infinity")
    saved = {id(tensor) for tensor in live.values()}
    if others := [name for name, p in root.named_parameters() if p.requires_grad and id(p) not in saved]:
        warnings.warn(
            f"trainable, but in neither the adapter nor its head, so not saved: {_some(others)}", stacklevel=2
        )
    if labels is not None and len(labels) != head_tools.class_count(heads):
        raise ValueError(f"{len(labels)} labels were given, but the head has {head_tools.class_count(heads)} classes")
    names = (
        head_tools.read_labels(root, holder.head_paths) or holder.labels if labels is None else list(map(str, labels))
    )
    sample = _base_sample(find_blocks(root))
    extra = holder.metadata if metadata is None else dict(metadata)
    sharded = is_sharded(root)
    if not sharded or torch.distributed.get_rank() == 0:
        stored = Stored(holder.config, tensors, holder.families, base_name(root), sample, names, extra)
        adapter_format.write(stored, Path(folder).expanduser())
    if sharded:
        torch.distributed.barrier()


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def _check_tensors(stored: Stored, targets: Mapping[str, Tensor]) -> None:
    if missing := [name for name in targets if name not in stored.tensors]:
        raise ValueError(f"it is missing {_some(missing)}, which this model needs")
    if spare := [name for name in stored.tensors if name not in targets]:
        raise ValueError(f"it holds {_some(spare)}, for which this model has no place")
    for name, target in targets.items():
        tensor = stored.tensors[name]
        if tensor.shape != target.shape:
            raise ValueError(f"{name} has shape {list(tensor.shape)}, but this model needs {list(target.shape)}")
        if tensor.is_floating_point() != target.is_floating_point():
            raise ValueError(f"{name} has dtype {tensor.dtype}, but this model needs {target.dtype}")
        if target.is_meta:
            raise ValueError("the model is on the meta device; load its weights first")
        if tensor.numel() and not torch.stack(tensor.to(target.dtype).aminmax()).isfinite().all():
            raise ValueError(f"{name} holds NaN or infinity")
    if stored.damaged:
        raise ValueError("its tensor file is damaged: the contents do not match their checksum")


def _check_base(stored: Stored, model: nn.Module, blocks: Sequence[Block]) -> None:
    if stored.base_sample is None:
        return
    theirs, ours, name = torch.tensor(stored.base_sample), torch.tensor(_base_sample(blocks)), base_name(model)
    if theirs.shape == ours.shape and (theirs - ours).norm() <= 0.01 * theirs.norm():  # bf16 rounds by up to 0.4%
        return
    if name and stored.base_model and name != stored.base_model:
        raise ValueError(
            f"it was trained on the backbone {stored.base_model}, and this is {name}, whose weights differ; "
            "check_base=False loads it all the same"
        )
    warnings.warn("this backbone's weights differ from those that the adapter was trained on", stacklevel=4)


def install(model: nn.Module, stored: Stored, source: object, check_base: bool = True) -> None:
    """Checks everything first, so that a failure leaves the model as it was."""
    root, old = find_holder(model) or (unwrap(model), None)
    try:
        if old is not None and not old.switch.on:
            raise ValueError("the model is inside disable_adapter")
        blocks = blocks_to_adapt(root)
        families = sorted({block.family.name for block in blocks})
        if stored.families is not None and stored.families != families:
            raise ValueError(
                f"it is for a {'/'.join(stored.families)} backbone ({stored.base_model or 'unnamed'}), "
                f"and this model is a {'/'.join(families)}"
            )
        # With the same config the tensors are filled in place, so optimisers and compiled graphs stay valid.
        plan = None if old is not None and old.config == stored.config else make_plan(root, blocks, stored.config, old)
        holder = plan.holder if plan is not None else old
        assert holder is not None
        shapes = {name: tensor.shape for name, tensor in stored.tensors.items()}
        heads = {name: head_tools.resized(name, head, shapes) for name, head in current_heads(root, holder).items()}
        _check_tensors(stored, _tensors(holder, heads))
        if stored.labels is not None and len(stored.labels) != head_tools.class_count(heads):
            raise ValueError(
                f"it has {len(stored.labels)} labels for a head of {head_tools.class_count(heads)} classes"
            )
        if check_base:
            _check_base(stored, root, blocks)
    except ValueError as error:
        raise AdapterError(f"cannot load {source}: {error}") from error

    if plan is not None:
        if old is not None:
            detach(root, old, keep_head=False)
        plan.attach()
    for head in heads.values():
        head.requires_grad_(True)
    head_tools.install_heads(root, holder.head_paths, heads, stored.labels)
    holder.labels, holder.metadata = stored.labels, copy.deepcopy(stored.metadata)
    with torch.no_grad():
        for name, target in _tensors(holder, heads).items():
            target.copy_(stored.tensors[name]).grad = None


def load_adapter(model: Model, folder: str | os.PathLike[str], *, check_base: bool = True) -> Model:
    """Loads an adapter from a folder or a Hub id, in place of any that the model has.

    The head takes the stored number of classes. On any other mismatch this raises, and the model is as it was.
    `check_base=False` accepts a backbone of the same shape with other weights.
    """
    install(model, adapter_format.read(folder), folder, check_base)
    return model
