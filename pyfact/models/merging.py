"""Folding FacT into the weights, one layer at a time."""

import functools
from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ..compat.accelerate import DEVICE_HOOK
from ..compat.modules import parameter_table
from ..compat.torch import shares_storage
from ..nn.binding import Binding
from ..nn.frozen import is_conv1d, stored_weight, weight_of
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


def why_not_mergeable(root: nn.Module, holder: Holder) -> str | None:
    if reason := _why_not_foldable(root, holder, "merge"):
        return reason
    owners = Counter(id(parameter) for module in root.modules() for parameter in parameter_table(module).values())
    remedy = "save the adapter, load it into a plain copy of the backbone, and merge that"
    for path, layer in root.named_modules():
        if layer not in holder.bindings:
            continue
        weight = stored_weight(layer)
        if bits := bits_of(weight):
            return f"cannot merge: {path} is quantised to {bits} bits, whose rounding would lose the update; {remedy}"
        if id(weight) not in owners or (weight.is_meta and DEVICE_HOOK in vars(layer)):
            return f"cannot merge: the weight of {path} is computed or offloaded; {remedy}"
        if owners[id(weight)] > 1:
            return f"cannot merge: {path} and another layer share one weight, and would both get its update"
    return None


@torch.no_grad()
def merged_weight(layer: nn.Module, binding: Binding, seed: int) -> Tensor:
    """In the layout and dtype of the layer's own weight."""
    weight = weight_of(layer)
    merged = round_at_random(binding.merged(weight.to(sum_dtype(weight.dtype))), weight.dtype, seed)
    if not weight.is_meta and not torch.stack(merged.aminmax()).isfinite().all():
        raise ValueError(f"cannot merge: a weight would overflow {weight.dtype}, or holds NaN")
    return merged.T.contiguous() if is_conv1d(layer) else merged


def _write(weight: Tensor, merged: Tensor) -> None:
    """A pool, or whoever else reads the old storage, keeps it."""
    if shares_storage(weight):
        weight.data = merged
    else:
        weight.copy_(merged)


class _Writer:
    """`finish` may be interrupted anywhere and called again: no weight gets its update twice."""

    def __init__(self, layers: Sequence[tuple[nn.Module, Binding]]) -> None:
        self.layers = layers
        self.progress: tuple[int, Tensor | None] = 0, None  # the layer at hand, and its merged weight

    def rehearse(self) -> None:
        """Does all but the writing, so that whatever can fail does so while the weights are whole."""
        for index, (layer, binding) in enumerate(self.layers):
            merged_weight(layer, binding, index)
            if stored_weight(layer).is_inference() and not torch.is_inference_mode_enabled():
                raise RuntimeError("cannot merge: the weights were made in inference mode, and cannot be written")

    def finish(self) -> None:
        while self.progress[0] < len(self.layers):
            index, merged = self.progress
            layer, binding = self.layers[index]
            if merged is None:
                self.progress = index, merged_weight(layer, binding, index)
            else:
                _write(stored_weight(layer), merged)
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
    writer = _Writer([bound for _, holder in adapted for bound in holder.bindings.items()])
    writer.rehearse()
    try:
        writer.finish()
    finally:
        writer.finish()
        for root, holder in adapted:
            detach(root, holder, keep_trained=functools.partial(round_at_random, seed=0))
    return model
