"""Checks a case's rivals against each other, then times them in turn and weighs their memory."""

import gc
import itertools
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

import torch
from torch import Tensor
from torch.profiler import ProfilerActivity, profile

from pyfact import processor

from .checks import Results, check_cosine, check_each
from .results import FLOOR, LIMIT, OURS, RIVALS, Result, Timing

SLOW_TURNS = 3  # a slow rival takes part in one round of so many
Function = TypeVar("Function", bound=Callable[..., object])


@dataclass(frozen=True)
class Setup:
    device: str
    precision: str  # "fp32", "bf16", or "autocast": bf16 products on fp32 weights
    batch: int  # images of 197 tokens
    tiny: bool = False  # a rehearsal: small shapes, and no compiler
    left_out: frozenset[str] = frozenset()  # rivals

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

    def on_plain_weights(self) -> list["Setup"]:
        """Each precision but autocast."""
        return [setup for setup in self.in_each_precision() if setup.precision != "autocast"]

    @property
    def is_quickest(self) -> bool:
        """Whether this is the best that the stock models can do here, and so what int8 is set against."""
        has_bf16 = self.device == "cuda" or processor.is_native(torch.bfloat16)
        return self.tiny or self.precision == ("bf16" if has_bf16 else "fp32")

    def with_only(self, *rivals: str) -> "Setup":
        """The floor and pyfact always stay."""
        return replace(self, left_out=self.left_out | RIVALS.keys() - {FLOOR, OURS, *rivals})

    def build(self, makers: "Makers") -> dict[str, "Rival"]:
        """A rival that is left out costs nothing."""
        return {name: make() for name, make in makers.items() if name not in self.left_out}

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
    least_cosine: float | None = None  # judges a rival that is not meant to give `expected` to the last digits
    is_slow: bool = False  # then it takes part in few rounds, and its memory is not weighed
    weight_bytes: int | None = None  # of its blocks' frozen tensors

    def __call__(self) -> Sequence[Tensor]:
        with torch.set_grad_enabled(bool(self.inputs)):
            output = self.forward()
        grads = torch.autograd.grad(output, self.inputs, self.upstream) if self.inputs else ()
        if self.finish:
            self.finish(grads)
        return output, *grads


Makers = Mapping[str, Callable[[], Rival]]


@dataclass
class Case:
    name: str
    setup: Setup
    build: Callable[[Setup], dict[str, Rival]]
    tags: dict[str, str | int | None] = field(default_factory=dict)
    seconds: float = 8.0  # of timing, for all rivals together
    least_rounds: int = 7
    as_graphs: bool = False  # time replays of CUDA graphs, which leave the host out

    @property
    def is_weighed(self) -> bool:
        """Whether the tables show its memory."""
        return self.tags.get("op") in ("step", "captions")


def check(rivals: dict[str, Rival], setup: Setup) -> dict[str, float]:
    """Runs each rival once. Returns the cosines of those that are judged by one."""
    cosines = {}
    for name, rival in rivals.items():
        if rival.expected is None:
            rival()
        elif rival.least_cosine is None:
            check_each(name, rival, rival.expected, rival.yardstick, setup.product_dtype)
        else:
            cosines[name] = check_cosine(name, rival, rival.expected, rival.least_cosine)
    return cosines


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


def saved_and_peak_bytes(rival: Rival, device: str) -> tuple[int, int]:
    """Saved is what autograd keeps for the backward pass, less what outlives the call: the weights and the inputs."""
    alive = weakref.WeakKeyDictionary[torch.UntypedStorage, int]()
    after_forward = []

    def note(tensor: Tensor) -> Tensor:
        alive[tensor.untyped_storage()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    def forward() -> Tensor:
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            output = rival.forward()
        after_forward.append(sum(alive.values()))
        return output

    peak = peak_bytes(replace(rival, forward=forward), device)
    gc.collect()
    return after_forward[0] - sum(alive.values()), peak


class Race:
    """One case, checked and warm. Each round times every rival once, in an order that rotates."""

    def __init__(self, case: Case) -> None:
        setup = case.setup
        torch.compiler.reset()
        gc.collect()  # the last case's models hold gigabytes in cycles
        torch.manual_seed(0)
        self.case = case
        self.setup = setup
        self.rivals = {name: rival for name, rival in case.build(setup).items() if name not in setup.left_out}
        with torch._inductor.config.patch(fallback_random=True):
            self.cosines = check(self.rivals, setup)
        self.timed = {name: as_graph(rival) if case.as_graphs else rival for name, rival in self.rivals.items()}
        once = seconds_of(self.timed[OURS], setup.device, 1)
        self.repeats = 1 if setup.tiny else max(1, round(0.01 / once))
        fitting = round(case.seconds / (once * self.repeats * len(self.rivals)))
        self.rounds = 1 if setup.tiny else max(case.least_rounds, fitting)
        self.times: dict[str, list[float | None]] = {name: [] for name in self.rivals}

    def run_round(self) -> None:
        names, turn = list(self.rivals), len(self.times[OURS])
        order = names[turn % len(names) :] + names[: turn % len(names)]
        for name in order if turn // len(names) % 2 else reversed(order):
            if self.rivals[name].is_slow and turn % SLOW_TURNS:
                self.times[name].append(None)
            else:
                self.times[name].append(round(1e6 * seconds_of(self.timed[name], self.setup.device, self.repeats), 1))

    def _timing(self, name: str) -> Timing:
        rival = self.rivals[name]
        timing: Timing = {"microseconds": self.times[name]}
        if self.case.is_weighed and name != LIMIT and not rival.is_slow:
            timing["saved_bytes"], timing["peak_bytes"] = saved_and_peak_bytes(rival, self.setup.device)
        if rival.weight_bytes is not None:
            timing["weight_bytes"] = rival.weight_bytes
        if name in self.cosines:
            timing["cosine"] = round(self.cosines[name], 5)
        return timing

    def result(self) -> Result:
        tags = {**self.case.tags, "precision": self.setup.precision, "graphs": self.case.as_graphs}
        return {"tags": tags, "rivals": {name: self._timing(name) for name in self.rivals}}
