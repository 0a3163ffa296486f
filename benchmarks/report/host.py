"""The tables of what a step on Triton asks of the host and the device."""

from collections import Counter
from collections.abc import Mapping
from typing import TYPE_CHECKING

from ..results import FLOOR, OURS
from .page import hardware, table

if TYPE_CHECKING:  # importing it puts Triton in its interpreter
    from ..host import HostCosts

LIBRARIES = {"mm": "cuBLAS", "addmm": "cuBLAS", "addmm_": "cuBLAS", "rand": "dropout's noise"}
KERNELS = "project", "gradients", "sum_terms"


def _by_kind(counts: Mapping[str, int]) -> Counter[str]:
    totals = Counter[str]()
    for name, count in counts.items():
        named = f"`{name}`" if name in KERNELS else "attention" if "attention" in name else "other torch ops"
        totals[LIBRARIES.get(name, named)] += count
    return totals


def section(costs: "HostCosts") -> str:
    rivals = [costs["rivals"][name] for name in (FLOOR, OURS, "peft")]
    launches, moved = ([sum(cost[what].values()) for cost in rivals] for what in ("launches", "bytes"))
    rows = [
        ["host time", *(f"{cost['milliseconds']:.1f} ms, {cost['time_ratio']:.2f}" for cost in rivals)],
        ["launches", *launches],
        ["bytes moved", *(f"{size / 1e9:.1f} GB, {size / moved[0]:.2f}" for size in moved)],
    ]
    counts, sizes = _by_kind(rivals[1]["launches"]), _by_kind(rivals[1]["bytes"])
    shares = [[kind, counts[kind], f"{size / 1e9:.2f}"] for kind, size in sizes.most_common()]
    return "\n\n".join(
        [
            f"The host is {hardware(costs)}.",
            table(["a ViT-B step", "frozen", "pyfact", "PEFT LoRA"], rows),
            table(["pyfact's share", "launches", "GB"], shares),
        ]
    )
