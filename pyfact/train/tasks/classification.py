"""Classification: one class to a picture, or to a text."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..data.examples import (
    CLASSES,
    MULTI_LABEL,
    TEXT_CLASSES,
    TEXT_LABELS,
    Example,
    Labelled,
    LabelledText,
    Marked,
    labels_of,
)
from ..data.records import ANY_MEDIA, Record
from ..data.tables import Columns
from ..results.scores import Evaluation, score_classes
from .feed import Batch
from .labelling import Labelling, Targets
from .pictures import PictureTask
from .runner import Runner
from .task import Criterion
from .texts import TextLabelling


class _ClassTargets(Targets):
    def __call__(self, examples: Sequence[Labelled]) -> Tensor:
        return torch.tensor([self.index_of[labels_of(example)[0]] for example in examples])


class _OneClass(Labelling[Marked]):
    targets_class = _ClassTargets

    def _counts(self) -> Tensor:
        return self.targets(self.data.train).bincount(minlength=len(self.classes))

    def prior_logits(self) -> Tensor:
        logits = self._counts().clamp(min=1).log()
        return logits - logits.mean()

    def balance(self) -> None:
        """Each class weighs the same in the loss."""
        counts = self._counts()
        self.weights = counts.sum() / (counts.count_nonzero() * counts.clamp(min=1))
        self.criterion = Criterion("balanced_accuracy")

    def loss(self, batch: Batch) -> Tensor:
        # Not divided by the batch's weights, which would differ among the processes.
        return F.cross_entropy(self.logits(batch), batch["labels"], self.weights, reduction="none").mean()

    def from_logits(self, logits: Tensor) -> Tensor:
        return logits.softmax(1)

    def predicted_count(self, probabilities: np.ndarray) -> int:
        return 1

    def likeliest(self, batch: Batch) -> list[tuple[int, float]]:
        """Each example's class and its probability. Those of all classes would take examples times classes."""
        probabilities = self.probabilities(batch)
        return list(zip(probabilities.argmax(1).tolist(), probabilities.max(1).tolist(), strict=True))

    def evaluate(self, runner: Runner[Marked], examples: Sequence[Marked]) -> Evaluation:
        predictions = runner.map(self.likeliest, examples)
        predicted = np.array([choice for choice, _ in predictions])
        evaluation = score_classes(self.classes, self.targets(examples).numpy(), predicted)
        evaluation.wrong = [
            {
                **self.naming(example, index),
                "label": example.label,
                "predicted": self.classes[choice],
                "probability": round(probability, 6),
            }
            for index, (example, (choice, probability)) in enumerate(zip(examples, predictions, strict=True))
            if self.classes[choice] != example.label
        ]
        return evaluation


def _picture(record: Record) -> Example:
    return Example(record.media(), record.label(), record.place)


def _text(record: Record) -> LabelledText:
    return LabelledText(record.prose("text"), record.label(), record.place)


class Classification(PictureTask, _OneClass[Example]):
    kind = CLASSES
    columns = (Columns(kind, deciding="label", beside=ANY_MEDIA, example=_picture),)
    also_continues = (MULTI_LABEL,)


class TextClassification(TextLabelling, _OneClass[LabelledText]):
    kind = TEXT_CLASSES
    columns = (Columns(kind, deciding="label", beside=("text",), example=_text, without=ANY_MEDIA),)
    also_continues = (TEXT_LABELS,)
