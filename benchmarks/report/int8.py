"""The tables of docs/int8.md."""

from ..accuracy.common import Runs
from .accuracy import mean_and_spread
from .page import fill, hardware, table

# Each row's title, with the precision that it trained in and the score that it shows.
TRAINED = {
    "bf16": ("bf16", "accuracy"),
    "int8, scored on the int8 backbone": ("int8", "accuracy"),
    "int8, scored on the plain backbone": ("int8", "on_plain"),
}


def gradient_table(results: Runs) -> str:
    columns = [name for name in next(iter(results["runs"].values())) if name != "cpu_seconds"]
    rows = [[title, *(f"{run[name]:.4f}" for name in columns)] for title, run in results["runs"].items()]
    return table(["model", *columns], rows)


def training_table(results: Runs) -> str:
    rows = []
    for title, (precision, score) in TRAINED.items():
        scores = [run[score] for name, run in sorted(results["runs"].items()) if name.startswith(f"{precision}/")]
        rows.append([title, mean_and_spread(scores), ", ".join(f"{100 * each:.1f}" for each in scores)])
    return table(["trained in", "test accuracy, %", "by seed"], rows)


def write(gradients: Runs | None, training: Runs | None) -> None:
    for marker, results, tabulate in (("gradients", gradients, gradient_table), ("training", training, training_table)):
        fill("int8.md", marker, f"{tabulate(results)}\n\n{hardware(results)}." if results else None)
