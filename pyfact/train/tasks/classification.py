"""Image classification: one class to a picture."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..data.examples import CLASSES, MULTI_LABEL, Example
from ..data.records import ANY_MEDIA, Record
from ..data.tables import Columns
from ..pretrained.classifiers import logits_of
from ..results.scores import Evaluation, score_classes
from .feed import Batch
from .pictures import PictureFeed, PictureTask, file_of
from .runner import Runner
from .task import Criterion


def _example(record: Record) -> Example:
    return Example(record.media(), record.label(), record.place)


class _ClassFeed(PictureFeed):
    def targets(self, examples: Sequence[Example]) -> Tensor:
        return torch.tensor([self.index_of[example.labels[0]] for example in examples])


class Classification(PictureTask):
    kind = CLASSES
    columns = (Columns(kind, deciding="label", beside=ANY_MEDIA, example=_example),)
    also_continues = (MULTI_LABEL,)
    feed_class = _ClassFeed

    def balance(self) -> None:
        """Each class weighs the same in the loss."""
        counts = self.feed.targets(self.data.train).bincount(minlength=len(self.classes))
        self.weights = counts.sum() / (counts.count_nonzero() * counts.clamp(min=1))
        self.criterion = Criterion("balanced_accuracy")

    def loss(self, batch: Batch) -> Tensor:
        logits = logits_of(self.model, batch["pixels"])
        # Not divided by the batch's weights, which would differ among the processes.
        return F.cross_entropy(logits, batch["labels"], self.weights, reduction="none").mean()

    def from_logits(self, logits: Tensor) -> Tensor:
        return logits.softmax(1)

    def predicted_count(self, probabilities: np.ndarray) -> int:
        return 1

    def likeliest(self, batch: Batch) -> list[tuple[int, float]]:
        """Each picture's class and its probability. Those of all classes would take examples times classes."""
        probabilities = self.probabilities(batch)
        return list(zip(probabilities.argmax(1).tolist(), probabilities.max(1).tolist(), strict=True))

    def evaluate(self, runner: Runner[Example], examples: Sequence[Example]) -> Evaluation:
        predictions = runner.map(self.likeliest, examples)
        predicted = np.array([choice for choice, _ in predictions])
        evaluation = score_classes(self.classes, self.feed.targets(examples).numpy(), predicted)
        evaluation.wrong = [
            {
                "file": file_of(example, index),
                "label": example.label,
                "predicted": self.classes[choice],
                "probability": round(probability, 6),
            }
            for index, (example, (choice, probability)) in enumerate(zip(examples, predictions, strict=True))
            if self.classes[choice] != example.label
        ]
        return evaluation
