"""The raw times: one file for each kind of machine, and one case to a line."""

import json
import statistics
from collections.abc import Collection
from pathlib import Path
from typing import NotRequired, TypedDict

from .machine import Machine, describe, results_name

OURS, FLOOR, LIMIT = "pyfact", "floor", "limit"
# Every rival of `make bench`, with its title in the tables.
RIVALS = {
    FLOOR: "floor",
    LIMIT: "limit",
    OURS: "pyfact",
    "lora": "pyfact LoRA",
    "int8": "pyfact int8",
    "int8-lora": "pyfact LoRA int8",
    "fused": "our GEMM",
    "cublas": "cuBLAS",
    "library": "pyfact on torch's GEMM",
    "bf16": "pyfact under autocast",
    "unfused": "unfused",
    "unfolded": "unfolded",
    "compiled": "torch.compile",
    "addmm": "addmm_",
    "eager": "eager",
    "peft": "PEFT LoRA",
    "peft-compiled": "PEFT compiled",
    "peft-chunked": "PEFT, chunked loss",
    "peft-bnb8": "PEFT on LLM.int8",
    "peft-nf4": "PEFT on NF4",
    "peft-torchao": "PEFT on torchao int8",
    "oneDNN": "oneDNN",
    "int-mm": "`_int_mm`",
    "qlinear": "oneDNN int8",
}


class Timing(TypedDict):
    microseconds: list[float | None]  # one for each round; None where it sat the round out
    saved_bytes: NotRequired[int]
    peak_bytes: NotRequired[int]
    weight_bytes: NotRequired[int]
    cosine: NotRequired[float]


class Result(TypedDict):
    tags: dict[str, str | int | None]
    rivals: dict[str, Timing]


class Recorded(Result):
    threads: int
    versions: dict[str, str]


class Speeds(Machine):
    """Its threads and versions are those of the case that was measured last."""

    cases: dict[str, Recorded]


def ratio(result: Result, rival: str, over: str = FLOOR) -> float:
    """The median, over the rounds that had both, of one rival's time over another's in the same round."""
    pairs = zip(*(result["rivals"][name]["microseconds"] for name in (rival, over)), strict=True)
    return statistics.median(a / b for a, b in pairs if a is not None and b is not None)


def saved_ratio(result: Result, rival: str = OURS, over: str = FLOOR) -> float:
    return result["rivals"][rival]["saved_bytes"] / result["rivals"][over]["saved_bytes"]


def summary(result: Result) -> str:
    first = next(iter(result["rivals"]))
    return ", ".join(f"{name} {ratio(result, name, first):.2f}" for name in result["rivals"])


def record(folder: Path, name: str, result: Result, existing: Collection[str]) -> None:
    """Keeps this device's results of the other cases that are `existing`, each with its own versions."""
    file, machine = folder / results_name(), describe()
    earlier = json.loads(file.read_bytes())["cases"] if file.exists() else {}
    cases = {key: value for key, value in earlier.items() if key in existing}
    cases[name] = {"threads": machine["threads"], "versions": machine["versions"], **result}
    lines = ",\n".join(f"{json.dumps(key)}: {json.dumps(value, separators=(',', ':'))}" for key, value in cases.items())
    folder.mkdir(parents=True, exist_ok=True)
    draft = file.with_suffix(".part")
    draft.write_text(f'{json.dumps(machine)[:-1]}, "cases": {{\n{lines}\n}}}}\n')
    draft.replace(file)
