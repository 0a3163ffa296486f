"""Predictions for files and folders, printed as they come."""

import csv
import json
import re
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from accelerate.utils import send_to_device
from torch import Tensor

from ..data.examples import Row
from ..data.spreadsheets import guarded
from ..media.folders import files_in, images_in, is_image, is_video
from ..notes import printable
from ..results.plots import Strip, plot_frames
from ..tasks.blip import LanguageTask
from ..tasks.classification import Classification
from ..tasks.questions import Questions
from ..tasks.retrieval import Retrieval

FORMATS = ("tsv", "csv", "json")
_BATCH = 32
_ONE_LINE = str.maketrans({"\t": r"\t", "\n": r"\n", "\r": r"\r"})

Cell = str | float


class Printer:
    """Results go to standard output, and what could not be read to standard error."""

    def __init__(self, style: str, columns: Sequence[str]) -> None:
        self.style, self.failures = style, 0
        if style == "csv":
            self._row(columns)

    def _row(self, cells: Sequence[Cell]) -> None:
        escape = guarded if self.style == "csv" else lambda text: text.translate(_ONE_LINE)
        texts = [escape(printable(cell)) if isinstance(cell, str) else f"{cell:.4f}" for cell in cells]
        if self.style == "csv":
            cut = any(re.search("[;\t\r]", text) for text in texts)  # where a spreadsheet may see separators too
            writer = csv.writer(sys.stdout, lineterminator="\n", quoting=csv.QUOTE_ALL if cut else csv.QUOTE_MINIMAL)
            writer.writerow(texts)
        else:
            print("\t".join(texts))

    def result(self, record: dict[str, object], rows: Sequence[Sequence[Cell]]) -> None:
        if self.style == "json":
            print(json.dumps(record))
        else:
            for row in rows:
                self._row(row)

    def failure(self, message: str) -> None:
        self.failures += 1
        print(f"error: {printable(message)}", file=sys.stderr)


def _images(paths: Sequence[Path], printer: Printer) -> Iterator[Path]:
    for path in paths:
        try:
            files = images_in(path) if path.is_dir() else [path]
        except OSError as error:
            printer.failure(str(error))
            continue
        if not files:
            printer.failure(f"{path} holds no images")
        yield from files


def _clips(paths: Sequence[Path]) -> Iterator[Path]:
    """A folder of images is the frames of one clip; one without any gives its videos."""
    for path in paths:
        files = list(files_in(path)) if path.is_dir() else []
        yield from [path] if any(map(is_image, files)) else list(filter(is_video, files)) or [path]


@torch.no_grad()
def classify(task: Classification, paths: Sequence[Path], top_k: int | None, style: str) -> int:
    """Returns the number of failures."""
    printer = Printer(style, ("file", "label", "probability"))
    files = list(_images(paths, printer))
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        for start in range(0, len(files), _BATCH):
            some, pictures = files[start : start + _BATCH], []
            for file, pixels in zip(some, pool.map(task.decoded.attempt, some), strict=True):
                if isinstance(pixels, str):
                    printer.failure(pixels)
                else:
                    pictures.append((str(file), pixels))
            _print_labels(task, pictures, top_k, printer)
    return printer.failures


def _print_labels(
    task: Classification, pictures: Sequence[tuple[str, Tensor]], top_k: int | None, printer: Printer
) -> None:
    if not pictures:
        return
    files, prepared = zip(*pictures, strict=True)
    pixels = task.preprocess.normalize(torch.stack(prepared)).to(task.model.device)
    for file, probabilities in zip(files, task.probabilities({"pixels": pixels}), strict=True):
        ranked = task.ranked(probabilities, top_k)
        record = {
            "file": file,
            "labels": [name for name, _ in ranked],
            "probabilities": [round(p, 6) for _, p in ranked],
        }
        rows: list[Sequence[Cell]] = [(file, *pair) for pair in ranked]
        printer.result(record, rows or [(file, "", "")])


def _readings(task: LanguageTask, frames: Tensor, texts: Sequence[str]) -> list[tuple[Cell, list[float]]]:
    """For each text: its answer, or the probability that it matches; and the frame weights."""
    clip = {"pixel_values": task.preprocess.normalize(frames[None]).to(task.model.device)}
    tokens = send_to_device(task.tokenize(texts), task.model.device)
    if isinstance(task, Retrieval):
        return list(zip(*(part.tolist() for part in task.match(clip, tokens)), strict=True))
    assert isinstance(task, Questions)
    return list(task.answer({"pixel_values": clip["pixel_values"].expand(len(texts), *frames.shape), **tokens}))


@torch.no_grad()
def read(task: LanguageTask, paths: Sequence[Path], texts: Sequence[str], plot: Path | None, style: str) -> int:
    """Answers questions, or matches captions. Returns the number of failures."""
    task.check_lengths([Row((), text) for text in texts])
    columns = ("file", "question", "answer") if isinstance(task, Questions) else ("file", "caption", "probability")
    printer, strips = Printer(style, columns), []
    for file in _clips(paths):
        frames = task.decoded.attempt(file)
        if isinstance(frames, str):
            printer.failure(frames)
            continue
        for text, (result, weights) in zip(texts, _readings(task, frames, texts), strict=True):
            row = str(file), text, result
            printer.result(dict(zip(columns, row, strict=True)), [row])
            if plot:
                strips.append(
                    Strip(f"{text}  →  {result if isinstance(result, str) else f'{result:.4f}'}", frames, weights)
                )
    if plot and strips:
        plot_frames(strips, plot)
    return printer.failures
