"""A stored adapter checked against a backbone and made to fit it. Nothing here changes the model."""

import copy
import functools
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ..models import heads as head_tools
from ..models.family import Block
from ..models.fingerprint import QUANTISED_TOLERANCE, Fingerprint, fingerprint_of
from ..models.heads import Head
from ..models.holder import find_holder
from ..models.lifecycle import Plan, blocks_to_adapt, check_unadapted, make_plan
from ..nn import quantised
from ..nn.frozen import stored_weight, weight_of
from .format import AdapterError, Stored
from .peft_folder import PeftFolder


def some(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def base_name(model: nn.Module) -> str | None:
    for module in model.modules():
        timm_card = getattr(module, "pretrained_cfg", None) or {}
        if name := getattr(module, "name_or_path", None) or timm_card.get("hf_hub_id"):
            return str(name)
    return None


def _check_tensors(stored: Stored, targets: Mapping[str, Tensor]) -> None:
    if missing := [name for name in targets if name not in stored.tensors]:
        raise ValueError(f"it is missing {some(missing)}, which this model needs")
    if spare := [name for name in stored.tensors if name not in targets]:
        raise ValueError(f"it holds {some(spare)}, for which this model has no place")
    for name, target in targets.items():
        tensor = stored.tensors[name]
        if tensor.shape != target.shape:
            raise ValueError(f"{name} has shape {list(tensor.shape)}, but this model needs {list(target.shape)}")
        if tensor.is_floating_point() != target.is_floating_point():
            raise ValueError(f"{name} has dtype {tensor.dtype}, but this model needs {target.dtype}")
        if target.is_meta:
            raise ValueError("the model is on the meta device, or offloaded; load its weights first, and offload last")
        if not tensor.to(target.dtype).isfinite().all():
            raise ValueError(f"{name} holds NaN or infinity")
    if stored.damaged:
        raise ValueError("its tensor file is damaged: the contents do not match their checksum")


def _fits_version_1_sample(sample: Sequence[float], blocks: Sequence[Block]) -> bool:
    layers = blocks[0].first_layer, blocks[-1].first_layer
    if any(stored_weight(layer).is_meta for layer in layers):
        return True
    theirs, ours = torch.tensor(sample), torch.cat([weight_of(layer)[0, :8].float().cpu() for layer in layers])
    bits = quantised.bits_of(stored_weight(layers[0]))
    tolerance = 0.01 if bits is None else QUANTISED_TOLERANCE[bits]  # bf16 rounds by up to 0.4%
    return theirs.shape == ours.shape and bool((theirs - ours).norm() <= tolerance * theirs.norm())


@dataclass
class Fitted:
    """The plan's holder has the stored values, and is not attached."""

    plan: Plan
    heads: dict[str, Head]  # private copies with the stored values, by path
    labels: list[str] | None

    @property
    def heads_by_name(self) -> dict[str, Head]:
        return {name: self.heads[path] for name, path in self.plan.holder.head_paths.items()}


class Backbone:
    """It finds the blocks and the fingerprint once, for any number of adapters."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.blocks = functools.cache(self._blocks)
        self.fingerprint = functools.cache(self._fingerprint)

    def _blocks(self, rules: int) -> list[Block]:
        blocks = blocks_to_adapt(self.model, rules)
        if find_holder(self.model) is None:
            check_unadapted(self.model, blocks)
        return blocks

    def _fingerprint(self, rules: int) -> Fingerprint:
        return fingerprint_of(self.model, self.blocks(rules))

    def _check_base(self, stored: Stored) -> None:
        rules, holder = stored.coverage.rules, (find_holder(self.model) or (None, None))[1]
        if stored.fingerprint is not None:
            # The head of an adapter that is about to go is no part of the backbone.
            heads = head_tools.heads_at(self.model, holder.head_paths if holder else {})
            ours = self.fingerprint(rules).without(set(map(id, head_tools.head_tensors(heads).values())))
            differing = ours.differences(stored.fingerprint)
            where = f" in {some(list(dict.fromkeys(source.path for source in differing)))}"
            in_blocks, differs = any(source.is_in_block for source in differing), bool(differing)
        else:
            sample, where = stored.base_sample, ""
            in_blocks = differs = sample is not None and not _fits_version_1_sample(sample, self.blocks(rules))
        name = base_name(self.model) if in_blocks else None
        if name and stored.base_model and name != stored.base_model:
            raise ValueError(
                f"it was trained on the backbone {stored.base_model}, and this is {name}, whose weights differ{where}; "
                "check_base=False loads it all the same"
            )
        if differs:
            warnings.warn(
                f"this backbone's weights differ from those that the adapter was trained on{where}", stacklevel=6
            )

    def plan_for(self, stored: Stored, blocks: list[Block]) -> Plan:
        return make_plan(self.model, blocks, stored.config, stored.coverage)

    def _fit(self, stored: Stored, check_base: bool) -> Fitted:
        blocks = self.blocks(stored.coverage.rules)
        families = sorted({block.family.name for block in blocks})
        if stored.families is not None and {*stored.families, "transformer"} != {*families, "transformer"}:
            raise ValueError(
                f"it is for a {'/'.join(stored.families)} backbone ({stored.base_model or 'unnamed'}), "
                f"and this model is a {'/'.join(families)}"
            )
        plan = self.plan_for(stored, blocks)
        holder = plan.holder
        heads = {
            name: head_tools.trainable_copy(head)
            for name, head in head_tools.heads_at(self.model, holder.head_paths).items()
        }
        head_tools.resize(heads, {name: tensor.shape for name, tensor in stored.tensors.items()})
        targets = holder.state_dict(keep_vars=True) | head_tools.head_tensors(heads)
        _check_tensors(stored, targets)
        if stored.labels is not None and len(stored.labels) not in head_tools.label_counts(heads):
            raise ValueError(
                f"it has {len(stored.labels)} labels for a head of {head_tools.class_count(heads)} classes"
            )
        if check_base:
            self._check_base(stored)
        with torch.no_grad():
            for name, target in targets.items():
                target.copy_(stored.tensors[name])
        holder.labels, holder.metadata = stored.labels, copy.deepcopy(stored.metadata)
        return Fitted(plan, {holder.head_paths[name]: head for name, head in heads.items()}, stored.labels)

    def fit(self, stored: Stored | PeftFolder, source: object, check_base: bool = True) -> Fitted:
        try:
            if isinstance(stored, PeftFolder):
                stored = stored.as_stored(self.model, self.blocks(stored.rules))
            return self._fit(stored, check_base)
        except ValueError as error:
            raise AdapterError(f"cannot load {source}: {error}") from error
