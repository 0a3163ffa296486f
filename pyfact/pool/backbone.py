"""The plain twin of a pool's model, to which adapters are fitted."""

import copy

from torch import Tensor, nn

from ..checkpoints.fitting import Backbone
from ..checkpoints.format import Stored
from ..models import heads as head_tools
from ..models.family import RULES, Block
from ..models.head_search import find_heads
from ..models.holder import find_holder
from ..models.lifecycle import Plan, blocks_to_adapt
from ..nn import quantised
from .twin import detached_tensors, twin_of


def _check_model(model: nn.Module) -> None:
    if find_holder(model):
        raise ValueError("a pool takes a plain model, and this one has an adapter: call pyfact.remove_adapter first")
    devices = {str(parameter.device) for parameter in model.parameters()}
    if len(devices) > 1 or "meta" in devices:
        raise ValueError(f"a pool needs all the weights on one device, and these are on {', '.join(sorted(devices))}")


def _trained_in_place(model: nn.Module) -> list[Tensor]:
    """The head's tensors, which `apply` and `load_adapter` on the same model would overwrite."""
    heads = head_tools.heads_at(model, find_heads(model, blocks_to_adapt(model), None, RULES))
    dense = {name: head for name, head in heads.items() if not head_tools.quantised_layers(head)}
    return list(head_tools.head_tensors(dense).values())


class PoolBackbone(Backbone):
    """Planning is half of a load, so the last plan is used again. Its factors hold only until the next `fit`."""

    def __init__(self, model: nn.Module) -> None:
        _check_model(model)
        private = {id(tensor): copy.deepcopy(tensor) for tensor in _trained_in_place(model)}
        super().__init__(twin_of(model, detached_tensors(model) | private))
        for layer in quantised.repacking_layers(self.model):
            setattr(layer, quantised.REPACKS, False)
        self.last: Plan | None = None

    def plan_for(self, stored: Stored, blocks: list[Block]) -> Plan:
        last = self.last
        if last is None or (last.holder.config, last.holder.coverage) != (stored.config, stored.coverage):
            last = self.last = super().plan_for(stored, blocks)
        return last
