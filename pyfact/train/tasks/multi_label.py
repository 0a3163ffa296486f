"""Image classification with any number of labels to a picture."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..data.examples import CLASSES, MULTI_LABEL, Example
from ..data.records import ANY_MEDIA, Record
from ..data.tables import Columns
from ..pretrained.classifiers import logits_of
from ..results.scores import THRESHOLD, Evaluation, score_labels
from .feed import Batch
from .pictures import PictureFeed, PictureTask, file_of
from .runner import Runner
from .task import Criterion


def _example(record: Record) -> Example:
    return Example(record.media(), record.labels(), record.place)


class _LabelFeed(PictureFeed):
    def targets(self, examples: Sequence[Example]) -> Tensor:
        targets = torch.zeros(len(examples), len(self.index_of))
        for row, example in zip(targets, examples, strict=True):
            row[[self.index_of[name] for name in example.labels]] = 1
        return targets


class MultiLabel(PictureTask):
    kind = MULTI_LABEL
    columns = (Columns(kind, deciding="labels", beside=ANY_MEDIA, example=_example),)
    also_scores = (CLASSES,)
    also_continues = (CLASSES,)
    criterion = Criterion("mean_average_precision")
    problem_type = "multi_label_classification"
    feed_class = _LabelFeed

    def balance(self) -> None:
        """Each label's presence and its absence weigh the same in the loss."""
        counts = Counter(name for example in self.data.train for name in example.labels)
        present = torch.tensor([counts[name] for name in self.classes])
        self.weights = (len(self.data.train) - present).clamp(min=1) / present.clamp(min=1)

    def loss(self, batch: Batch) -> Tensor:
        logits = logits_of(self.model, batch["pixels"])
        return F.binary_cross_entropy_with_logits(logits.float(), batch["labels"], pos_weight=self.weights)

    def from_logits(self, logits: Tensor) -> Tensor:
        return logits.sigmoid()

    def predicted_count(self, probabilities: np.ndarray) -> int:
        return int((probabilities >= THRESHOLD).sum())

    def evaluate(self, runner: Runner[Example], examples: Sequence[Example]) -> Evaluation:
        probabilities = np.stack(runner.map(self.probabilities, examples))
        evaluation = score_labels(self.classes, self.feed.targets(examples).bool().numpy(), probabilities)
        evaluation.wrong = [
            {"file": file_of(example, index), "labels": list(example.labels), "predicted": list(predicted)}
            for index, (example, predicted) in enumerate(zip(examples, map(self.ranked, probabilities), strict=True))
            if set(predicted) != set(example.labels)
        ]
        return evaluation
