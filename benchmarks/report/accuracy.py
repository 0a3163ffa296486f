"""The tables and the plot of docs/accuracy.md."""

import re
import statistics
from collections.abc import Callable, Sequence

from matplotlib.figure import Figure

from ..accuracy.common import Run, Runs
from .page import DOCS, fill, hardware, table


def by_method(results: Runs, pattern: str) -> dict[str, list[Run]]:
    groups: dict[str, list[Run]] = {}
    for name, run in sorted(results["runs"].items()):
        if found := re.fullmatch(pattern, name):
            groups.setdefault(found[1], []).append(run)
    return dict(sorted(groups.items(), key=lambda item: (item[1][0]["parameters"], item[0])))


def mean_and_spread(runs: Sequence[Run]) -> tuple[float, float]:
    scores = [100 * run["accuracy"] for run in runs]
    return statistics.fmean(scores), statistics.stdev(scores) if len(scores) > 1 else 0.0


def accuracy_table(groups: dict[str, list[Run]]) -> str:
    columns: dict[str, Callable[[list[Run]], str]] = {
        "parameters": lambda runs: f"{runs[0]['parameters']:,}",
        "test accuracy, %": lambda runs: ("{:.1f} ± {:.1f}" if runs[1:] else "{:.1f}").format(*mean_and_spread(runs)),
        "by seed": lambda runs: ", ".join(f"{100 * run['accuracy']:.1f}" for run in runs),
    }
    if all("item_weight" in runs[0] for runs in groups.values()):
        columns["item's weight"] = lambda runs: f"{statistics.fmean(run['item_weight'] for run in runs):.2f}"
    rows = [[name, *(column(runs) for column in columns.values())] for name, runs in groups.items()]
    return table(["method", *columns], rows)


def plot_accuracy(groups: dict[str, list[Run]]) -> None:
    figure = Figure(figsize=(8, 3.8), layout="constrained")
    axes = figure.subplots()
    for name, runs in groups.items():
        mean, spread = mean_and_spread(runs)
        if not runs[0]["parameters"]:
            axes.axhline(mean, color="grey", linestyle=":" if runs[1:] else "--", label=name)
        elif "reference" not in name:
            axes.errorbar(runs[0]["parameters"], mean, spread, fmt="o", capsize=3, label=name)
    axes.set(xscale="log", xlabel="trainable parameters, the head aside", ylabel="test accuracy, %")
    axes.tick_params(which="minor", labelbottom=False)
    axes.set_xlim(left=1e4)
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(DOCS / "accuracy.png", dpi=110)


def recipe_table(results: Runs) -> str:
    """Each seed is shown, since a mean would hide which runs collapse."""
    scores: dict[str, dict[str, list[str]]] = {}
    for name, run in sorted(results["runs"].items()):
        rate, recipe, _ = name.split("/")
        scores.setdefault(rate, {}).setdefault(recipe, []).append(f"{100 * run['accuracy']:.1f}")
    rows = [[rate, *map(", ".join, by_recipe.values())] for rate, by_recipe in scores.items()]
    return table(["learning rate", *next(iter(scores.values()))], rows)


def write(images: Runs | None, questions: Runs | None, recipe: Runs | None) -> None:
    fill("accuracy.md", "recipe", f"{recipe_table(recipe)}\n\n{hardware(recipe)}." if recipe else None)
    if images:
        groups = by_method(images, r"(.*)/test/\d+")
        fill("accuracy.md", "images", f"{accuracy_table(groups)}\n\n{hardware(images)}.")
        plot_accuracy(groups)
    for part in ("images", "clips"):
        groups = by_method(questions, rf"{part}/(.*)/\d+") if questions else {}
        text = f"{accuracy_table(groups)}\n\n{hardware(questions)}." if questions and groups else None
        fill("accuracy.md", f"questions on {part}", text)
