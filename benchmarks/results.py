"""The raw times: one file for each kind of machine, and one case to a line."""

import json
import statistics
from pathlib import Path
from typing import TypedDict

from .machine import Machine, describe, results_name

OURS, FLOOR, LIMIT = "pyfact", "floor", "limit"


class Timing(TypedDict):
    microseconds: list[float]  # one for each round
    saved_bytes: int
    peak_bytes: int


class Result(TypedDict):
    tags: dict[str, str | int | None]
    rivals: dict[str, Timing]


class Speeds(Machine):
    cases: dict[str, Result]


def ratio(result: Result, rival: str, over: str = FLOOR) -> float:
    """The median over the rounds of one rival's time over another's in the same round."""
    pairs = zip(*(result["rivals"][name]["microseconds"] for name in (rival, over)), strict=True)
    return statistics.median(a / b for a, b in pairs)


def saved_ratio(result: Result, rival: str = OURS) -> float:
    return result["rivals"][rival]["saved_bytes"] / result["rivals"][FLOOR]["saved_bytes"]


def summary(result: Result) -> str:
    first = next(iter(result["rivals"]))
    return ", ".join(f"{name} {ratio(result, name, first):.2f}" for name in result["rivals"])


def record(folder: Path, name: str, result: Result) -> None:
    """Keeps the other cases that were measured with the same device and versions."""
    file, header = folder / results_name(), describe()
    earlier = json.loads(file.read_bytes()) if file.exists() else {}
    cases = (earlier.pop("cases", {}) if earlier.items() >= header.items() else {}) | {name: result}
    lines = ",\n".join(f"{json.dumps(key)}: {json.dumps(value, separators=(',', ':'))}" for key, value in cases.items())
    folder.mkdir(parents=True, exist_ok=True)
    draft = file.with_suffix(".part")
    draft.write_text(f'{json.dumps(header)[:-1]}, "cases": {{\n{lines}\n}}}}\n')
    draft.replace(file)
