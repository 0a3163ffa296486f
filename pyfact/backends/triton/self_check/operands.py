"""A call like a given one, on drawn operands. Real ones hide errors: factors start at zero, and scales are often 1.

Dtypes, widths, strides and alignments are kept, as they are compiled in. An operand's name says which of its sizes are
not. One with any other name keeps its shape, and is drawn as a parameter.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ....calls.bank import ALIGNMENT, Bank, Down, Gathered, Mix, Steps, Up
from ....calls.neighbours import normalize
from ....weights import Weight, rotated

Arguments = Mapping[str, Any]  # of one of a back end's methods, by name

# [..., width], with a row for each token
BY_ROW = {"x", "y", "out", "dy", "residual", "addend", "noise", "keep", "t", "h", "stats", "hidden", "pre"}
BY_ROW |= {"qkv", "cos", "sin", "rotary_backward.pieces"}
# [clips, frames, ...]
BY_FRAME = {"frames", "keys", "mask", "dout", "dweights", "pfa_backward.weights"}


class Size(NamedTuple):
    samples: int
    tokens: int


# Ragged, and more than one of the highest tiles; for the kernels of few rows or frames; and the call's own.
SIZES = Size(3, 47), Size(3, 5), None


def mapped(value: Any, name: str, change: Callable[[Any, str], object]) -> Any:
    """Changes each leaf, given its name, such as "LinearCall.x"."""
    if isinstance(value, Gathered) or not isinstance(value, tuple | list):
        return change(value, name)
    if (names := getattr(value, "_fields", None)) is None:
        return type(value)([mapped(entry, name, change) for entry in value])
    fields = zip(names, value, strict=True)
    return type(value)(*[mapped(entry, f"{type(value).__name__}.{field}", change) for field, entry in fields])


def leaves(value: object, name: str = "") -> list[tuple[str, Any]]:
    found: list[tuple[str, Any]] = []
    mapped(value, name, lambda leaf, own_name: found.append((own_name, leaf)))
    return found


def _is_in(name: str, names: set[str]) -> bool:
    return name in names or name.rpartition(".")[2] in names


def _is_unread(tensor: Tensor) -> bool:
    return tensor.shape == (0,)


def _activations(arguments: Arguments) -> list[Tensor]:
    named = [pair for name, value in arguments.items() for pair in leaves(value, name)]
    return [leaf for name, leaf in named if isinstance(leaf, Tensor) and _is_in(name, BY_ROW) and not _is_unread(leaf)]


def row_count(arguments: Arguments) -> int | None:
    return next((tensor.shape[:-1].numel() for tensor in _activations(arguments)), None)


def _whole(tensor: Tensor) -> Tensor:
    return tensor.as_strided((tensor.untyped_storage().nbytes() // tensor.itemsize,), (1,), 0)


@dataclasses.dataclass
class _DrawnMix:
    adapters: list[dict[int, Steps]]
    counts: list[int]
    columns: list[int]
    aligned: bool

    def on(self, device: torch.device) -> Gathered:
        mix = Mix([Bank(steps, len(self.columns), device, torch.float32) for steps in self.adapters], self.counts)
        mix.aligned = self.aligned
        return Gathered(mix, tuple(enumerate(self.columns)))


class _Drawing:
    MOST_FRAMES = 19  # more than a tile of them, and each is large
    VOCABULARY = 1024  # several slices of it, where a real one takes gigabytes in float64
    HEAD_WIDTH = 40  # holds the widest of the drawn adapters

    def __init__(self, arguments: Arguments, size: Size | None, generator: torch.Generator) -> None:
        self.arguments = arguments
        self.size = size
        self.generator = generator

    def _normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator, dtype=torch.float32, device="cpu")

    def _uniform(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self.generator, dtype=torch.float32, device="cpu")

    def leaf(self, value: object, name: str) -> object:
        if isinstance(value, Tensor):
            return self._tensor(value, name)
        if isinstance(value, Gathered):
            return self._mix(value)
        if name == "LossCall.cap" and value is not None:  # high enough to let a few logits stand out
            return 8 + 4 * self._uniform().item()
        return 0.4 + 0.4 * self._uniform().item() if isinstance(value, float) else value

    def _shape(self, real: Tensor, name: str) -> tuple[int, ...]:
        if name == "gathered_head.out":
            real = real.new_empty((len(real), self.HEAD_WIDTH), device="meta")
        if self.size is None or _is_unread(real):
            return real.shape
        samples, tokens = self.size
        if _is_in(name, BY_ROW):
            return (samples, tokens, real.shape[-1]) if real.dim() > 2 else (samples * tokens, real.shape[-1])
        if _is_in(name, BY_FRAME):
            return samples, min(tokens, self.MOST_FRAMES), *real.shape[2:]
        if name == "LossCall.labels":
            return (samples * tokens,)
        if name in ("LossCall.weight", "LossCall.bias"):
            return min(len(real), self.VOCABULARY + len(real) % 16), *real.shape[1:]
        if name == "Scaling.sample_gain":
            return (samples if any(tensor.dim() > 2 for tensor in _activations(self.arguments)) else samples * tokens,)
        if name in ("PfaCall.text", "sum_terms.groups"):
            return samples if name == "PfaCall.text" else tokens, *real.shape[1:]
        return real.shape

    def _deviation(self, shape: tuple[int, ...], name: str) -> float:
        """Such that each term of a result is of about the same size."""
        if name == "PfaCall.text":
            return shape[-1] ** -0.5
        if name == "LossCall.weight":  # an even softmax would add next to nothing to dx
            return (4 if self.arguments["call"].cap is None else 0.5) * shape[-1] ** -0.5
        if len(shape) < 2 or _is_in(name, BY_ROW | BY_FRAME):
            return 1.0
        return max(math.prod(shape[-2:]), 1) ** -0.25

    def _tensor(self, real: Tensor, name: str) -> Tensor:
        shape = self._shape(real, name)
        keeps_strides = shape == real.shape or name == "sum_terms.groups"
        strides = real.stride() if keeps_strides else torch.empty(shape, device="meta").stride()
        offset = real.data_ptr() % 16 // real.itemsize
        length = offset + 1 + sum(max(size - 1, 0) * stride for size, stride in zip(shape, strides, strict=True))
        if real.dtype == torch.bool:
            return (self._uniform(length) < 0.75).as_strided(shape, strides, offset)
        if name == "LossCall.labels":
            return self._labels(length).as_strided(shape, strides, offset)
        if not real.is_floating_point():  # such as indices, which only their maker can draw
            return torch.zeros(length, dtype=real.dtype, device="cpu").as_strided(shape, strides, offset).copy_(real)
        values = self._normal(length).mul_(self._deviation(shape, name))
        if _is_in(name, {"x"}) and not _is_unread(real):  # so that a row's mean matters
            values.as_strided(shape, strides, offset).add_(self._normal(*shape[:-1], 1), alpha=0.5)
        return values.to(real.dtype).as_strided(shape, strides, offset)

    def _labels(self, count: int) -> Tensor:
        call = self.arguments["call"]
        vocabulary = self._shape(call.weight, "LossCall.weight")[0]
        labels = torch.randint(vocabulary, (count,), generator=self.generator, device="cpu")
        return labels.where(self._uniform(count) < 0.75, call.ignore_index)

    def _adapters(self, inputs: int, outputs: int) -> list[Steps]:
        """One of each kind: with a core, a plain one on a part of each side, and bottlenecks with biases."""

        def factor(rows: int, columns: int) -> Tensor:
            return self._normal(rows, columns) * max(rows * columns, 1) ** -0.25

        def bottleneck(rank: int, activation: str) -> Steps:
            down = Down(factor(rank, inputs), bias=self._normal(rank), activation=activation)
            return Steps([down], [Up(factor(rank, outputs), bias=self._normal(outputs))])

        start = inputs // (2 * ALIGNMENT) * ALIGNMENT
        column = outputs // (2 * ALIGNMENT) * ALIGNMENT + (ALIGNMENT if outputs > 4 * ALIGNMENT else 0)
        return [
            Steps([Down(factor(20, inputs))], [Up(factor(18, outputs), core=factor(20, 18))]),
            Steps([Down(factor(3, inputs - start), start)], [Up(factor(3, outputs - column), column)]),
            bottleneck(33, "gelu"),
            bottleneck(4, "relu"),
        ]

    def _mix(self, real: Gathered) -> _DrawnMix:
        """Ranks and kinds are read from a table, so one variant serves adapters that are not in the real mix."""
        if call := self.arguments.get("call"):
            inputs = call.weights[0].shape[1]
            outputs = sum(weight.shape[0] for weight in call.weights)
        else:
            inputs = self.arguments["x"].shape[1]
            outputs = self.arguments["y"].shape[1] if "y" in self.arguments else ALIGNMENT
        columns = [column for _, column in real.sites]
        step = ALIGNMENT if real.mix.aligned else 1
        by_site = [
            self._adapters(inputs // step * step, (end - start) // step * step)
            for start, end in itertools.pairwise([*columns, outputs])
        ]
        # After each adapter's rows comes one without an adapter, where a stray write shows.
        adapters = [steps for kind in zip(*by_site, strict=True) for steps in (dict(enumerate(kind)), {})]
        rows = math.prod(self.size) if self.size else row_count(self.arguments) or 0
        counts = [rows // 8, rows // 64] * (len(adapters) // 2)
        counts[0] += rows - sum(counts)
        return _DrawnMix(adapters, counts, columns, real.mix.aligned)


def _redraw_in_int8(weight: Weight[Tensor], generator: torch.Generator) -> None:
    """Its scales make the frozen product about as large as the other terms, whose errors it would else hide."""
    assert weight.values is not None
    weight.values.random_(-rotated.LARGEST, rotated.LARGEST + 1, generator=generator)
    deviation = math.prod(weight.values.shape) ** -0.25 * math.sqrt(3) / rotated.LARGEST
    weight.scales[0].uniform_(0.5 * deviation, 1.5 * deviation, generator=generator)


def _make_state_possible(method: str, drawn: Arguments) -> None:
    """A backward pass may rely on what its forward pass leaves."""
    call: Any = drawn.get("call")
    if method == "pfa_backward":
        drawn["weights"].abs_().mul_(1 if call.mask is None else call.mask)
    elif method == "norm_backward":
        drawn["stats"].copy_(normalize(call.x, call.norm)[1])
    elif method == "linear_backward" and call.prologue.norm is not None:
        drawn["state"].stats.copy_(normalize(call.x, call.prologue.norm)[1])


def draw(method: str, arguments: Arguments, size: Size | None, generator: torch.Generator) -> list[object]:
    """On the CPU. `on_device` and `in_float64` make a method's arguments of them."""
    drawing = _Drawing(arguments, size, generator)
    drawn = {name: mapped(value, f"{method}.{name}", drawing.leaf) for name, value in arguments.items()}
    for weight in getattr(drawn.get("call"), "weights", ()):
        if rotated.is_rotated(weight):
            _redraw_in_int8(weight, generator)
    _make_state_possible(method, drawn)
    return list(drawn.values())


def on_device(drawn: list[object], device: torch.device) -> list[Any]:
    def moved(leaf: object, _: str) -> object:
        if isinstance(leaf, Tensor):
            return _whole(leaf).to(device, copy=True).as_strided(leaf.shape, leaf.stride(), leaf.storage_offset())
        return leaf.on(device) if isinstance(leaf, _DrawnMix) else leaf

    return mapped(drawn, "", moved)


def in_float64(drawn: list[object]) -> list[Any]:
    def widened(leaf: object, _: str) -> object:
        if isinstance(leaf, Tensor) and leaf.is_floating_point():
            return leaf.double()
        if isinstance(leaf, torch.dtype) and leaf.is_floating_point:
            return torch.float64
        return leaf.on(torch.device("cpu")) if isinstance(leaf, _DrawnMix) else leaf

    return mapped(drawn, "", widened)
