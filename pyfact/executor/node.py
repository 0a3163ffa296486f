"""A plan as one autograd node, over two registered ops that torch.compile does not look into."""

import functools
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from .. import backends
from ..calls import Call
from ..calls.slots import Slot
from ..compat.dispatch import is_dispatch_watched
from ..compat.torch import is_batch_of_gradients, is_exporting, is_transformed, is_view
from .plan import Plan, to_plain, to_text
from .schedule import Schedule, schedule_for

Result = TypeVar("Result")
Direction = Callable[..., list[Tensor]]  # a method of Schedule

_PLAIN_TYPES = frozenset({Tensor, torch.nn.Parameter, type(None)})
_library = torch.library.Library("pyfact", "DEF")


def needs_plain_ops() -> bool:
    """An exported program must run without this package. torch.func and forward-mode AD cannot see into our nodes."""
    return is_transformed() or is_exporting() or torch.jit.is_tracing()


def as_given(device: torch.device, real: bool, work: Callable[[], Result]) -> Result:
    """Kernels run on the tensors' own device, in the dtypes that the plan names."""
    kind = device.type
    if kind != "meta" and torch.is_autocast_enabled(kind):
        with torch.autocast(kind, enabled=False):
            return as_given(device, real, work)
    if real and kind == "cuda" and device.index != torch.cuda.current_device():
        with torch.cuda.device(device):
            return work()
    return work()


def _unshared(results: Sequence[Tensor], arguments: Sequence[Tensor | None]) -> list[Tensor]:
    """An op may return no view, no argument and no tensor twice."""
    seen, own = set(map(id, arguments)), []
    for result in results:
        identity = id(result)
        own.append(result.clone() if identity in seen else result.detach() if is_view(result) else result)
        seen.add(identity)
    return own


def _run(schedule: Schedule, direction: Direction, arguments: Sequence[Tensor | None], real: bool) -> list[Tensor]:
    assert arguments[0] is not None
    backend = backends.load(schedule.plan.backend if real else "reference")
    work = functools.partial(
        backend.run, (schedule, direction), functools.partial(direction, schedule, backend), arguments
    )
    with torch.no_grad() if torch.is_grad_enabled() else nullcontext():
        return as_given(arguments[0].device, real, work)


def _forward(text: str, inputs: Sequence[Tensor], *, real: bool) -> list[Tensor]:
    return _unshared(_run(schedule_for(text), Schedule.forward, inputs, real), inputs)


def _backward(text: str, saved: Sequence[Tensor], upstream: Sequence[Tensor | None], *, real: bool) -> list[Tensor]:
    schedule = schedule_for(text)
    if not real:
        return [t.new_empty(t.shape) for slot, t in zip(schedule.saved, saved, strict=True) if slot in schedule.graded]
    arguments = [*saved, *upstream]
    return _unshared(_run(schedule, Schedule.backward, arguments, real), arguments)


def _register(schema: str, kernel: Callable[..., list[Tensor]]) -> Callable[..., list[Tensor]]:
    """A plain op inside an autograd.Function costs a third of what `custom_op` does per call."""
    name = _library.define(schema)
    _library.impl(name, functools.partial(kernel, real=True), "CompositeExplicitAutograd")
    torch.library.register_fake(f"pyfact::{name}", lambda *args: kernel(*args, real=False), lib=_library)
    return getattr(torch.ops.pyfact, name).default


forward_op = _register("forward(str plan, Tensor[] inputs) -> Tensor[]", _forward)
backward_op = _register("backward(str plan, Tensor[] saved, Tensor?[] upstream) -> Tensor[]", _backward)


def _needs_dispatcher(tensors: Sequence[Tensor | None]) -> bool:
    """Only the compiler, a mode, a profiler or a subclass cares that a node is a registered op, which costs time."""
    if torch.compiler.is_compiling() or is_dispatch_watched():
        return True
    return not _PLAIN_TYPES.issuperset(map(type, tensors)) or tensors[0] is None or tensors[0].is_meta


def _run_forward(text: str, inputs: Sequence[Tensor]) -> list[Tensor]:
    if _needs_dispatcher(inputs):
        return forward_op(text, list(inputs))
    schedule = schedule_for(text)
    results = _run(schedule, Schedule.forward, inputs, real=True)
    outputs = len(schedule.plan.outputs)
    return _unshared(results[:outputs], inputs) + results[outputs:]


def _run_backward(text: str, saved: Sequence[Tensor], upstream: Sequence[Tensor | None]) -> list[Tensor]:
    arguments = [*saved, *upstream]
    if _needs_dispatcher(arguments):
        return backward_op(text, list(saved), list(upstream))
    return _run(schedule_for(text), Schedule.backward, arguments, real=True)


class _Wiring(NamedTuple):
    """What the node must know of a schedule, as constants for the compiler."""

    text: str
    outputs: int
    saved: tuple[int, ...]  # positions among the inputs followed by the forward op's results
    graded: tuple[int, ...]  # positions among the inputs
    added_input: int | None  # one that needs a gradient


