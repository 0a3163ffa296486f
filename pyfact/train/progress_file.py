"""What a killed run needs to go on: the trainable tensors, the optimiser's state and the history."""

import pickle
from dataclasses import dataclass
from pathlib import Path
from typing import TypedDict, cast

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.optim import Optimizer

from ..checkpoints.adapter import whole
from ..checkpoints.files import replacing


def _placed_like(tensor: Tensor, parameter: Tensor) -> Tensor:
    if not tensor.dim():
        return tensor
    tensor = tensor.to(parameter.device)
    return (
        distribute_tensor(tensor, parameter.device_mesh, parameter.placements)
        if isinstance(parameter, DTensor)
        else tensor
    )


def _trainable(model: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


class _Saved(TypedDict):
    identity: str
    history: list[dict[str, float]]
    parameters: list[Tensor]
    optimizer: list[dict[str, Tensor]]


@dataclass
class ProgressFile:
    path: Path
    identity: str  # of the settings and the data: another run's progress is never taken up

    def _read(self) -> _Saved | None:
        try:
            saved = torch.load(self.path, map_location="cpu", weights_only=True)
        except (OSError, RuntimeError, EOFError, LookupError, pickle.UnpicklingError):
            return None
        return cast(_Saved, saved) if isinstance(saved, dict) and saved.get("identity") == self.identity else None

    def resumable(self) -> bool:
        return self._read() is not None

    @torch.no_grad()
    def restore(self, model: nn.Module, optimizer: Optimizer) -> list[dict[str, float]]:
        saved = self._read()
        if saved is None:
            return []
        for parameter, value, state in zip(_trainable(model), saved["parameters"], saved["optimizer"], strict=True):
            parameter.copy_(_placed_like(value, parameter))
            optimizer.state[parameter] = {name: _placed_like(tensor, parameter) for name, tensor in state.items()}
        return saved["history"]

    def store(self, model: nn.Module, optimizer: Optimizer, history: list[dict[str, float]], write: bool) -> None:
        """Every process calls this, since shards must be gathered; one writes."""
        for module in model.modules():
            if hasattr(module, "reshard"):  # evaluation leaves the root's parameters gathered
                module.reshard()  # type: ignore[operator]
        parameters = _trainable(model)
        saved: _Saved = {
            "identity": self.identity,
            "history": history,
            "parameters": [whole(parameter) for parameter in parameters],
            "optimizer": [{name: whole(t) for name, t in optimizer.state.get(p, {}).items()} for p in parameters],
        }
        if write:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(self.path) as draft:
                torch.save(saved, draft)
