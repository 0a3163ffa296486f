"""An adapted model as it was at one moment, on the same backbone tensors."""

import copy
import functools
from collections.abc import Collection, Mapping

import torch
from torch import Tensor, nn

from ..compat.accelerate import UNPREPARED_FORWARD
from ..compat.modules import buffer_table, parameter_table, unsaved_buffers
from ..weights import bitsandbytes


def moving_tensors(model: nn.Module) -> dict[str, Tensor]:
    """What training can change: the parameters that train, and running statistics."""
    moving: dict[str, Tensor] = {name: p for name, p in model.named_parameters() if p.requires_grad}
    for name, buffer in model.named_buffers():
        owner, _, attribute = name.rpartition(".")
        if buffer.dim() < 2 and attribute not in unsaved_buffers(model.get_submodule(owner)):
            moving[name] = buffer
    return moving


def _tensors(model: nn.Module) -> dict[str, Tensor]:
    return dict(model.named_parameters()) | dict(model.named_buffers())


def _bitsandbytes_layers(model: nn.Module) -> list[nn.Module]:
    return [layer for layer in model.modules() if any(map(bitsandbytes.holds, layer.parameters(False)))]


def _quantisation_states(model: nn.Module) -> list[object]:
    """They belong to the weight. The first call of an 8-bit layer even moves the weight's scales there."""
    layers = _bitsandbytes_layers(model)
    return [vars(layer)[name] for layer in layers for name in ("quant_state", "state") if name in vars(layer)]


def _take_mode(source: nn.Module, layer: nn.Module, args: object) -> None:
    """On a CPU, an 8-bit layer rounds its input only when it is not training."""
    layer.training = source.training


class Snapshot:
    """`model` is a frozen copy of `source` that owns only what training changes, and the tensors in `private`."""

    def __init__(self, source: nn.Module, private: Collection[Tensor] = ()) -> None:
        self.source = source
        own = set(map(id, (*moving_tensors(source).values(), *private)))
        shared = [tensor for tensor in _tensors(source).values() if id(tensor) not in own]
        memo = {id(part): part for part in (*shared, *_quantisation_states(source))}
        self.model = copy.deepcopy(source, memo).eval()
        for parameter in self.model.parameters():
            parameter.requires_grad_(False).grad = None
        for module in self.model.modules():
            if isinstance(module, nn.Dropout):
                module.p = 0.0
        for layer, original in zip(_bitsandbytes_layers(self.model), _bitsandbytes_layers(source), strict=True):
            layer.register_forward_pre_hook(functools.partial(_take_mode, original))
        # An earlier trainer's wrapper may have closed over the source, and would run that.
        for name in ("forward", UNPREPARED_FORWARD):
            vars(self.model).pop(name, None)

    def state(self) -> dict[str, Tensor]:
        own = _tensors(self.model)
        return {name: own[name].detach().to("cpu", copy=True).contiguous() for name in moving_tensors(self.source)}

    @torch.no_grad()
    def take(self, values: Mapping[str, Tensor]) -> bool:
        """Says whether that changed anything. The source is never written to."""
        own = _tensors(self.model)
        for name, value in values.items():
            if name not in own or own[name].shape != value.shape:
                raise ValueError(
                    f"the reference model has no {name} of shape {list(value.shape)}: give the model its adapter and "
                    "its final sizes before making the trainer, and resume with those of the checkpoint"
                )
        shared = set(map(id, _tensors(self.source).values()))
        changed = False
        for name, value in values.items():
            target = self._unshare(own[name]) if id(own[name]) in shared else own[name]
            changed |= not torch.equal(target, value.to(target))
            target.copy_(value)
        return changed

    def _unshare(self, shared: Tensor) -> Tensor:
        own = copy.deepcopy(shared).requires_grad_(False)
        for module in self.model.modules():
            for name, tensor in (parameter_table(module) | buffer_table(module)).items():
                if tensor is shared:
                    setattr(module, name, own)
        return own
