"""What all classifiers share, of pictures or of texts, with one class to an example or any number of labels."""

from collections.abc import Sequence
from typing import ClassVar

import numpy as np
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..data.examples import Labelled, Marked, Splits
from ..pretrained.classifiers import class_layers, name_classes, restart_head
from ..results.printer import Cell, Printer
from ..settings import Settings
from .classes import check_known, classes_of, gaps, note_slips
from .feed import Batch
from .task import Task
from .trained import Trained

PREDICTED_AT_ONCE = 32


class Targets:
    """Turns examples into what the loss compares the logits with. A feed holds it."""

    def __init__(self, classes: Sequence[str]) -> None:
        self.index_of = {name: index for index, name in enumerate(classes)}

    def __call__(self, examples: Sequence[Labelled]) -> Tensor:
        raise NotImplementedError


class Labelling(Task[Marked]):
    """A kind of classifier has two parents below this: one for its input, and one for its number of labels."""

    problem_type: ClassVar[str | None] = None  # by which transformers knows how to read the logits
    targets_class: ClassVar[type[Targets]]

    weights: Tensor | None  # of the classes in the loss

    def __init__(self, settings: Settings, data: Splits[Marked], start: Trained | None = None) -> None:
        """The classes that `start` knows keep their rows, and any others of the training data follow."""
        super().__init__(settings, data)
        self._owner = start.folder if start else "the adapter"
        if start is None:
            self.classes = classes_of(data)
            self.load(self.classes, None)
            restart_head(self.model, at_random=settings.init == "authors")
        else:
            self.load(start.stored.labels or ["0", "1"], start)
            start.install(self.model)
            known = start.stored.labels or [f"LABEL_{index}" for index in range(self.class_layers()[0].out_features)]
            self.classes = classes_of(data, known) if data.train else known
        name_classes(self.model, self.classes, self.problem_type)
        self.targets = self.targets_class(self.classes)
        self.register_buffer("weights", None)

    def pretrained(self, classes: Sequence[str]) -> PreTrainedModel:
        """The backbone, with a head for these classes."""
        raise NotImplementedError

    def load(self, classes: Sequence[str], start: Trained | None) -> None:
        """Sets `model`, ready for its adapter."""
        self.model = self.pretrained(classes)

    def logits(self, batch: Batch) -> Tensor:
        raise NotImplementedError

    def naming(self, example: Marked, index: int) -> dict[str, object]:
        """How the list of mistakes names an example."""
        raise NotImplementedError

    def balance(self) -> None:
        """Sets `weights`, so that rare classes count as much as common ones."""
        raise NotImplementedError

    def prior_logits(self) -> Tensor:
        """Those with the least loss on the training data for a model that reads nothing."""
        raise NotImplementedError

    def from_logits(self, logits: Tensor) -> Tensor:
        """The probabilities."""
        raise NotImplementedError

    def predicted_count(self, probabilities: np.ndarray) -> int:
        """How many of one example's likeliest labels count as predicted."""
        raise NotImplementedError

    def class_layers(self) -> list[nn.Linear]:
        return class_layers(self.model)

    def labels(self) -> list[str]:
        return self.classes

    def start_training(self) -> list[str]:
        note_slips(self.data, self.classes)
        if self.settings.balance:
            self.balance()
        return gaps(self.data, self.classes)

    def check_scorable(self, examples: Sequence[Marked]) -> None:
        check_known(examples, self.classes, f"{self._owner} does not know")

    def probabilities(self, batch: Batch) -> np.ndarray:
        probabilities = self.from_logits(self.logits(batch).float()).cpu().numpy()
        if not np.isfinite(probabilities).all():
            raise FloatingPointError("the model's outputs are not finite; lower --lr or --scale")
        return probabilities

    def ranked(self, probabilities: np.ndarray, count: int | None = None) -> dict[str, float]:
        """One example's likeliest labels. Without a count, those that are predicted."""
        likeliest = np.argsort(-probabilities, kind="stable")[: count or self.predicted_count(probabilities)]
        return {self.classes[index]: float(probabilities[index]) for index in likeliest}

    def print_labels(self, subject: str, probabilities: np.ndarray, top_k: int | None, printer: Printer) -> None:
        """`subject` is the file or the text."""
        ranked = self.ranked(probabilities, top_k)
        rounded = [round(probability, 6) for probability in ranked.values()]
        record = {self.prediction.columns[0]: subject, "labels": list(ranked), "probabilities": rounded}
        rows: list[Sequence[Cell]] = [(subject, *pair) for pair in ranked.items()]
        printer.result(record, rows or [(subject, "", "")])

    def lora_backbone(self) -> PreTrainedModel:
        """Always one of its own, since no checkpoint's config has these classes."""
        backbone = self.pretrained(self.classes)
        name_classes(backbone, self.classes, self.problem_type)
        return backbone
