"""The tables of what a step on Triton asks of the host and the device."""

from collections import Counter
from collections.abc import Mapping
from typing import TYPE_CHECKING

from ..results import FLOOR, OURS, RIVALS
from .page import hardware, if_older, table

if TYPE_CHECKING:  # importing it puts Triton in its interpreter
    from ..host import Counts, HostTimes

TITLES = RIVALS | {FLOOR: "frozen"}
LIBRARIES = {"mm": "cuBLAS", "addmm": "cuBLAS", "addmm_": "cuBLAS", "rand": "dropout's noise"}


def _kind(name: str) -> str:
    if name.startswith("`"):
        return name
    return LIBRARIES.get(name, "attention" if "attention" in name else "other torch ops")


def _by_kind(counts: Mapping[str, int]) -> Counter[str]:
    totals = Counter[str]()
    for name, count in counts.items():
        totals[_kind(name)] += count
    return totals


def _totals(model: str, rivals: Mapping[str, "Counts"]) -> str:
    launches, moved = ([sum(own[what].values()) for own in rivals.values()] for what in ("launches", "bytes"))
    sizes = [f"{size / 1e9:.1f} GB, {size / moved[0]:.2f}" for size in moved]
    rows = [["launches", *launches], ["bytes moved", *sizes]]
    return table([f"a step of {model}", *(TITLES[name] for name in rivals)], rows)


def _shares(model: str, rivals: Mapping[str, "Counts"]) -> str:
    ours = [(_by_kind(rivals[name]["launches"]), _by_kind(rivals[name]["bytes"])) for name in (OURS, "int8")]
    rows = [
        [kind, *(f"{counts[kind]} / {sizes[kind] / 1e9:.2f}" if counts[kind] else "" for counts, sizes in ours)]
        for kind, _ in (ours[0][1] | ours[1][1]).most_common()
    ]
    return table([f"{model}: launches / GB", TITLES[OURS], TITLES["int8"]], rows)


def section(times: "HostTimes", counts: Mapping[str, Mapping[str, "Counts"]]) -> str:
    row = ["host time", *(f"{time['milliseconds']:.1f} ms, {time['ratio']:.2f}" for time in times["rivals"].values())]
    host = table([f"a step of ViT-B{if_older(times, times)}", *(TITLES[name] for name in times["rivals"])], [row])
    tables = [write(model, rivals) for model, rivals in counts.items() for write in (_totals, _shares)]
    return "\n\n".join([f"The host is {hardware(times)}.", host, *tables])
