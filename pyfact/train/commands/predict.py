"""Predictions of a saved adapter for files, folders and texts."""

import torch

from ..notes import flag
from ..results.printer import Printer
from ..tasks import served, task_type
from ..tasks.task import Inquiry
from ..tasks.trained import Trained


@torch.no_grad()
def predict(trained: Trained, request: Inquiry, style: str) -> int:
    """Returns the number of failures."""
    form = task_type(trained).prediction
    given = [name for name, value in vars(request).items() if value]
    if missing := ["a file" if name == "paths" else flag(name) for name in form.needed if name not in given]:
        raise ValueError(f"{trained.folder} was trained for {trained.kind}: give {' and '.join(missing)}")
    if unused := [flag(name) for name in given if name not in ("paths", *form.needed, *form.optional)]:
        raise ValueError(f"{trained.folder} was trained for {trained.kind}, so it takes no {' or '.join(unused)}")
    if not (request.paths or request.text):
        raise ValueError(f"{trained.folder} was trained for {trained.kind}: give --text, or a table")
    task = served(trained)
    printer = Printer(style, form.columns)
    task.predict(request, printer)
    return printer.failures
