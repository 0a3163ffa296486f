"""The plain twin of a pool's model, to which adapters are fitted."""

from collections.abc import Mapping, Sequence

from torch import nn

from ..checkpoints.fitting import Backbone, Fitted
from ..checkpoints.stored import AdapterError, Readable, Stored
from ..compat.bitsandbytes import REPACKS
from ..config import structure_of
from ..models.lifecycle import Fitting
from ..models.state.holder import find_holder
from ..models.state.placement import Placement
from ..weights import bitsandbytes
from .twin import detached_tensors, twin_of


def _check_model(model: nn.Module) -> None:
    if find_holder(model):
        raise ValueError("a pool takes a plain model, and this one has an adapter: call pyfact.remove_adapter first")
    devices = {str(parameter.device) for parameter in model.parameters()}
    if len(devices) > 1 or "meta" in devices:
        raise ValueError(f"a pool needs all the weights on one device, and these are on {', '.join(sorted(devices))}")


class PoolBackbone(Backbone):
    """Binding is half of a load, so the last fitting is used again. Its factors hold only until the next `fit`."""

    def __init__(self, model: nn.Module) -> None:
        _check_model(model)
        super().__init__(twin_of(model, detached_tensors(model)))
        for layer in bitsandbytes.repacking_layers(self.model):
            setattr(layer, REPACKS, False)
        self.last: Fitting | None = None

    def fit(self, readable: Readable, source: object, check_base: bool = True) -> Fitted:
        if isinstance(readable, Stored) and readable.others:
            raise AdapterError(
                f"cannot load {source} into a pool: only {readable.at} of its model was adapted, and more of that "
                "model was saved; a pool takes an adapter that was applied to the whole model"
            )
        return super().fit(readable, source, check_base)

    def fitting_for(self, stored: Stored, placements: Sequence[Placement], heads: Mapping[str, str]) -> Fitting:
        last = self.last
        if last is None or last.holder.layout != (structure_of(stored.config), placements, stored.token_tables, heads):
            last = self.last = super().fitting_for(stored, placements, heads)
        assert stored.config is not None
        last.holder.take_config(stored.config)
        return last
