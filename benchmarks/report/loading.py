"""The tables of docs/data.md: what reading data costs, beside the targets."""

import json

from ..machine import RESULTS
from .page import fill, hardware, table

MOST_SHARE, MOST_RATIO = 0.05, 2.0
MOST_GROWTH = 1.25  # of the memory a pair, for four times the pairs; quadratic memory gives 4


def _judged(figure: str, met: bool) -> str:
    return figure if met else f"**{figure}, missed**"


def epochs_table(cases: dict[str, dict[str, float]]) -> str:
    rows = [
        [name, f"{case['uncached']:.0%}", _judged(f"{case['cached']:.1%}", case["cached"] < MOST_SHARE)]
        for name, case in cases.items()
    ]
    return table(["share of an epoch spent loading", "`--cache-gb 0`", f"cached; target < {MOST_SHARE:.0%}"], rows)


def sampling_table(cases: dict[str, dict]) -> str:
    rows = [
        [
            name,
            *(f"{time:.0f} ms" for time in case["milliseconds"]),
            _judged(f"{case['ratio']:.2f}", case["ratio"] <= MOST_RATIO),
        ]
        for name, case in cases.items()
    ]
    return table(["eight frames from", "10 s", "100 s", f"ratio; target ≤ {MOST_RATIO:g}"], rows)


def retrieval_table(cases: dict[str, int]) -> str:
    each = {int(pairs): size / int(pairs) for pairs, size in cases.items()}
    rows = [
        [
            f"{pairs:,}",
            f"{pairs * size / 1e6:.0f} MB",
            _judged(f"{size / 1e3:.1f} kB", size <= MOST_GROWTH * each[min(each)]),
        ]
        for pairs, size in each.items()
    ]
    return table(["pairs", "peak memory", "for each pair; target: constant"], rows)


def write() -> None:
    results = json.loads((RESULTS / "loading.json").read_bytes())
    for name, make in (("epochs", epochs_table), ("sampling", sampling_table), ("retrieval", retrieval_table)):
        fill("data.md", name, f"{make(results[name]['cases'])}\n\n{hardware(results[name])}.")
