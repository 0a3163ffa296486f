"""The table of a model of Llama 2 7B's shape in training."""

from collections.abc import Mapping

from ..large_model import Run, tokens_a_second
from ..results import OURS
from .page import hardware, if_older, table

TITLES = {OURS: "pyfact in int8", "peft-nf4": "PEFT on NF4"}


def section(runs: Mapping[str, Run]) -> str:
    latest = runs.get(OURS) or next(iter(runs.values()))
    rows = [
        [
            f"{TITLES[name]}: {run['layers']} layers, {run['tokens']} tokens{if_older(run, latest)}",
            f"{tokens_a_second(run):.1f}",
            *(f"{run[size] / 1e9:.1f}" for size in ("peak_bytes", "peak_anonymous_bytes", "loaded_bytes")),
            f"{run['load_seconds']:.0f}",
        ]
        for name, run in runs.items()
    ]
    header = ["LoRA", "tokens a second", "peak resident, GB", "peak anonymous, GB", "once loaded, GB", "loading, s"]
    return f"On {hardware(latest)}:\n\n{table(header, rows)}"
