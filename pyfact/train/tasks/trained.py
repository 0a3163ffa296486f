"""A saved adapter, back on its backbone."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TypedDict, cast

import torch

from ...checkpoints import format as adapter_format
from ...checkpoints.adapter import install
from ..data.examples import CLASSES, QUESTIONS, RETRIEVAL, TEXT_KINDS, Splits
from ..media.preprocessing import stored_preprocessing
from ..pretrained.backbones import add_drop_path, unshadowed
from ..settings import Settings, make_settings, settings_of
from .blip import LanguageTask
from .classes import classes_of
from .classification import Classification, class_layers, load_classifier, set_input_size
from .questions import Questions
from .retrieval import Retrieval

TEXT_TASKS: dict[str, type[LanguageTask]] = {QUESTIONS: Questions, RETRIEVAL: Retrieval}
_INHERITED = ("frames", "frame_scores", "frame_temperature", "rerank")


class Record(TypedDict):
    """What `finetune` stores with an adapter."""

    task: str
    settings: dict[str, object]
    preprocess: dict


class Trained:
    """An adapter that `save_adapter` wrote outside `finetune` is taken for a classifier's."""

    def __init__(self, folder: str, model: str | None = None) -> None:
        self.folder, self.stored = folder, adapter_format.read(folder)
        is_recorded = self.stored.metadata.keys() >= Record.__required_keys__
        record = cast(Record, self.stored.metadata) if is_recorded else None
        self.kind = record["task"] if record else CLASSES
        self.preprocess = record["preprocess"] if record else None
        try:
            settings = Settings().with_values(record["settings"] if record else {})
        except TypeError as error:
            raise ValueError(f"{folder} has settings that this release does not know; upgrade pyfact") from error
        backbone = settings.model or self.stored.base_model
        if not (model or backbone):
            raise ValueError(f"{folder} does not record its backbone; name it with --model")
        self.settings = replace(settings, model=model or unshadowed(str(backbone)))

    def inherited(self, given: Mapping[str, object]) -> Settings:
        """The settings of a run that starts from this adapter, with those `given` that are not None."""
        fixed = settings_of(self.stored.config) | {"image_size": (self.preprocess or {}).get("size")}
        for name, value in fixed.items():
            if given.get(name) not in (None, value):
                flag = f"--{name.replace('_', '-')}"
                raise ValueError(f"--from keeps the adapter's config and preprocessing, so leave out {flag}")
        usual = {name: getattr(self.settings, name) for name in ("model", *_INHERITED)}
        values = usual | {name: value for name, value in {**given, **fixed}.items() if value is not None}
        return make_settings(cast(str | None, values.pop("preset", None)), **values)

    def task(self, settings: Settings, data: Splits) -> Classification | LanguageTask:
        """The adapted model, for this data. Its head gains any classes of the training data that it lacks."""
        if data.kind in TEXT_KINDS:
            task = TEXT_TASKS[data.kind](settings, data, self.preprocess)
            install(task.model, self.stored, self.folder)
            return task
        model = load_classifier(str(settings.model), self.stored.labels or ["0", "1"])
        preprocess = stored_preprocessing(self.preprocess, model, settings)
        set_input_size(model, preprocess.size)
        add_drop_path(model, settings.drop_path)
        install(model, self.stored, self.folder)
        known = self.stored.labels or [f"LABEL_{index}" for index in range(class_layers(model)[0].out_features)]
        return Classification(model, preprocess, classes_of(data, known) if data.train else known, data)

    def served(self) -> Classification | LanguageTask:
        """For predictions, in fp32."""
        task = self.task(replace(self.settings, drop_path=0.0), Splits(self.kind, self.folder))
        return task.to(torch.accelerator.current_accelerator(check_available=True) or "cpu").eval()
