"""Which frames stand for a clip."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import pairwise

_ROUNDING = 1.2  # how far rounded timestamps make the frames of a steady clip differ in length


def evenly(total: int, count: int) -> list[int]:
    """The middle of each of `count` equal stretches; every index if there are fewer."""
    count = min(count, total)
    return [(2 * i + 1) * total // (2 * count) for i in range(count)]


def moments(start: float, end: float, step: float, count: int) -> list[float]:
    """`evenly` in time. Each lies mid-way between two ticks of the usual `step`, clear of rounded timestamps."""
    ticks = max(count, round((end - start) / step))
    return [start + (tick + 0.5) * (end - start) / ticks for tick in evenly(ticks, count)]


def evenly_in_time(starts: Sequence[float], end: float, count: int) -> list[int]:
    """The frame that is on show at each of `count` even moments; every frame if there are no more."""
    gaps = [later - earlier for earlier, later in pairwise([*starts, end])]
    if len(starts) <= count or max(gaps) <= _ROUNDING * min(gaps):
        return evenly(len(starts), count)
    return [bisect_right(starts, moment) - 1 for moment in moments(starts[0], end, min(gaps), count)]
