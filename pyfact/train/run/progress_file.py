"""What a killed run needs to go on: the trainable tensors, the optimiser's state and the history."""

import hashlib
import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.optim import Optimizer

from ...checkpoints.files import replacing, writing_alone
from ...models.state.tensors import whole
from ..results.scores import Metrics


@dataclass
class History:
    records: list[Metrics] = field(default_factory=list)  # one for each finished epoch
    best: list[Tensor] = field(default_factory=list)  # a snapshot after the best of them
    steps: int = 0  # that are done of the next epoch
    summed_loss: float = 0.0  # over those


class DamagedProgress(ValueError):
    pass


def _placed_like(tensor: Tensor, parameter: Tensor) -> Tensor:
    if not tensor.dim():
        return tensor
    tensor = tensor.to(parameter.device)
    return (
        distribute_tensor(tensor, parameter.device_mesh, parameter.placements)
        if isinstance(parameter, DTensor)
        else tensor
    )


def trainable(model: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def _changing(model: nn.Module) -> list[Tensor]:
    """The trainable parameters, and then the statistics of the norms that train."""
    for module in model.modules():
        if hasattr(module, "reshard"):  # evaluation leaves the root's parameters gathered
            module.reshard()  # type: ignore[operator]
    norms = [
        module for module in model.modules() if getattr(module, "track_running_stats", False) and trainable(module)
    ]
    return [*trainable(model), *(buffer for norm in norms for buffer in norm.buffers())]


def snapshot(model: nn.Module) -> list[Tensor]:
    """Every process calls this, since shards must be gathered."""
    return [whole(tensor).to("cpu", copy=True) for tensor in _changing(model)]


@torch.no_grad()
def put_back(model: nn.Module, values: Sequence[Tensor]) -> None:
    for tensor, value in zip(_changing(model), values, strict=True):
        tensor.copy_(_placed_like(value, tensor))


def _pieces(content: object) -> Iterator[bytes]:
    if isinstance(content, Tensor):
        yield f"{content.dtype}{content.shape}".encode()
        yield content.cpu().reshape(-1).view(torch.uint8).numpy().tobytes()
    elif isinstance(content, dict | list | tuple):
        for part in content.items() if isinstance(content, dict) else content:
            yield from _pieces(part)
    else:
        yield repr(content).encode()


def _checksum(content: object) -> str:
    digest = hashlib.sha256()
    for piece in _pieces(content):
        digest.update(piece)
    return digest.hexdigest()


def read_progress(path: Path) -> dict:
    data = io.BytesIO(path.read_bytes())
    try:
        saved = torch.load(data, map_location="cpu", weights_only=True)
        if saved.pop("checksum", None) == _checksum(saved):
            return saved
    except MemoryError:
        raise
    except Exception as error:  # damage can surface as an error of any kind
        raise DamagedProgress(f"{path} is damaged; pass --overwrite to start again") from error
    raise DamagedProgress(f"{path} is damaged, or from another release; pass --overwrite to start again")


@dataclass
class ProgressFile:
    path: Path
    identity: str  # of the settings and the data: another run's progress is never taken up
    resumes: bool = False

    def restore(self, model: nn.Module, optimizer: Optimizer) -> History:
        if not self.resumes:
            return History()
        saved = read_progress(self.path)
        put_back(model, saved["parameters"])
        for parameter, state in zip(trainable(model), saved["optimizer"], strict=True):
            optimizer.state[parameter] = {name: _placed_like(tensor, parameter) for name, tensor in state.items()}
        return History(saved["history"], saved["best"], saved["steps"], saved["summed_loss"])

    def store(self, model: nn.Module, optimizer: Optimizer, history: History, write: bool) -> None:
        """Every process calls this, since shards must be gathered; one writes."""
        saved = {
            "identity": self.identity,
            "history": history.records,
            "best": history.best,
            "steps": history.steps,
            "summed_loss": history.summed_loss,
            "parameters": snapshot(model),
            "optimizer": [{name: whole(t) for name, t in optimizer.state.get(p, {}).items()} for p in trainable(model)],
        }
        if write:
            data = io.BytesIO()  # torch reports a full disk as a position that it did not expect
            torch.save(saved | {"checksum": _checksum(saved)}, data)
            with writing_alone(self.path.parent, self.path.name), replacing(self.path) as draft:
                draft.write_bytes(data.getbuffer())
