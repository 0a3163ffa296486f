"""The tables of a pool's mixed batch beside PEFT's, and of what more adapters cost."""

import statistics
from typing import TYPE_CHECKING

from ..results import FLOOR, OURS, ratio
from .page import hardware, table

if TYPE_CHECKING:
    from ..pool import PoolCosts

RIVALS = {OURS: "pool, TT", "lora": "pool, LoRA", "no adapter": "pool, no adapter", "peft": "PEFT, LoRA"}


def _mixed_batch(costs: "PoolCosts") -> str:
    rows = [
        [
            precision,
            f"{statistics.median(result['rivals'][FLOOR]['microseconds']) / 1000:.0f} ms",
            *(f"{ratio(result, rival):.2f}" for rival in RIVALS),
        ]
        for precision, result in costs["mixed"].items()
    ]
    return table(["time / the plain batch's", "plain batch", *RIVALS.values()], rows)


def _growth(costs: "PoolCosts") -> str:
    growth = costs["growth"]
    batches = ", ".join(f"{ratio(growth['batch'], size, OURS):.2f}" for size in ("1000", "10000"))
    loads = ", ".join(f"{time:.1f}" for time in growth["load_milliseconds"].values())
    launches = ", ".join(map(str, sorted(set(costs["launches"].values()))))
    rows = [
        ["the batch's time with 1,000 and with 10,000 loaded / with 32", batches],
        ["memory for 1,000 adapters", f"{costs['megabytes']:.0f} MB"],
        ["loading one more, with 32, 1,000 and 10,000 loaded", f"{loads} ms"],
        [f"Triton launches in each of {len(costs['launches'])} different mixes", launches],
    ]
    return table(["with more adapters", "measured"], rows)


def section(costs: "PoolCosts") -> str:
    return "\n\n".join([f"On {hardware(costs)}:", _mixed_batch(costs), _growth(costs)])
