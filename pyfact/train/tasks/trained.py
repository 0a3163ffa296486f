"""A saved adapter, and what `finetune` recorded with it."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from ...checkpoints import format as adapter_format
from ...checkpoints.loading import install
from ...checkpoints.stored import Stored
from ...config import Config
from ..data.examples import CLASSES, LANGUAGE, MULTI_LABEL, TEXT_CLASSES, TEXT_LABELS
from ..pretrained.backbones import unshadowed
from ..settings import Settings


def _kind_of(stored: Stored) -> str:
    """By the class of the model that it was saved from."""
    architecture = stored.architecture or ""
    if architecture.endswith(("ForCausalLM", "LMHeadModel")):
        return LANGUAGE
    if stored.problem_type == "regression":
        return "regression"
    one, several = (
        (TEXT_CLASSES, TEXT_LABELS) if "ForSequenceClassification" in architecture else (CLASSES, MULTI_LABEL)
    )
    return several if stored.problem_type == "multi_label_classification" else one


def _record_in(metadata: dict[str, object]) -> dict[str, Any]:
    """Empty for metadata of a user's own."""
    is_ours = metadata.keys() >= {"task", "settings"} and not metadata.keys().isdisjoint(("trained_on", "preprocess"))
    return metadata if is_ours else {}


class Trained:
    """An adapter that `save_adapter` wrote outside `finetune` has no record."""

    def __init__(self, folder: str, model: str | None = None) -> None:
        self.folder = folder
        self.stored = adapter_format.read(folder)
        self.record = _record_in(self.stored.metadata)
        self.kind: str = self.record.get("task") or _kind_of(self.stored)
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

    @property
    def tokenizer(self) -> str | None:
        """Its folder, if that is not the backbone's. A trainer saves its own, with any new tokens, by the adapter."""
        folder = Path(self.folder).expanduser()
        if self.record or not (folder / "tokenizer_config.json").exists():
            return self.record.get("tokenizer")
        return str(folder.resolve())

    def install(self, model: nn.Module) -> None:
        install(model, self.stored, self.folder)
