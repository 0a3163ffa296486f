"""Folding FacT into the weights, one layer at a time."""

import functools
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..compat.accelerate import DEVICE_HOOK
from ..compat.modules import parameter_table
from ..compat.torch import shares_storage
from ..nn.binding import Binding
from ..nn.factors import tensor_of
from ..nn.frozen import FrozenWeight, is_conv1d, weight_of
from ..nn.overlays import Overlay
from ..numerics import round_at_random, sum_dtype
from ..weights import bits_of
from .lifecycle import Model, detach
from .methods import method_of
from .state.holder import Holder, require_holders
from .state.tensors import is_sharded


def _why_not_foldable(root: nn.Module, holder: Holder, action: str) -> str | None:
    if reason := method_of(holder.config).why_not_foldable:
        return f"cannot {action} {reason}"
    if is_sharded(root):
        return f"cannot {action} a sharded model: save the adapter, and load it into an unsharded one"
    return None


def foldable(model: nn.Module, action: str) -> dict[str, tuple[nn.Module, Holder]]:
    """The adapted modules of a model whose adapters are sums of weight updates."""
    adapted = require_holders(model)
    for root, holder in adapted.values():
        if reason := _why_not_foldable(root, holder, action):
            raise ValueError(reason)
    return adapted


class Change(NamedTuple):
    """What a merge does to one of the model's parameters."""

    modules: list[nn.Module]  # all that hold it and get this very change
    name: str
    by: Binding | Overlay

    @property
    def stored(self) -> Tensor:
        return tensor_of(self.modules[0], self.name)

    @torch.no_grad()
    def merged(self, seed: int) -> Tensor:
        """In the parameter's own layout and dtype."""
        if isinstance(self.by, Overlay):
            merged = self.by.merged(self.stored, seed)
        else:
            weight = weight_of(self.modules[0])
            merged = round_at_random(self.by.merged(weight.to(sum_dtype(weight.dtype))), weight.dtype, seed)
            merged = merged.T.contiguous() if is_conv1d(self.modules[0]) else merged
        if not merged.is_meta and not torch.stack(merged.aminmax()).isfinite().all():
            raise ValueError(f"cannot merge: a weight would overflow {merged.dtype}, or holds NaN")
        return merged


def changes_of(holder: Holder) -> list[Change]:
    changes = [Change([layer], FrozenWeight(layer).weight_name, binding) for layer, binding in holder.bindings.items()]
    tied: dict[tuple[object, ...], Change] = {}
    for overlay in holder.overlays:
        key = id(overlay.stored), *overlay.owners
        tied.setdefault(key, Change([], overlay.name, overlay)).modules.append(overlay.module)
    return [*changes, *tied.values()]


def why_not_mergeable(root: nn.Module, holder: Holder) -> str | None:
    if reason := _why_not_foldable(root, holder, "merge"):
        return reason
    owners = Counter(id(parameter) for module in root.modules() for parameter in parameter_table(module).values())
    paths = {module: path for path, module in root.named_modules()}
    remedy = "save the adapter, load it into a plain copy of the backbone, and merge that"
    for change in changes_of(holder):
        layer = change.modules[0]
        if layer not in paths:
            continue
        path, weight = paths[layer], change.stored
        if bits := bits_of(weight):
            return f"cannot merge: {path} is quantised to {bits} bits, whose rounding would lose the update; {remedy}"
        if id(weight) not in owners or (weight.is_meta and DEVICE_HOOK in vars(layer)):
            return f"cannot merge: the weight of {path} is computed or offloaded; {remedy}"
        if owners[id(weight)] > len(change.modules):
            return f"cannot merge: {path} and another layer share one weight, and would both get its update"
    return None


def _write(weight: Tensor, merged: Tensor) -> None:
    """A pool, or whoever else reads the old storage, keeps it."""
    if shares_storage(weight):
        weight.data = merged
    else:
        weight.copy_(merged)


class _Writer:
    """`finish` may be interrupted anywhere and called again: no weight gets its update twice."""

    def __init__(self, changes: Sequence[Change]) -> None:
        self.changes = changes
        self.progress: tuple[int, Tensor | None] = 0, None  # the change at hand, and its merged weight

    def rehearse(self) -> None:
        """Does all but the writing, so that whatever can fail does so while the weights are whole."""
        for index, change in enumerate(self.changes):
            change.merged(index)
            if change.stored.is_inference() and not torch.is_inference_mode_enabled():
                raise RuntimeError("cannot merge: the weights were made in inference mode, and cannot be written")

    def finish(self) -> None:
        while self.progress[0] < len(self.changes):
            index, merged = self.progress
            if merged is None:
                self.progress = index, self.changes[index].merged(index)
            else:
                _write(self.changes[index].stored, merged)
                self.progress = index + 1, None


@torch.no_grad()
def merge(model: Model) -> Model:
    """Folds FacT into the weights and restores the plain layers. The trained head stays.

    It keeps no copy of the backbone, so writing cannot be undone. If that is interrupted, it is completed.
    """
    adapted = list(require_holders(model).values())
    for root, holder in adapted:
        if reason := why_not_mergeable(root, holder):
            raise ValueError(reason)
        if not holder.switch.on:
            raise ValueError("cannot merge inside disable_adapter, where the model has its original head")
        if not all(parameter.is_meta or parameter.isfinite().all() for parameter in holder.parameters()):
            raise ValueError("cannot merge: the factors hold NaN or infinity, which would destroy the weights")
    writer = _Writer([change for _, holder in adapted for change in changes_of(holder)])
    writer.rehearse()
    try:
        writer.finish()
    finally:
        writer.finish()
        for root, holder in adapted:
            detach(root, holder, keep_trained=functools.partial(round_at_random, seed=0))
    return model
