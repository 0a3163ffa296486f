"""A finished run's folder, back as a model: for predictions and for export."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypedDict, cast

import torch
import transformers
from accelerate.utils import send_to_device
from matplotlib.figure import Figure

from .. import checks
from ..checkpoints import format as adapter_format
from ..checkpoints.adapter import install
from ..checkpoints.files import filling
from ..checkpoints.lora import export_lora
from ..models.merging import fact_layers, merge
from .backbones import preprocess_for
from .classification import load_classifier, logits_of
from .images import Preprocess
from .language import TASKS, LanguageTask, Questions, Retrieval
from .rows import Row
from .settings import Settings

_BATCH = 32


class _Record(TypedDict, total=False):
    """What `finetune` stores with an adapter."""

    task: str
    settings: dict[str, object]
    preprocess: dict


class Trained:
    """An adapter on its backbone. One that `save_adapter` wrote outside `finetune` is taken for a classifier's."""

    def __init__(self, folder: str, model: str | None = None) -> None:
        stored = adapter_format.read(folder)
        record = cast(_Record, stored.metadata if "preprocess" in stored.metadata else {})
        self.kind = record.get("task", "classification")
        settings = Settings().with_values(record.get("settings", {}))
        settings = replace(settings, model=model or settings.model or stored.base_model)
        if settings.model is None:
            raise ValueError(f"{folder} does not record its backbone; name it with --model")
        preprocess = Preprocess(**record["preprocess"]) if record else None
        self.device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
        self.task: LanguageTask | None = None
        if self.kind == "classification":
            self.model = load_classifier(settings.model, stored.labels or ["0", "1"])
        else:
            self.task = TASKS[self.kind](settings, [], [], preprocess).eval()
            self.model = self.task.model
        self.preprocess = preprocess or preprocess_for(self.model, settings)
        install(self.model, stored, folder)
        self.model.to(self.device).eval()

    @torch.no_grad()
    def classify(self, files: Sequence[Path]) -> Iterator[tuple[Path, str, float]]:
        for start in range(0, len(files), _BATCH):
            some = files[start : start + _BATCH]
            pixels = torch.stack([self.preprocess(file) for file in some]).to(self.device)
            probabilities, indices = logits_of(self.model, pixels).softmax(1).max(1)
            for file, index, probability in zip(some, indices.tolist(), probabilities.tolist(), strict=True):
                yield file, self.model.config.id2label[index], probability

    @torch.no_grad()
    def read(self, media: Path, texts: Sequence[str]) -> list[tuple[str, list[float]]]:
        """For each text: its answer, or the probability that it matches; and the frame weights."""
        assert isinstance(self.task, Questions | Retrieval)
        rows = [Row(media, text) for text in texts]
        self.task.check_lengths(rows)
        if isinstance(self.task, Questions):
            return self.task.answer(send_to_device(self.task.collate(rows), self.device))
        inputs = send_to_device((self.task.collate(rows[:1]), self.task.tokenize(texts)), self.device)
        probabilities, weights = self.task.match(*inputs)
        return [(f"{p:.4f}", w) for p, w in zip(probabilities.tolist(), weights.tolist(), strict=True)]

    def draw(self, readings: Sequence[tuple[Path, str, str, list[float]]], file: Path) -> None:
        """One row of frames for each (media, text, result, weights)."""
        assert self.task is not None
        columns = max(len(weights) for *_, weights in readings)
        figure = Figure(figsize=(max(5, 1.6 * columns), 2.2 * len(readings)), layout="constrained")
        for row, (media, text, result, weights) in zip(
            figure.subfigures(len(readings), squeeze=False)[:, 0], readings, strict=True
        ):
            row.suptitle(f"{text}  →  {result}", parse_math=False)
            panels = row.subplots(1, columns, squeeze=False)[0]
            for panel in panels:
                panel.set_axis_off()
            for panel, frame, weight in zip(panels, self.task.frames_of(Row(media, text)), weights, strict=False):
                panel.imshow(frame)
                panel.set_title(f"{weight:.3f}", fontweight="bold" if weight == max(weights) else "normal")
        file.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(file, dpi=110)

    def export(self, target: str, out: Path) -> None:
        checks.check_choice("--to", target, ("merged", "lora"))
        fact_layers(self.model, "export")
        with filling(out) as draft:
            if target == "lora":
                export_lora(self.model, draft)
                self.model.config.save_pretrained(draft)  # for the labels
            else:
                merge(self.model).save_pretrained(draft)
            size, mean, std = self.preprocess.size, list(self.preprocess.mean), list(self.preprocess.std)
            processor = transformers.ViTImageProcessor if self.task is None else transformers.BlipImageProcessor
            processor(size={"height": size, "width": size}, resample=3, image_mean=mean, image_std=std).save_pretrained(
                draft
            )
            if self.task is not None:
                self.task.tokenizer.save_pretrained(draft)
