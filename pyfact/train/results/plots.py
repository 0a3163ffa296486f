"""The pictures that the commands draw."""

import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from torch import Tensor

from ...checkpoints.files import replacing
from ..notes import printable
from .scores import Confusion, Metrics


class Strip(NamedTuple):
    title: str
    frames: Tensor  # [frames, 3, H, W]
    weights: Sequence[float]


def _save(figure: Figure, file: Path) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    with replacing(file) as draft, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the picture shows a box for it
        figure.savefig(draft, format=file.suffix[1:] or "png", dpi=120)


def plot_curves(history: Sequence[Metrics], scores: Iterable[str], file: Path) -> None:
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    left, right = figure.subplots(1, 2)
    left.plot([record["epoch"] for record in history], [record["loss"] for record in history], marker=".")
    left.set(xlabel="epoch", ylabel="training loss")
    for name in scores:
        scored = {record["epoch"]: record[name] for record in history if name in record}
        right.plot(list(scored), list(scored.values()), marker=".", label=name)
    right.set(xlabel="epoch", ylabel="held-out score")
    right.legend()
    for axes in (left, right):
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.grid(alpha=0.3)
    _save(figure, file)


def _short(names: Sequence[str]) -> list[str]:
    return [printable(name if len(name) <= 24 else f"{name[:23]}…") for name in names]


def plot_confusion(confusion: Confusion, file: Path) -> None:
    """Each row is shaded by its own total, so that a small class shows as clearly as a large one."""
    counts = confusion.counts
    figure = Figure(figsize=(3 + 0.4 * counts.shape[1], 2.6 + 0.4 * len(counts)), layout="constrained")
    axes, shares = figure.subplots(), counts / counts.sum(1, keepdims=True).clip(1)
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1, aspect="auto")
    for row, column in zip(*np.nonzero(counts), strict=True):
        colour = "white" if shares[row, column] > 0.5 else "black"
        axes.text(column, row, str(counts[row, column]), ha="center", va="center", color=colour, fontsize=8)
    axes.set_xticks(range(counts.shape[1]), _short(confusion.columns), rotation=45, ha="right", parse_math=False)
    axes.set_yticks(range(len(counts)), _short(confusion.rows), parse_math=False)
    axes.set(xlabel="predicted", ylabel="true label")
    _save(figure, file)


def plot_frames(strips: Sequence[Strip], file: Path) -> None:
    columns = max(len(strip.frames) for strip in strips)
    figure = Figure(figsize=(max(5, 1.6 * columns), 2.2 * len(strips)), layout="constrained")
    for row, strip in zip(figure.subfigures(len(strips), squeeze=False)[:, 0], strips, strict=True):
        row.suptitle(strip.title, parse_math=False)
        panels = row.subplots(1, columns, squeeze=False)[0]
        for panel in panels:
            panel.set_axis_off()
        for panel, frame, weight in zip(panels, strip.frames, strip.weights, strict=False):
            panel.imshow(frame.permute(1, 2, 0).numpy())
            panel.set_title(f"{weight:.3f}", fontweight="bold" if weight == max(strip.weights) else "normal")
    _save(figure, file)
