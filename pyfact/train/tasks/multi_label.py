"""Classification with any number of labels to a picture, or to a text."""

from collections import Counter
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
from ..results.scores import THRESHOLD, Evaluation, score_labels
from .feed import Batch
from .labelling import Labelling, Targets
from .pictures import PictureTask
from .runner import Runner
from .task import Criterion
from .texts import TextLabelling


class _LabelTargets(Targets):
    def __call__(self, examples: Sequence[Labelled]) -> Tensor:
        targets = torch.zeros(len(examples), len(self.index_of))
        for row, example in zip(targets, examples, strict=True):
            row[[self.index_of[name] for name in labels_of(example)]] = 1
        return targets


class _SeveralLabels(Labelling[Marked]):
    criterion = Criterion("mean_average_precision")
    problem_type = "multi_label_classification"
    targets_class = _LabelTargets

    def _odds_against(self) -> Tensor:
        counts = Counter(name for example in self.data.train for name in labels_of(example))
        present = torch.tensor([counts[name] for name in self.classes])
        return (len(self.data.train) - present).clamp(min=1) / present.clamp(min=1)

    def prior_logits(self) -> Tensor:
        return -self._odds_against().log()

    def balance(self) -> None:
        """Each label's presence and its absence weigh the same in the loss."""
        self.weights = self._odds_against()

    def loss(self, batch: Batch) -> Tensor:
        logits = self.logits(batch)
        return F.binary_cross_entropy_with_logits(logits.float(), batch["labels"], pos_weight=self.weights)

    def from_logits(self, logits: Tensor) -> Tensor:
        return logits.sigmoid()

    def predicted_count(self, probabilities: np.ndarray) -> int:
        return int((probabilities >= THRESHOLD).sum())

    def evaluate(self, runner: Runner[Marked], examples: Sequence[Marked]) -> Evaluation:
        probabilities = np.stack(runner.map(self.probabilities, examples))
        evaluation = score_labels(self.classes, self.targets(examples).bool().numpy(), probabilities)
        evaluation.wrong = [
            {**self.naming(example, index), "labels": list(labels_of(example)), "predicted": list(predicted)}
            for index, (example, predicted) in enumerate(zip(examples, map(self.ranked, probabilities), strict=True))
            if set(predicted) != set(labels_of(example))
        ]
        return evaluation


def _picture(record: Record) -> Example:
    return Example(record.media(), record.labels(), record.place)


def _text(record: Record) -> LabelledText:
    return LabelledText(record.prose("text"), record.labels(), record.place)


class MultiLabel(PictureTask, _SeveralLabels[Example]):
    kind = MULTI_LABEL
    columns = (Columns(kind, deciding="labels", beside=ANY_MEDIA, example=_picture),)
    also_scores = (CLASSES,)
    also_continues = (CLASSES,)


class TextMultiLabel(TextLabelling, _SeveralLabels[LabelledText]):
    kind = TEXT_LABELS
    columns = (Columns(kind, deciding="labels", beside=("text",), example=_text, without=ANY_MEDIA),)
    also_scores = (TEXT_CLASSES,)
    also_continues = (TEXT_CLASSES,)
