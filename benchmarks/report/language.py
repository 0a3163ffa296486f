"""The tables of docs/language.md."""

from ..accuracy.common import Runs
from ..accuracy.language import BEFORE, PEFT, SPEEDS
from .accuracy import named, search_table
from .page import fill, hardware, table


def loss_table(results: Runs) -> str:
    runs = named(results, "test/")
    speeds = results["runs"][SPEEDS]
    rows = [[BEFORE, "", "", f"{runs.pop(BEFORE)['loss']:.3f}", "", ""]]
    for name, run in sorted(runs.items(), key=lambda item: item[1]["parameters"]):
        figures = f"{run['loss']:.3f}", f"{speeds[name]:.0f}", f"{speeds[PEFT] / speeds[name]:.2f}"
        rows.append([name, f"{run['parameters']:,}", f"{run['lr']:g}", *figures])
    return table(["method", "parameters", "rate", "held-out loss", SPEEDS, "time / PEFT's"], rows)


def write(results: Runs | None) -> None:
    fill("language.md", "losses", results and f"{loss_table(results)}\n\n{hardware(results)}.")
    fill("language.md", "rates", results and search_table(results, lambda run: f"{run['loss']:.3f}", float))
