"""A saved adapter, and what `finetune` recorded with it."""

from dataclasses import replace
from typing import Any

from torch import nn

from ...checkpoints import format as adapter_format
from ...checkpoints.loading import install
from ...config import Config
from ..data.examples import CLASSES, MULTI_LABEL
from ..pretrained.backbones import unshadowed
from ..settings import Settings

_KIND_OF_PROBLEM = {"multi_label_classification": MULTI_LABEL, "regression": "regression"}


def _record_in(metadata: dict[str, object]) -> dict[str, Any]:
    """Empty for metadata of a user's own."""
    is_ours = metadata.keys() >= {"task", "settings"} and not metadata.keys().isdisjoint(("trained_on", "preprocess"))
    return metadata if is_ours else {}


class Trained:
    """An adapter that `save_adapter` wrote outside `finetune` has no record, and is taken for a classifier's."""

    def __init__(self, folder: str, model: str | None = None) -> None:
        self.folder = folder
        self.stored = adapter_format.read(folder)
        self.record = _record_in(self.stored.metadata)
        self.kind: str = self.record.get("task") or _KIND_OF_PROBLEM.get(self.stored.problem_type or "", CLASSES)
        try:
            settings = Settings().with_values(self.record.get("settings", {}))
        except TypeError as error:
            raise ValueError(f"{folder} has settings that this release does not know; upgrade pyfact") from error
        backbone = settings.model or self.stored.base_model
        if not (model or backbone):
            raise ValueError(f"{folder} does not record its backbone; name it with --model")
        self.settings = replace(settings, model=model or unshadowed(str(backbone)))

    @property
    def config(self) -> Config:
        """That of the first module that it adapts."""
        configs = [part.config for part in (self.stored, *self.stored.others) if part.config is not None]
        if not configs:
            raise ValueError(f"{self.folder} adapts no module")
        return configs[0]

    def install(self, model: nn.Module) -> None:
        install(model, self.stored, self.folder)
