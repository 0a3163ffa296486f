"""One check: a call on the device against the reference in float64 on the CPU, which the card cannot have spoilt."""

import inspect
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from ....compat.dispatch import OpOverload, TorchDispatchMode, without_modes
from ....kernels.launch import Launch, sending_to
from ....kernels.primitives import dot_precision
from ....kernels.variants import Variant, variant_of
from ...reference import Reference
from ..replay import ALLOCATIONS, Recording
from . import operands

REFERENCE = Reference()
# Of a result's relative error, by the coarsest precision in the call.
TOLERANCE = {torch.float32: 5e-5, torch.float16: 3e-3, torch.bfloat16: 2.4e-2}
TF32_TOLERANCE = 1e-2
# A value next to a half rounds to int8 either way, by its last bits. A product's tolerance grows by these flips.
FLIPS = {torch.float32: 3e-3, torch.float16: 1e-2, torch.bfloat16: 1e-2}
STACKS_OF_TERMS = "LinearGrads.down", "LinearGrads.core", "LinearGrads.up"
# So few sums may all be near zero by chance. They are then judged together with those of more draws.
FEW_VALUES = 256
MORE_DRAWS = 8


class Verdict(NamedTuple):
    variants: Sequence[Variant]
    flaw: str | None


class _CannotRun(Exception):
    """A variant does not compile, load or launch."""


class _Result(NamedTuple):
    name: str
    found: Tensor
    expected: Tensor
    tolerance: float

    @property
    def error(self) -> float:
        """Relative, of the whole or of the worst entry, which may be off by four times as much. NaN is infinite."""
        if self.found.numel() != self.expected.numel():
            return torch.inf
        expected = self.expected.double().flatten()
        off = self.found.double().flatten() - expected
        if not off.any():
            return 0.0
        error = torch.maximum(off.norm() / expected.norm(), off.abs().max() / (4 * expected.abs().max()))
        return torch.inf if error.isnan() else error.item()

    @property
    def is_wrong(self) -> bool:
        return self.error > self.tolerance


def writes_in_place(method: str) -> bool:
    """A method that returns nothing writes its first argument."""
    return inspect.signature(getattr(REFERENCE, method)).return_annotation is None


def _dtypes(arguments: object) -> set[torch.dtype]:
    found = [getattr(leaf, "dtype", leaf) for _, leaf in operands.leaves(arguments)]
    return {dtype for dtype in found if isinstance(dtype, torch.dtype)}


def _flips(dtypes: set[torch.dtype]) -> float:
    return max([FLIPS.get(dtype, 0.0) for dtype in dtypes]) if torch.int8 in dtypes else 0.0


def _tolerance(dtypes: set[torch.dtype]) -> float:
    bounds = [bound for dtype, bound in TOLERANCE.items() if dtype in dtypes]
    if dot_precision(torch.float32) == "tf32":
        bounds.append(TF32_TOLERANCE)
    if torch.backends.cuda.matmul.allow_fp16_accumulation and TOLERANCE[torch.float16] in bounds:
        bounds.append(TOLERANCE[torch.bfloat16])
    return max(bounds, default=0.0)


def _flaw(results: Sequence[_Result]) -> str | None:
    worst = max([result for result in results if result.is_wrong], key=lambda result: result.error, default=None)
    if worst is None:
        return None
    return f"{worst.name} has a relative error of {worst.error:.1e}, where {worst.tolerance:.1e} is allowed"


@contextmanager
def _apart(device: torch.device) -> Iterator[None]:
    """Out of sight of autograd, autocast and the caller's dispatch modes."""
    with without_modes(), torch.no_grad(), torch.autocast(device.type, enabled=False):
        yield


class _Poisoning(TorchDispatchMode):
    """Fills each fresh buffer with NaN, so that what a kernel does not write shows."""

    def __torch_dispatch__(
        self, op: OpOverload, types: object, args: Sequence[object] = (), kwargs: Mapping[str, object] | None = None
    ) -> object:
        result = op(*args, **(kwargs or {}))
        if op.overloadpacket.__name__ in ALLOCATIONS and result.is_floating_point():
            result.fill_(torch.nan)
        return result


