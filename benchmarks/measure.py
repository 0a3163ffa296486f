"""Checks a case's rivals against each other, then times them in turn and weighs their memory."""

import gc
import itertools
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

import torch
from torch import Tensor
from torch.profiler import ProfilerActivity, profile

from pyfact import processor

from .results import OURS, Result, Timing

Results = Callable[[], Sequence[Tensor]]
Function = TypeVar("Function", bound=Callable[..., object])


@dataclass(frozen=True)
class Setup:
    device: str
    precision: str  # "fp32", "bf16", or "autocast": bf16 products on fp32 weights
    batch: int  # images of 197 tokens
    tiny: bool = False  # a rehearsal: small shapes, and no compiler

    @staticmethod
    def usual() -> "Setup":
        return Setup("cuda", "bf16", 64) if torch.cuda.is_available() else Setup("cpu", "fp32", 8)

    def in_each_precision(self) -> list["Setup"]:
        """The usual one comes first."""
        if self.tiny:
            return [self]
        if self.device == "cuda":
            return [self, replace(self, precision="autocast")]
        halves = ["bf16", "autocast"] if processor.is_native(torch.bfloat16) else []
        return [self, *(replace(self, precision=precision) for precision in halves)]

    @property
    def dtype(self) -> torch.dtype:
        """Of the weights and the inputs."""
        return torch.bfloat16 if self.precision == "bf16" else torch.float32

    @property
    def product_dtype(self) -> torch.dtype:
        return torch.float32 if self.precision == "fp32" else torch.bfloat16

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device, torch.bfloat16, enabled=self.precision == "autocast")

    @property
    def rows(self) -> int:
        return 197 * self.batch

    def random(self, *shape: int, fan_in: int = 1, trained: bool = False) -> Tensor:
        return (torch.randn(shape, device=self.device) / fan_in**0.5).to(self.dtype).requires_grad_(trained)

    def compile(self, function: Function) -> Function:
        return function if self.tiny else torch.compile(function, dynamic=False)


@dataclass
class Rival:
    """`forward` is timed with the gradients of `inputs`, if there are any, and then with `finish`."""

    forward: Callable[[], Tensor]
    inputs: Sequence[Tensor] = ()
    expected: Results | None = None  # its results' leading entries; None for a floor
    finish: Callable[[Sequence[Tensor]], object] | None = None
    upstream: Tensor | None = None
    yardstick: Results | None = None  # eager code in the same dtype, where `expected` is in a wider one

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
    setup: Setup
    build: Callable[[Setup], dict[str, Rival]]
    tags: dict[str, str | int | None] = field(default_factory=dict)
    seconds: float = 8.0  # of timing, for all rivals together
    least_rounds: int = 7
    as_graphs: bool = False  # time replays of CUDA graphs, which leave the host out


def _errors(results: Results, expected: Results) -> list[Tensor]:
    """One seed gives all rivals the same dropout mask, if the compiler is told to use torch's generator."""
    torch.manual_seed(0)
    actual = results()
    torch.manual_seed(0)
    pairs = zip(actual, expected(), strict=False)
    return [(a.float() - e.float()).norm() / e.float().norm() for a, e in pairs]


def check(rivals: dict[str, Rival], setup: Setup) -> None:
    tolerance = 2e-3 if setup.precision == "fp32" else 8e-2  # a whole model's gradients, and ReLUs that flip
    for name, rival in rivals.items():
        if rival.expected is None:
            rival()
            continue
        errors = _errors(rival, rival.expected)
        bounds: list[float | Tensor] = [tolerance] * len(errors)
        if rival.yardstick is not None:  # eager may be lucky in a loss, so one rounding is always allowed
            rounding = torch.finfo(setup.product_dtype).eps
            bounds = [(2 * error).clamp(min=rounding) for error in _errors(rival.yardstick, rival.expected)]
        for index, (error, bound) in enumerate(zip(errors, bounds, strict=True)):
            if not error <= bound:
                raise AssertionError(f"{name}: result {index} is off by {error:.1e}, and {bound:.1e} is allowed")


def as_graph(rival: Rival) -> Callable[[], None]:
    with torch.cuda.stream(torch.cuda.Stream()):  # a capture must not be the first run off the default stream
        rival()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        rival()
    return graph.replay


def seconds_of(rival: Callable[[], object], device: str, repeats: int) -> float:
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

    def __init__(self, case: Case) -> None:
        setup = case.setup
        torch.compiler.reset()
        gc.collect()  # the last case's models hold gigabytes in cycles
        torch.manual_seed(0)
        self.case, self.setup, self.rivals = case, setup, case.build(setup)
        with torch._inductor.config.patch(fallback_random=True):
            check(self.rivals, setup)
        self.timed = {name: as_graph(rival) if case.as_graphs else rival for name, rival in self.rivals.items()}
        once = {name: seconds_of(rival, setup.device, 1) for name, rival in self.timed.items()}
        self.repeats = 1 if setup.tiny else max(1, round(0.01 / once[OURS]))
        self.rounds = (
            1 if setup.tiny else max(case.least_rounds, round(case.seconds / sum(once.values()) / self.repeats))
        )
        self.times: dict[str, list[float]] = {name: [] for name in self.rivals}

    def run_round(self) -> None:
        names, turn = list(self.rivals), len(self.times[OURS])
        order = names[turn % len(names) :] + names[: turn % len(names)]
        for name in order if turn // len(names) % 2 else reversed(order):
            self.times[name].append(seconds_of(self.timed[name], self.setup.device, self.repeats))

    def result(self) -> Result:
        rivals: dict[str, Timing] = {
            name: {
                "microseconds": [round(1e6 * seconds, 1) for seconds in self.times[name]],
                "saved_bytes": saved_bytes(rival),
                "peak_bytes": peak_bytes(rival, self.setup.device),
            }
            for name, rival in self.rivals.items()
        }
        tags = {**self.case.tags, "precision": self.setup.precision, "graphs": self.case.as_graphs}
        return {"tags": tags, "rivals": rivals}
