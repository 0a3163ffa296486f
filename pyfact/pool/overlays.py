"""An adapter's update of a bare parameter, such as a mixture's experts or its router."""

import torch
from torch import Tensor, nn

from ..nn.overlaid import LowRankSum, Overlaid
from .batch import Batch
from .heads import joined_path, own_tensors
from .rows import Place


class BareParameters:
    """Answers a module that reads its own parameters. Rows go to experts by their values, so adapters do not mix."""

    def __init__(self, module: nn.Module, place: Place) -> None:
        self.module = module
        self.place = place

    def _path(self, name: str, part: str) -> str:
        return joined_path(self.place.path, name, part)

    def tensors_for(self, name: str, changed: LowRankSum) -> dict[str, Tensor]:
        """What an entry holds."""
        parts = {"left": changed.left, "right": changed.right, "excess": changed.excess}
        held = {part: tensor for part, tensor in parts.items() if tensor is not None}
        return {self._path(name, part): t.clone(memory_format=torch.preserve_format) for part, t in held.items()}

    def changes(self, batch: Batch, name: str) -> bool:
        return self._path(name, "left") in batch.changed

    def read(self, batch: Batch, name: str) -> Tensor:
        if not batch.is_uniform:
            self.place.give_up(f"its {name} is a bare parameter, which cannot differ from row to row")
        tensors = batch.entries[0].tensors
        changed = LowRankSum(
            stored=own_tensors(self.module)[name],
            left=tensors[self._path(name, "left")],
            right=tensors[self._path(name, "right")],
            excess=tensors.get(self._path(name, "excess")),
            dropout=0.0,
        )
        return Overlaid.of(changed)