class _Trial:
    def __init__(
        self, call: Callable[..., object], method: str, arguments: Sequence[object], device: torch.device, seed: int
    ) -> None:
        self.call = call
        self.method = method
        self.device = device
        self.arguments = inspect.signature(getattr(REFERENCE, method)).bind(*arguments).arguments
        self.generator = torch.Generator().manual_seed(seed)

    def draw(self, size: operands.Size | None) -> list[object]:
        return operands.draw(self.method, self.arguments, size, self.generator)

    def _on_device(self, drawn: list[object], send: Callable[[Launch], Hashable]) -> dict[str, Tensor]:
        arguments = operands.on_device(drawn, self.device)
        with sending_to(send, operands.row_count(self.arguments)), _Poisoning():
            returned = self.call(*arguments)
        return self._named(returned, arguments)

    def _named(self, returned: object, arguments: Sequence[object]) -> dict[str, Tensor]:
        if returned is None:
            returned = arguments[0]
        elif isinstance(returned, tuple) and self.arguments.get("save") is False:
            returned = returned[0]  # the state need not be filled
        named = enumerate(operands.leaves(returned))
        return {f"{index} {name}": leaf for index, (name, leaf) in named if leaf is not None}

    def variants(self, drawn: list[object]) -> list[Variant]:
        """Those that the call would launch."""
        found: list[Variant] = []
        self._on_device(drawn, lambda launch: found.append(variant_of(launch)))
        return found

    def results(self, drawn: list[object]) -> list[_Result]:
        def send(launch: Launch) -> None:
            with without_modes():  # Triton's interpreter runs torch ops of its own
                launch.run()

        # First, since it refuses operands that do not fit together, and a kernel would read past their ends.
        exact = operands.in_float64(drawn)
        wanted = self._named(getattr(REFERENCE, self.method)(*exact), exact)
        del exact
        try:
            found = {key: tensor.cpu() for key, tensor in self._on_device(drawn, send).items()}
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # compilers, loaders and drivers each have their own
            raise _CannotRun(f"{self.method} raised {type(error).__name__}: {str(error)[-300:]}") from error
        results = []
        dtypes = _dtypes(list(self.arguments.values()))
        for key, expected in wanted.items():
            index, _, name = key.partition(" ")
            own = found.get(key, torch.empty(0, device="cpu"))
            if name in STACKS_OF_TERMS:
                own = own.double().sum(0)
            is_product = index == "0"  # y or dx: nothing else passes through int8
            tolerance = _tolerance(dtypes) + _flips(dtypes) * is_product
            results.append(_Result(f"{name or f'result {index}'} of {self.method}", own, expected, tolerance))
        return results


def _joined(draws: Sequence[_Result]) -> _Result:
    found = torch.cat([result.found.flatten() for result in draws])
    expected = torch.cat([result.expected.flatten() for result in draws])
    return draws[0]._replace(found=found, expected=expected)


def _judge(trial: _Trial, drawn: list[object], size: operands.Size | None) -> str | None:
    results = trial.results(drawn)
    wrong = [index for index, result in enumerate(results) if result.is_wrong]
    if wrong and all(results[index].expected.numel() <= FEW_VALUES for index in wrong):
        draws = [results, *(trial.results(trial.draw(size)) for _ in range(MORE_DRAWS))]
        results = [_joined([each[index] for each in draws]) for index in wrong]
    return _flaw(results)


def try_variant(
    variant: Variant, call: Callable[..., object], method: str, arguments: Sequence[object], device: torch.device
) -> Verdict:
    """The verdict is on all the variants that the trial launches."""
    trial = _Trial(call, method, arguments, device, seed=int(variant.digest[:8], 16))
    with _apart(device):
        for size in operands.SIZES:
            try:
                drawn = trial.draw(size)
                if variant in (variants := trial.variants(drawn)):
                    return Verdict(variants, _judge(trial, drawn, size))
            except _CannotRun as error:
                return Verdict(variants, str(error))
            except RuntimeError as error:  # an activation that `operands` does not know by name has kept its rows
                if size is None or isinstance(error, torch.OutOfMemoryError):
                    raise
    return Verdict([variant], f"{method} does not launch it on other values, so it cannot be checked")


def judge_replay(
    recording: Recording, arguments: Sequence[Tensor | None], expected: Sequence[Tensor]
) -> Verdict | None:
    """None if the step has overflowed, and shows nothing. The two need not be equal: attention sums in any order."""
    device = next(tensor.device for tensor in arguments if tensor is not None)
    dtypes = _dtypes([*arguments, *expected])
    if torch.int8 in dtypes:  # each later product rounds what the flips of the last have moved
        dtypes.add(torch.bfloat16)
    with _apart(device):
        flaws = []
        for index, (found, wanted) in enumerate(zip(recording.replay(arguments), expected, strict=True)):
            if found.is_floating_point() or found.dtype == torch.bool:  # the others are attention's unused seeds
                result = _Result(f"result {index}", found.cpu(), wanted.cpu(), _tolerance(dtypes))
                if not result.expected.isfinite().all():
                    return None
                if not torch.equal(result.found, result.expected):
                    flaws.append(_flaw([result]))
    return Verdict([recording.variant], next(filter(None, flaws), None))
