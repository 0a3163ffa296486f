"""Scores of predictions, and the reasons to doubt them."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import NamedTuple

import numpy as np
from sklearn import metrics

from ..notes import some

THRESHOLD = 0.5  # from which a label of a multi-label task counts as predicted
_DEVIATIONS = 1.645  # guessing gets this far above its mean one time in twenty
MOST_DRAWN = 40
HELD_OUT_LOSS = "held_out_loss"
BEFORE = "before"  # ends the name of a score that was taken before training
OUTCOMES = ("rightly absent", "false alarm", "missed", "found")

Metrics = dict[str, float]


class Confusion(NamedTuple):
    counts: np.ndarray
    rows: Sequence[str]
    columns: Sequence[str]


@dataclass
class Evaluation:
    scores: Metrics
    warnings: list[str]
    wrong: list[dict[str, object]] | None = field(default_factory=list)  # None where nothing is right or wrong
    details: dict[str, object] = field(default_factory=dict)  # more for the JSON, such as each class's scores
    confusion: Confusion | None = None
    style: str = ".1%"  # in which a score is printed
    before: Metrics = field(default_factory=dict)  # the scores before training, if they were taken

    def as_json(self) -> dict[str, object]:
        before = {f"{name}_{BEFORE}": score for name, score in self.before.items()}
        return {**self.scores, **before, **self.details, "warnings": self.warnings}

    def for_history(self) -> Metrics:
        """In an epoch's record, `loss` is that of training."""
        return {HELD_OUT_LOSS if name == "loss" else name: score for name, score in self.scores.items()}

    def _told(self, name: str) -> str:
        before = f" (from {self.before[name]:{self.style}})" if name in self.before else ""
        return f"{name.replace('_', ' ')} {self.scores[name]:{self.style}}{before}"

    def summary(self) -> str:
        return ", ".join(map(self._told, self.scores))

    def caveats(self) -> str:
        return "".join(f"; warning: {warning}" for warning in self.warnings)


def against_chance(score: float, chance: float, variance: float) -> list[str]:
    """`variance` is that of a guesser's score on this many examples."""
    clear = score > chance + _DEVIATIONS * math.sqrt(variance) or chance < score == 1
    return [] if clear else ["the score is no better than chance"]


def _never_predicted(classes: Sequence[str], counts: np.ndarray, predictions: np.ndarray) -> list[str]:
    never = [name for name, count, made in zip(classes, counts, predictions, strict=True) if count and not made]
    return [f"never predicted: {some(never)}"] if never else []


def _per_class(classes: Sequence[str], truth: np.ndarray, predicted: np.ndarray) -> dict[str, Metrics]:
    columns = metrics.precision_recall_fscore_support(truth, predicted, labels=range(len(classes)), zero_division=0)
    return {
        name: {"precision": float(precision), "recall": float(recall), "count": int(count)}
        for name, precision, recall, _, count in zip(classes, *columns, strict=True)
    }


def _worst(mistakes: np.ndarray) -> np.ndarray:
    """The classes that the picture has room for, in their own order."""
    return np.sort(np.argsort(-mistakes, kind="stable")[:MOST_DRAWN])


def _most_confused(classes: Sequence[str], truth: np.ndarray, predicted: np.ndarray) -> Confusion:
    """Only the drawn classes are counted: the whole matrix would grow with the square of their number."""
    is_wrong = truth != predicted
    drawn = _worst(np.bincount(np.concatenate([truth[is_wrong], predicted[is_wrong]]), minlength=len(classes)))
    is_drawn = np.isin(truth, drawn) & np.isin(predicted, drawn)
    counts = np.zeros((len(drawn), len(drawn)), int)
    np.add.at(counts, (drawn.searchsorted(truth[is_drawn]), drawn.searchsorted(predicted[is_drawn])), 1)
    names = [classes[index] for index in drawn]
    return Confusion(counts, rows=names, columns=names)


def score_classes(classes: Sequence[str], truth: np.ndarray, predicted: np.ndarray) -> Evaluation:
    """From each example's class. The balanced accuracy is over the classes that have examples."""
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # of many classes with few examples
        per_class = _per_class(classes, truth, predicted)
    balanced = fmean(scores["recall"] for scores in per_class.values() if scores["count"])
    counts = np.bincount(truth, minlength=len(classes))
    present = counts[counts > 0]
    chance = 1 / (len(present) if len(present) > 1 else len(classes))
    variance = chance * (1 - chance) * np.sum(1 / present) / len(present) ** 2
    never = _never_predicted(classes, counts, np.bincount(predicted, minlength=len(classes)))
    return Evaluation(
        scores={"accuracy": float(np.mean(truth == predicted)), "balanced_accuracy": balanced},
        warnings=never + against_chance(balanced, chance, variance),
        details={"per_class": per_class},
        confusion=_most_confused(classes, truth, predicted),
    )


def _ranked_by_chance(truth: np.ndarray, probabilities: np.ndarray) -> list[str]:
    """By the area under the ROC curve, which unlike average precision is 1/2 for a guesser however rare a label is."""
    counts, total = truth.sum(0), len(truth)
    mixed = np.flatnonzero((counts > 0) & (counts < total))
    if not len(mixed):
        return ["no label is both present and absent in these examples, so the score says little"]
    area = np.mean([metrics.roc_auc_score(truth[:, label], probabilities[:, label]) for label in mixed])
    variance = np.sum((total + 1) / (12 * counts[mixed] * (total - counts[mixed]))) / len(mixed) ** 2
    return against_chance(float(area), 0.5, variance)


def score_labels(classes: Sequence[str], truth: np.ndarray, probabilities: np.ndarray) -> Evaluation:
    """From [examples, labels]. Means are over the labels that have examples; the accuracy needs every label right."""
    predicted, counts = probabilities >= THRESHOLD, truth.sum(0)
    # scikit-learn would take a single column for two classes, so each gets a spare one.
    padded = [np.pad(columns, ((0, 0), (0, 1))) for columns in (truth, predicted)]
    per_class, tables = _per_class(classes, *padded), metrics.multilabel_confusion_matrix(*padded)
    pairs = [(truth[:, label], probabilities[:, label]) for label in np.flatnonzero(counts)]
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # of labels that every example has
        balanced = [metrics.balanced_accuracy_score(has, chances >= THRESHOLD) for has, chances in pairs]
    scores = {
        "mean_average_precision": float(np.mean([metrics.average_precision_score(*pair) for pair in pairs] or 0)),
        "accuracy": float(metrics.accuracy_score(*padded)),
        "balanced_accuracy": float(np.mean(balanced or 0)),
    }
    drawn = _worst((truth != predicted).sum(0))
    confusion = Confusion(tables[drawn].reshape(-1, 4), [classes[label] for label in drawn], OUTCOMES)
    doubts = _never_predicted(classes, counts, predicted.sum(0)) + _ranked_by_chance(truth, probabilities)
    return Evaluation(scores, doubts, details={"per_class": per_class}, confusion=confusion)
