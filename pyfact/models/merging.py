"""Folding FacT into the weights, one layer at a time."""

import warnings
from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ..config import FacTConfig
from ..nn import quantised
from ..nn.binding import Binding
from ..nn.frozen import stored_weight, weight_of
from ..numerics import sum_dtype
from .holder import Holder, require_holder
from .lifecycle import Model, detach, is_sharded

MERGE_LOSS_TO_WARN_AT = 0.01


def foldable(model: nn.Module, action: str) -> tuple[nn.Module, Holder]:
    """A model whose adapter is a sum of weight updates."""
    root, holder = require_holder(model)
    if not isinstance(holder.config, FacTConfig):
        raise ValueError(f"cannot {action} a UniAdapter: it is non-linear, so it cannot be folded into the weights")
    if is_sharded(root):
        raise ValueError(f"cannot {action} a sharded model: save the adapter, and load it into an unsharded one")
    return root, holder


def _check_writable(root: nn.Module, holder: Holder) -> None:
    owners = Counter(id(parameter) for module in root.modules() for parameter in module._parameters.values())
    remedy = "save the adapter, load it into a plain copy of the backbone, and merge that"
    for path, layer in root.named_modules():
        if layer not in holder.bindings:
            continue
        weight = stored_weight(layer)
        if bits := quantised.bits_of(weight):
            raise ValueError(
                f"cannot merge: {path} is quantised to {bits} bits, whose rounding would lose the update; {remedy}"
            )
        if id(weight) not in owners or (weight.is_meta and "_hf_hook" in vars(layer)):
            raise ValueError(f"cannot merge: the weight of {path} is computed or offloaded; {remedy}")
        if owners[id(weight)] > 1:
            raise ValueError(f"cannot merge: {path} and another layer share one weight, and would both get its update")


def _rounding_loss(weight: Tensor, merged: Tensor, binding: Binding) -> Tensor:
    """The squared norms of what rounding loses, and of the update."""
    exact = binding.merged(weight.float())
    return torch.stack([(merged - exact).square().sum(), (exact - weight).square().sum()]).cpu()


def _rehearse(layers: Sequence[tuple[Tensor, Binding]]) -> None:
    """Does all but the writing, so that whatever can fail or warn does so while the weights are whole."""
    squares = torch.zeros(2)
    for weight, binding in layers:
        merged = binding.merged(weight)
        if not weight.is_meta and not torch.stack(merged.aminmax()).isfinite().all():
            raise ValueError(f"cannot merge: a weight would overflow {weight.dtype}, or holds NaN")
        if weight.dtype != sum_dtype(weight.dtype):
            squares += _rounding_loss(weight, merged, binding)
        weight.mul_(1)  # raises for a weight that cannot be written
    if squares[0] > MERGE_LOSS_TO_WARN_AT**2 * squares[1]:
        warnings.warn(
            f"merging into {layers[0][0].dtype} weights loses {(squares[0] / squares[1]).sqrt():.0%} of the update "
            "to rounding; merge a float32 model, or keep the adapter",
            stacklevel=4,
        )


class _Writer:
    """`finish` may be interrupted anywhere and called again: no weight gets its update twice."""

    def __init__(self, layers: Sequence[tuple[Tensor, Binding]]) -> None:
        self.layers = layers
        self.progress: tuple[int, Tensor | None] = 0, None  # the layer at hand, and its merged weight

    def finish(self) -> None:
        while self.progress[0] < len(self.layers):
            index, merged = self.progress
            weight, binding = self.layers[index]
            if merged is None:
                self.progress = index, binding.merged(weight)
            else:
                weight.copy_(merged)
                self.progress = index + 1, None


@torch.no_grad()
def merge(model: Model) -> Model:
    """Folds FacT into the weights and restores the plain layers. The trained head stays.

    It keeps no copy of the backbone, so writing cannot be undone. If that is interrupted, it is completed.
    """
    root, holder = foldable(model, "merge")
    _check_writable(root, holder)
    layers = [(weight_of(layer), binding) for layer, binding in holder.bindings.items()]
    if not all(parameter.isfinite().all() for parameter in holder.parameters()):
        raise ValueError("cannot merge: the factors hold NaN or infinity, which would destroy the weights")
    _rehearse(layers)
    writer = _Writer(layers)
    try:
        writer.finish()
    finally:
        writer.finish()
        detach(root, holder, keep_head=True)
    return model
