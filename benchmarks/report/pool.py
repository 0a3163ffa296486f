"""The tables of a pool's targets, and of its mixed batch beside PEFT's."""

import statistics
from typing import TYPE_CHECKING

from ..results import FLOOR, OURS, ratio
from .page import hardware, table

if TYPE_CHECKING:
    from ..pool import PoolCosts

MOST_TIME, MOST_MEGABYTES = 1.05, 250
NOISE = 1.03  # two rivals that do the same work differ by up to this much
RIVALS = {OURS: "pool, TT", "lora": "pool, LoRA", "no adapter": "pool, no adapter", "peft": "PEFT, LoRA"}


def _row(what: str, target: str, measured: str, is_met: bool) -> list[str]:
    return [what, target, measured if is_met else f"**{measured}, missed**"]


def section(costs: "PoolCosts") -> str:
    mixed, growth, launches = costs["mixed"], costs["growth"], sorted(set(costs["launches"].values()))
    times = {precision: ratio(result, OURS) for precision, result in mixed.items()}
    larger = [ratio(growth["batch"], size, OURS) for size in ("1000", "10000")]
    megabytes, loads = costs["megabytes"], list(growth["load_milliseconds"].values())
    targets = [
        _row(
            "32 different adapters / the stock model's plain batch",
            f"≤ {MOST_TIME}",
            ", ".join(f"{time:.2f} in {precision}" for precision, time in times.items()),
            max(times.values()) <= MOST_TIME,
        ),
        _row(
            "that batch with 1,000 and with 10,000 loaded / with 32",
            "no slower",
            ", ".join(f"{time:.2f}" for time in larger),
            max(larger) <= NOISE,
        ),
        _row("memory for 1,000 adapters", f"≤ {MOST_MEGABYTES} MB", f"{megabytes:.0f} MB", megabytes <= MOST_MEGABYTES),
        _row(
            "loading one more, with 32, 1,000 and 10,000 loaded",
            "does not grow",
            ", ".join(f"{time:.1f}" for time in loads) + " ms",
            max(loads) <= NOISE * loads[0],
        ),
        _row(
            f"Triton launches in {len(costs['launches'])} different mixes",
            "the same",
            ", ".join(map(str, launches)),
            len(launches) == 1,
        ),
    ]
    rivals = [
        [
            precision,
            f"{statistics.median(result['rivals'][FLOOR]['microseconds']) / 1000:.0f} ms",
            *(f"{ratio(result, rival):.2f}" for rival in RIVALS),
        ]
        for precision, result in mixed.items()
    ]
    return "\n\n".join(
        [
            f"On {hardware(costs)}:",
            table(["", "target", "measured"], targets),
            table(["time / the plain batch's", "plain batch", *RIVALS.values()], rivals),
        ]
    )