def _wiring_of(plain: object) -> _Wiring:
    text = to_text(plain)
    schedule = schedule_for(text)
    positions = {slot: position for position, slot in enumerate(schedule.inputs + schedule.returned)}
    saved, graded = (tuple(positions[slot] for slot in slots) for slots in (schedule.saved, schedule.graded))
    added = schedule.added_input
    return _Wiring(
        text, len(schedule.plan.outputs), saved, graded, added.position if added and added in schedule.wanted else None
    )


@functools.lru_cache(1024)
def _cached_wiring(plan: Plan) -> _Wiring:
    return _wiring_of(to_plain(plan))


@torch.compiler.assume_constant_result
def _constant_wiring(plain: object) -> tuple[str, int, tuple[int, ...], tuple[int, ...], int | None]:
    return (*_wiring_of(plain),)


def _needs_plain_backward(upstream: Sequence[Tensor | None]) -> bool:
    """For `create_graph=True`, and for gradients that carry tangents or come in a batch, as a Jacobian's do."""
    if torch.is_grad_enabled():
        return True
    if torch.compiler.is_compiling():
        return False
    return needs_plain_ops() or any([dy is not None and is_batch_of_gradients(dy) for dy in upstream])


def _plain_grads(
    schedule: Schedule, saved: Sequence[Tensor], upstream: Sequence[Tensor | None], *, create_graph: bool
) -> Sequence[Tensor]:
    """Gradients by autograd, through the reference's forward pass."""
    # Aliases keep out the paths by which one input depends on another, such as x on a shared factor.
    kept = dict(zip(schedule.saved, saved, strict=True))
    values = {slot: t.view_as(t) for slot, t in kept.items() if slot in schedule.inputs}
    if schedule.added_input is not None:
        like = saved[0] if upstream[-1] is None else upstream[-1]
        values[schedule.added_input] = torch.zeros(like.shape, dtype=like.dtype, device=like.device)
    for mask, (first, *others) in schedule.masks.items():  # ones and zeros are noise that gives the same mask
        values |= {first: kept[mask].float()} | dict.fromkeys(others, kept[mask][:, :0].float())

    def differentiate() -> Sequence[Tensor]:
        results = schedule.forward(backends.load("reference"), [values[slot] for slot in schedule.inputs])
        pairs = [(y, dy) for y, dy in zip(results, upstream, strict=False) if dy is not None and y.requires_grad]
        targets = [values[slot] for slot in schedule.graded]
        if not (pairs and targets):
            return [torch.zeros_like(target) for target in targets]
        outputs, grads = zip(*pairs, strict=True)
        return torch.autograd.grad(outputs, targets, grads, create_graph=create_graph, materialize_grads=True)

    return as_given(saved[0].device, True, differentiate)


class _Context(Protocol):
    wiring: _Wiring
    input_count: int
    saved_tensors: tuple[Tensor, ...]

    def save_for_backward(self, *tensors: Tensor) -> None: ...

    def set_materialize_grads(self, value: bool) -> None: ...


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: _Context, wiring: _Wiring, *inputs: Tensor) -> tuple[Tensor, ...]:
        results = _run_forward(wiring.text, inputs)
        tensors = [*inputs, *results]
        ctx.wiring, ctx.input_count = wiring, len(inputs)
        ctx.save_for_backward(*[tensors[position] for position in wiring.saved])
        if not torch.compiler.is_compiling():
            ctx.set_materialize_grads(False)
        return tuple(results[: wiring.outputs])

    @staticmethod
    def backward(ctx: _Context, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        wiring = ctx.wiring
        grads: list[Tensor | None] = [None] * ctx.input_count
        if _needs_plain_backward(upstream):
            saved, create_graph = ctx.saved_tensors, torch.is_grad_enabled()
            with torch.enable_grad():
                found = _plain_grads(schedule_for(wiring.text), saved, upstream, create_graph=create_graph)
        else:
            found = _run_backward(wiring.text, ctx.saved_tensors, upstream)
        for position, grad in zip(wiring.graded, found, strict=True):
            grads[position] = grad
        if wiring.added_input is not None:
            grads[wiring.added_input] = upstream[-1]
        return None, *grads


class Node:
    """Calls that run as one. The last of the outputs must be the last call's."""

    def __init__(self, steps: tuple[Call[Slot], ...], outputs: tuple[Slot, ...], backend: str) -> None:
        self.steps = steps
        self.outputs = outputs
        self.backend = backend
        self.wirings: dict[tuple[bool, ...], _Wiring] = {}  # a node that is kept need not hash its plan again

    def _wiring(self, trained: tuple[bool, ...]) -> _Wiring:
        if torch.compiler.is_compiling():
            return _Wiring(*_constant_wiring(to_plain(Plan(self.steps, self.outputs, trained, self.backend))))
        if trained not in self.wirings:
            self.wirings[trained] = _cached_wiring(Plan(self.steps, self.outputs, trained, self.backend))
        return self.wirings[trained]

    def run(self, *inputs: Tensor) -> Sequence[Tensor]:
        records = torch.is_grad_enabled()
        trained = tuple([records and tensor.requires_grad for tensor in inputs])
        wiring = self._wiring(trained)
        return _Node.apply(wiring, *inputs) if any(trained) else _run_forward(wiring.text, inputs)
