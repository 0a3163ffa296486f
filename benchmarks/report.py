"""Writes the docs' tables and plots from the raw results, between the pages' `<!-- name -->` markers."""

import json
import re
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from . import traffic
from .machine import RESULTS
from .measure import FLOOR, OURS, ratio

DOCS = Path(__file__).parents[1] / "docs"
RIVALS = {OURS: "pyfact", "compiled": "torch.compile", "addmm": "addmm_", "eager": "eager", "peft": "PEFT LoRA"}
COLOURS = dict(zip(RIVALS, ("#d1495b", "#30638e", "#7aa6c2", "#8d8d8d", "#edae49"), strict=True))
FORMATS = {"tt": "TT", "tucker": "Tucker", "matrix_batch": "Matrix-Batch"}
Results = dict[str, Any]


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in (header, ["---"] * len(header), *rows))


def label(case: Results) -> str:
    if case["op"] == "linear":
        name = f"{FORMATS[case['kind']]} {case['layer']}"
    elif case["op"] == "uniadapter":
        name = f"UniAdapter {case['rank']}"
    elif case["op"] == "pfa":
        name = "PFA forward" + " + backward" * case["backward"]
    else:
        name = f"{FORMATS[case['kind']]} dense weight" if case["op"] == "weight" else f"Step: {case['model']}"
    sweep = case.get("sweep")
    return (
        name if not sweep or name.endswith(str(case[sweep])) and sweep == "rank" else f"{name}, {sweep} {case[sweep]:,}"
    )


def times(cases: Sequence[Results]) -> str:
    rows = [
        [
            label(case),
            f"{statistics.median(case['rivals'][FLOOR]['microseconds']) / 1000:,.2f}",
            *(f"{ratio(case, name):.2f}" if name in case["rivals"] else "" for name in RIVALS),
        ]
        for case in cases
    ]
    return table(["work", "floor, ms", *RIVALS.values()], rows)


def memory(cases: Sequence[Results]) -> str:
    rows = [
        [
            f"{label(case)}: {what}",
            *(f"{case['rivals'][n][key] / 1e6:,.0f}" if n in case["rivals"] else "" for n in (FLOOR, *RIVALS)),
        ]
        for case in cases
        for what, key in (("saved", "saved_bytes"), ("peak", "peak_bytes"))
    ]
    return table(["MB", FLOOR, *RIVALS.values()], rows)


def hardware(results: Results) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in results["versions"].items() if name != "pyfact")
    return f"{results['device']}, {results['threads']} thread(s); {versions}"


def speed_section(results: Results) -> str:
    cases = list(results["cases"].values())
    parts = [f"{hardware(results)}; {results['dtype'].removeprefix('torch.')}, batch {results['batch']}."]
    parts += [
        "Time as a multiple of the floor's:",
        times([c for c in cases if c["op"] != "captions" and not c.get("sweep")]),
    ]
    parts += ["The sweeps, each of which changes one size:", times([c for c in cases if c.get("sweep")])]
    scaled = [
        c
        for c in cases
        if c["op"] == "step"
        or (c.get("layer") == "o" and c["kind"] == "tt" and c["sweep"] in (None, "rows") and c["rows"] > 197)
    ]
    parts += ["Activations saved for the backward pass, and peak memory beyond weights and inputs:", memory(scaled)]
    for case in (c for c in cases if c["op"] == "captions"):
        peaks = [case["rivals"][name]["peak_bytes"] / 1e6 for name in (OURS, "unfolded")]
        parts.append(
            f"Folded caption scoring ({case['layers']} layers) is {ratio(case, 'unfolded', OURS):.1f} times as fast as "
            f"unfolded scoring, and peaks at {peaks[0]:,.0f} MB against {peaks[1]:,.0f} MB."
        )
    return "\n\n".join(parts)


