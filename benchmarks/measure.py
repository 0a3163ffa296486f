"""Checks a case's rivals against each other, then times them in turn and weighs their memory."""

import itertools
import json
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.profiler import ProfilerActivity, profile

from .machine import describe

OURS, FLOOR = "pyfact", "floor"


@dataclass(frozen=True)
class Setup:
    device: str
    dtype: torch.dtype
    batch: int  # images of 197 tokens
    tiny: bool = False  # a rehearsal: small shapes, and no compiler

    @staticmethod
    def usual() -> "Setup":
        return Setup("cuda", torch.bfloat16, 64) if torch.cuda.is_available() else Setup("cpu", torch.float32, 8)

    @property
    def rows(self) -> int:
        return 197 * self.batch

    def random(self, *shape: int, fan_in: int = 1, trained: bool = False) -> Tensor:
        return (torch.randn(shape, device=self.device) / fan_in**0.5).to(self.dtype).requires_grad_(trained)

    def compile(self, function: Any) -> Any:
        return function if self.tiny else torch.compile(function, dynamic=False)


@dataclass
class Rival:
    """`forward` is timed with the gradients of `inputs`, if there are any, and then with `finish`."""

    forward: Callable[[], Tensor]
    inputs: Sequence[Tensor] = ()
    expected: Callable[[], Sequence[Tensor]] | None = None  # its results' leading entries; None for a floor
    finish: Callable[[Sequence[Tensor]], object] | None = None
    upstream: Tensor | None = None

    def __call__(self) -> Sequence[Tensor]:
        with torch.set_grad_enabled(bool(self.inputs)):
            output = self.forward()
        grads = torch.autograd.grad(output, self.inputs, self.upstream) if self.inputs else ()
        if self.finish:
            self.finish(grads)
        return output, *grads


@dataclass
class Case:
    name: str
    build: Callable[[], dict[str, Rival]]
    tags: dict[str, Any] = field(default_factory=dict)
    seconds: float = 8.0  # of timing, for all rivals together
    least_rounds: int = 7


def check(rivals: dict[str, Rival], setup: Setup) -> None:
    tolerance = 2e-3 if setup.dtype == torch.float32 else 8e-2  # a whole model's gradients, and ReLUs that flip
    for name, rival in rivals.items():
        # One seed gives all rivals the same dropout mask, if the compiler is told to use torch's generator.
        torch.manual_seed(0)
        results = rival()
        if rival.expected:
            torch.manual_seed(0)
            for index, (actual, expected) in enumerate(zip(results, rival.expected(), strict=False)):
                error = (actual.float() - expected.float()).norm() / expected.float().norm()
                if not error <= tolerance:
                    raise AssertionError(f"{name}: result {index} is off by {error:.1e}")


def seconds_of(rival: Rival, device: str, repeats: int) -> float:
    if device == "cpu":
        start = time.perf_counter()
        for _ in range(repeats):
            rival()
        return (time.perf_counter() - start) / repeats
    begin, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda.synchronize()
    begin.record()
    for _ in range(repeats):
        rival()
    end.record()
    end.synchronize()
    return begin.elapsed_time(end) / 1000 / repeats


def saved_bytes(rival: Rival) -> int:
    """What autograd keeps for the backward pass, weights aside."""
    storages = {}

    def note(tensor: Tensor) -> Tensor:
        if not isinstance(tensor if tensor._base is None else tensor._base, torch.nn.Parameter):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    if rival.inputs:
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            rival.forward()
    return sum(storages.values())


def peak_bytes(rival: Rival, device: str) -> int:
    """The most that one call has allocated at a time."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        rival()
        return torch.cuda.max_memory_allocated() - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        rival()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(itertools.accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


class Race:
    """One case, checked and warm. Each round times every rival once, in an order that rotates."""

    def __init__(self, case: Case, setup: Setup) -> None:
        torch.compiler.reset()
        torch.manual_seed(0)
        self.case, self.setup, self.rivals = case, setup, case.build()
        with torch._inductor.config.patch(fallback_random=True):
            check(self.rivals, setup)
        once = {name: seconds_of(rival, setup.device, 1) for name, rival in self.rivals.items()}
        self.repeats = 1 if setup.tiny else max(1, round(0.01 / once[OURS]))
        self.rounds = (
            1 if setup.tiny else max(case.least_rounds, round(case.seconds / sum(once.values()) / self.repeats))
        )
        self.times: dict[str, list[float]] = {name: [] for name in self.rivals}

    def run_round(self) -> None:
        names, turn = list(self.rivals), len(self.times[OURS])
        order = names[turn % len(names) :] + names[: turn % len(names)]
        for name in order if turn // len(names) % 2 else reversed(order):
            self.times[name].append(seconds_of(self.rivals[name], self.setup.device, self.repeats))

    def result(self) -> dict[str, Any]:
        rivals = {
            name: {
                "microseconds": [round(1e6 * seconds, 1) for seconds in self.times[name]],
                "saved_bytes": saved_bytes(rival),
                "peak_bytes": peak_bytes(rival, self.setup.device),
            }
            for name, rival in self.rivals.items()
        }
        return {**self.case.tags, "rivals": rivals}


def ratio(result: dict[str, Any], rival: str, over: str = FLOOR) -> float:
    """The median over the rounds of one rival's time over another's in the same round."""
    pairs = zip(*(result["rivals"][name]["microseconds"] for name in (rival, over)), strict=True)
    return statistics.median(a / b for a, b in pairs)


def summary(result: dict[str, Any]) -> str:
    first = next(iter(result["rivals"]))
    return ", ".join(f"{name} {ratio(result, name, first):.2f}" for name in result["rivals"])


def record(folder: Path, setup: Setup, name: str, result: dict[str, Any]) -> None:
    """Keeps the other cases that were measured with the same device and versions. One case to a line."""
    file, header = folder / f"speed-{setup.device}.json", describe() | {"dtype": str(setup.dtype), "batch": setup.batch}
    earlier = json.loads(file.read_bytes()) if file.exists() else {}
    cases = (earlier.pop("cases", {}) if earlier.items() >= header.items() else {}) | {name: result}
    lines = ",\n".join(f"{json.dumps(key)}: {json.dumps(value, separators=(',', ':'))}" for key, value in cases.items())
    folder.mkdir(parents=True, exist_ok=True)
    file.write_text(f'{json.dumps(header)[:-1]}, "cases": {{\n{lines}\n}}}}\n')
