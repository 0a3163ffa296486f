"""What can be trained. A new kind is a subclass of `Task`, and an entry here."""

from dataclasses import replace

import torch

from ..data.examples import Splits
from .classification import Classification, TextClassification
from .language import Language
from .multi_label import MultiLabel, TextMultiLabel
from .questions import Questions
from .retrieval import Retrieval
from .task import Task
from .trained import Trained

# A table that fills the columns of several is for the first.
_IN_ORDER: tuple[type[Task], ...] = (
    Questions,
    Retrieval,
    Classification,
    MultiLabel,
    TextClassification,
    TextMultiLabel,
    Language,
)

TASKS = {task.kind: task for task in _IN_ORDER}
COLUMNS = tuple(columns for task in _IN_ORDER for columns in task.columns)


def task_type(trained: Trained) -> type[Task]:
    if trained.kind not in TASKS:
        raise ValueError(f"{trained.folder} is for {trained.kind}, which this release has no commands for")
    return TASKS[trained.kind]


def served(trained: Trained) -> Task:
    """For predictions, in fp32."""
    task = task_type(trained)(replace(trained.settings, drop_path=0.0), Splits(trained.kind, trained.folder), trained)
    return task.to(torch.accelerator.current_accelerator(check_available=True) or "cpu").eval()
