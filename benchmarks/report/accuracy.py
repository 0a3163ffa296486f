"""The tables of docs/accuracy.md."""

import re
import statistics
from collections.abc import Callable, Sequence

from ..accuracy.common import Run, Runs
from ..accuracy.defaults import BEST_SCALE, RATE_FACTORS
from .page import fill, hardware, table


def by_method(results: Runs, pattern: str) -> dict[str, list[Run]]:
    groups: dict[str, list[Run]] = {}
    for name, run in sorted(results["runs"].items()):
        if found := re.fullmatch(pattern, name):
            groups.setdefault(found[1], []).append(run)
    return dict(sorted(groups.items(), key=lambda item: (item[1][0]["parameters"], item[0])))


def mean_and_spread(scores: Sequence[float]) -> str:
    """In %."""
    mean = f"{100 * statistics.fmean(scores):.1f}"
    return f"{mean} ± {100 * statistics.stdev(scores):.1f}" if scores[1:] else mean


def accuracy_table(groups: dict[str, list[Run]]) -> str:
    columns: dict[str, Callable[[list[Run]], str]] = {
        "parameters": lambda runs: f"{runs[0]['parameters']:,}",
        "test accuracy, %": lambda runs: mean_and_spread([run["accuracy"] for run in runs]),
        "by seed": lambda runs: ", ".join(f"{100 * run['accuracy']:.1f}" for run in runs),
    }
    if all("item_weight" in runs[0] for runs in groups.values()):
        columns["item's weight"] = lambda runs: f"{statistics.fmean(run['item_weight'] for run in runs):.2f}"
    rows = [[name, *(column(runs) for column in columns.values())] for name, runs in groups.items()]
    return table(["method", *columns], rows)


def named(results: Runs, prefix: str) -> dict[str, Run]:
    return {name.removeprefix(prefix): run for name, run in results["runs"].items() if name.startswith(prefix)}


def defaults_table(results: Runs) -> str:
    """Each seed is shown, since a mean would hide which runs collapse."""
    rows = []
    for title in dict.fromkeys(name.partition("/")[0] for name in results["runs"]):
        cells = [title]
        for column in (*RATE_FACTORS, BEST_SCALE):
            runs = list(named(results, f"{title}/{column}/").values())
            seeds = ", ".join(f"{100 * run['accuracy']:.1f}" for run in runs)
            scale = f" at {runs[0]['scale']:g}" if "scale" in runs[0] else ""
            cells.append(f"**{100 * statistics.fmean(run['accuracy'] for run in runs):.1f}** ({seeds}){scale}")
        rows.append(cells)
    return table(["data", *RATE_FACTORS, BEST_SCALE], rows)


def vtab_table(results: Runs) -> str:
    rows = []
    for name, run in sorted(named(results, "test/").items()):
        trials = named(results, f"val/{name.split()[0]}/")
        chosen = max(trials, key=lambda trial: trials[trial]["accuracy"]) if trials else f"C = {run['C']:g}"
        rows.append([name, f"{run['parameters']:,}", chosen, f"{100 * run['accuracy']:.1f}", run["cpu_seconds"] // 60])
    return table(["method", "parameters", "chosen", "test accuracy, %", "minutes, with scoring"], rows)


def search_table(results: Runs, style: Callable[[Run], str], order: Callable[[str], float] | None = None) -> str:
    """A row for each method, and a column for each trial."""
    methods: dict[str, dict[str, str]] = {}
    for name, run in named(results, "val/").items():
        method, _, trial = name.partition("/")
        methods.setdefault(method, {})[trial] = style(run)
    trials = list(dict.fromkeys(trial for row in methods.values() for trial in row))
    trials = sorted(trials, key=order) if order else trials
    return table(["method", *trials], [[name, *(row.get(t, "") for t in trials)] for name, row in methods.items()])


def _section(results: Runs | None, tabulate: Callable[[Runs], str]) -> str | None:
    return f"{tabulate(results)}\n\n{hardware(results)}." if results else None


def write(vtab: Runs | None, defaults: Runs | None, questions: Runs | None) -> None:
    fill("accuracy.md", "vtab", _section(vtab, vtab_table))
    fill("accuracy.md", "vtab search", vtab and search_table(vtab, lambda run: f"{100 * run['accuracy']:.1f}"))
    fill("accuracy.md", "defaults", _section(defaults, defaults_table))
    for part in ("images", "clips"):
        groups = by_method(questions, rf"{part}/(.*)/\d+") if questions else {}
        text = f"{accuracy_table(groups)}\n\n{hardware(questions)}." if questions and groups else None
        fill("accuracy.md", f"questions on {part}", text)
