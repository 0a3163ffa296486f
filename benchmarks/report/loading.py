"""The tables of docs/data.md: what reading data costs."""

import json

from ..machine import RESULTS
from .page import fill, hardware, table


def epochs_table(cases: dict[str, dict[str, float]]) -> str:
    rows = [[name, f"{case['uncached']:.0%}", f"{case['cached']:.1%}"] for name, case in cases.items()]
    return table(["share of an epoch spent loading", "`--cache-gb 0`", "cached"], rows)


def sampling_table(cases: dict[str, dict]) -> str:
    rows = [
        [name, *(f"{time:.0f} ms" for time in case["milliseconds"]), f"{case['ratio']:.2f}"]
        for name, case in cases.items()
    ]
    return table(["eight frames from", "10 s", "100 s", "ratio"], rows)


def retrieval_table(cases: dict[str, int]) -> str:
    rows = [
        [f"{int(pairs):,}", f"{size / 1e6:.0f} MB", f"{size / int(pairs) / 1e3:.1f} kB"]
        for pairs, size in cases.items()
    ]
    return table(["pairs", "peak memory", "for each pair"], rows)


def write() -> None:
    results = json.loads((RESULTS / "loading.json").read_bytes())
    for name, make in (("epochs", epochs_table), ("sampling", sampling_table), ("retrieval", retrieval_table)):
        fill("data.md", name, f"{make(results[name]['cases'])}\n\n{hardware(results[name])}.")