def plot_speed(results: Results) -> None:
    step = results["cases"]["step-vit"]
    measures: dict[str, Callable[[str], float]] = {
        "Time of a training step": lambda name: ratio(step, name),
        "Activations saved": lambda name: step["rivals"][name]["saved_bytes"] / step["rivals"][FLOOR]["saved_bytes"],
    }
    figure = Figure(figsize=(9, 2.4), layout="constrained")
    for axes, (title, measure) in zip(figure.subplots(1, 2, sharey=True), measures.items(), strict=True):
        bars = axes.barh(list(RIVALS.values()), [measure(name) for name in RIVALS], color=list(COLOURS.values()))
        axes.bar_label(bars, fmt="%.2f×", padding=3)
        axes.axvline(1, color="black", linewidth=1, linestyle=":")
        axes.set(
            title=title,
            xlabel="multiple of the frozen model's",
            xlim=(0, 1.15 * max(map(measure, RIVALS))),
            ylim=(4.6, -0.6),
        )
        axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(f"{step['model']}, batch {results['batch']}, on {results['device']}", fontsize=10)
    figure.savefig(DOCS / "speed.png", dpi=110)


def by_method(results: Results, pattern: str) -> dict[str, list[Results]]:
    groups: dict[str, list[Results]] = {}
    for name, run in sorted(results["runs"].items()):
        if found := re.fullmatch(pattern, name):
            groups.setdefault(found[1], []).append(run)
    return dict(sorted(groups.items(), key=lambda item: (item[1][0]["parameters"], item[0])))


def mean_and_spread(runs: Sequence[Results]) -> tuple[float, float]:
    scores = [100 * run["accuracy"] for run in runs]
    return statistics.fmean(scores), statistics.stdev(scores) if len(scores) > 1 else 0.0


def accuracy_table(groups: dict[str, list[Results]]) -> str:
    columns: dict[str, Callable[[list[Results]], str]] = {
        "parameters": lambda runs: f"{runs[0]['parameters']:,}",
        "test accuracy, %": lambda runs: ("{:.1f} ± {:.1f}" if runs[1:] else "{:.1f}").format(*mean_and_spread(runs)),
        "by seed": lambda runs: ", ".join(f"{100 * run['accuracy']:.1f}" for run in runs),
    }
    if all("item_weight" in runs[0] for runs in groups.values()):
        columns["item's weight"] = lambda runs: f"{statistics.fmean(run['item_weight'] for run in runs):.2f}"
    rows = [[name, *(column(runs) for column in columns.values())] for name, runs in groups.items()]
    return table(["method", *columns], rows)


def plot_accuracy(groups: dict[str, list[Results]]) -> None:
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


def fill(page: str, name: str, text: str | None) -> None:
    file = DOCS / page
    before, _, rest = file.read_text("utf-8").partition(f"<!-- {name} -->")
    after = rest.partition("<!-- end -->")[2]
    file.write_text(f"{before}<!-- {name} -->\n{text or 'Not measured.'}\n<!-- end -->{after}", "utf-8")


def load(name: str) -> Results | None:
    file = RESULTS / f"{name}.json"
    return json.loads(file.read_bytes()) if file.exists() else None


def main() -> None:
    speeds = {device: load(f"speed-{device}") for device in ("cuda", "cpu")}
    for device, results in speeds.items():
        fill("performance.md", device, speed_section(results) if results else None)
    if with_step := [results for results in speeds.values() if results and "step-vit" in results["cases"]]:
        plot_speed(with_step[0])
    fill(
        "performance.md",
        "counts",
        table(["work", "MB per launch", "bytes / floor", "operations / floor"], traffic.rows()),
    )
    if images := load("accuracy-images"):
        groups = by_method(images, r"(.*)/test/\d+")
        fill("accuracy.md", "images", f"{accuracy_table(groups)}\n\n{hardware(images)}.")
        plot_accuracy(groups)
    questions = load("accuracy-questions")
    for part in ("images", "clips"):
        groups = by_method(questions, rf"{part}/(.*)/\d+") if questions else {}
        fill(
            "accuracy.md",
            f"questions on {part}",
            f"{accuracy_table(groups)}\n\n{hardware(questions)}." if questions and groups else None,
        )


if __name__ == "__main__":
    main()
