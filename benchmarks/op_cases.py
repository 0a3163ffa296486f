"""Each op against its floor and its rivals."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import peft
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import FunctionCtx

from pyfact import backends, ops, reference

from .measure import Case, Rival, Setup
from .results import FLOOR, OURS

DROPOUT = 0.1
LAYERS = {"o": (1, 1), "qkv": (3, 1), "up": (4, 1), "down": (1, 4)}  # blocks out and in

Op = Callable[..., Tensor]


def contenders(
    setup: Setup,
    op: str,
    call: Callable[[Op], Tensor],
    inputs: Sequence[Tensor],
    upstream: Tensor | None,
    addmm: Op | None = None,
) -> dict[str, Rival]:
    """`call` applies one implementation of the op. All are checked against the eager twin."""
    twin = getattr(reference, op)
    eager = Rival(lambda: call(twin), inputs, upstream=upstream)
    functions = {OURS: getattr(ops, op), "compiled": setup.compile(twin)} | ({"addmm": addmm} if addmm else {})
    rivals = {
        name: Rival(functools.partial(call, f), inputs, eager, upstream=upstream) for name, f in functions.items()
    }
    return rivals | {"eager": eager}


class _Accumulated(torch.autograd.Function):
    """y = x W^T + b + h V^T, with h = keep * (x U core): the most that torch's own GEMMs can do."""

    @staticmethod
    def forward(
        ctx: FunctionCtx, x: Tensor, weight: Tensor, bias: Tensor, u: Tensor, core: Tensor, v: Tensor, keep: Tensor
    ) -> Tensor:
        t = (x.view(-1, len(u)) @ u).view(len(x), -1)
        h = (t @ core).mul_(keep)
        y = F.linear(x, weight, bias)
        y.view(-1, len(v)).addmm_(h.view(-1, v.shape[1]), v.T)
        ctx.save_for_backward(x, weight, u, core, v, keep, t, h)
        return y

    @staticmethod
    def backward(ctx: FunctionCtx, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, u, core, v, keep, t, h = ctx.saved_tensors
        blocks = dy.view(-1, len(v))
        g = (blocks @ v).view(len(x), -1).mul_(keep)
        dt, dx = (g @ core.T).view(-1, u.shape[1]), dy @ weight
        dx.view(-1, len(u)).addmm_(dt, u.T)
        return dx, None, None, x.view(-1, len(u)).T @ dt, t.T @ g, blocks.T @ h.view(-1, v.shape[1]), None


def accumulated_linear(
    x: Tensor, weight: Tensor, bias: Tensor, u: Tensor, core: Tensor, v: Tensor, *p: Tensor, **_: object
) -> Tensor:
    core = reference.tucker_core(core, *p).to(x.dtype) if p else core
    matrix = core.permute(1, 2, 0, 3).flatten(2).flatten(0, 1)
    keep = reference.draw_keep((len(x), matrix.shape[1]), DROPOUT, x.device)
    return _Accumulated.apply(x, weight, bias, u, matrix / (1 - DROPOUT), v, keep)


def lora_rival(x: Tensor, weight: Tensor, bias: Tensor, rank: int, upstream: Tensor) -> Rival:
    """Without dropout, which PEFT would apply at full width, and with its factors in the layer's dtype."""
    linear = nn.Linear(*weight.shape[::-1], device="meta")
    linear.weight, linear.bias = weight, bias
    config = peft.LoraConfig(r=rank, lora_alpha=rank, target_modules=["0"], init_lora_weights=False)
    layer = peft.inject_adapter_in_model(config, nn.Sequential(linear))[0].to(x.dtype)
    a, b = layer.lora_A.default.weight, layer.lora_B.default.weight
    return Rival(lambda: layer(x), (x, a, b), lambda: [F.linear(x, weight + b @ a, bias)], upstream=upstream)


def _parameter(setup: Setup, *shape: int, fan_in: int = 1, trained: bool = True) -> Tensor:
    return nn.Parameter(setup.random(*shape, fan_in=fan_in), trained)


def _factors(setup: Setup, kind: str, blocks: tuple[int, int], d: int, rank: int) -> list[Tensor]:
    shapes = {
        "tt": [(d, rank), (*blocks, rank, rank), (d, rank)],
        "tucker": [(d, rank), (rank, rank, rank), (d, rank), (*blocks, rank)],
        "matrix_batch": [(*blocks, d, rank)] * 2,
    }
    return [_parameter(setup, *shape, fan_in=d if index == 0 else rank) for index, shape in enumerate(shapes[kind])]


def linear(setup: Setup, kind: str, layer: str, rows: int, width: int, rank: int) -> dict[str, Rival]:
    outputs, inputs = (blocks * width for blocks in LAYERS[layer])
    x, dy = setup.random(rows, inputs, trained=True), setup.random(rows, outputs)
    frozen = _parameter(setup, outputs, inputs, fan_in=inputs, trained=False), _parameter(setup, outputs, trained=False)
    factors = _factors(setup, kind, LAYERS[layer], width, rank)
    addmm = (
        functools.partial(ops.matrix_batch_linear, backend="reference")
        if kind == "matrix_batch"
        else accumulated_linear
    )

    def call(op: Op) -> Tensor:
        return op(x, *frozen, *factors, dropout=DROPOUT, training=True)

    rivals = {
        FLOOR: Rival(lambda: F.linear(x, *frozen), [x], upstream=dy),
        **contenders(setup, f"{kind}_linear", call, [x, *factors], dy, addmm),
        "peft": lora_rival(x, *frozen, rank, dy),
    }
    for strategy in () if backends.why_not("triton", x.device, x.dtype) else backends.VARIANTS["triton"]:
        pinned = functools.partial(getattr(ops, f"{kind}_linear"), backend=f"triton:{strategy}")
        rivals[strategy] = replace(rivals[OURS], forward=functools.partial(call, pinned))
    return rivals


def dense_weight(setup: Setup, kind: str, width: int, rank: int) -> dict[str, Rival]:
    weight, factors = setup.random(4 * width, width), _factors(setup, kind, LAYERS["up"], width, rank)
    return {
        FLOOR: Rival(lambda: weight * 0.5),
        **contenders(setup, f"{kind}_weight", lambda op: op(weight, *factors), (), None),
    }


def adapter(setup: Setup, rows: int, width: int, rank: int) -> dict[str, Rival]:
    """Cross-modal: two up-projections."""
    x, dy = setup.random(rows, width, trained=True), setup.random(rows, width)
    down, ups = (
        _parameter(setup, rank, width, fan_in=width),
        [_parameter(setup, width, rank, fan_in=rank) for _ in range(2)],
    )
    addmm = functools.partial(ops.uniadapter, backend="reference")
    return {
        FLOOR: Rival(lambda: x @ down.T @ ups[0].T, [x, down, ups[0]], upstream=dy),
        **contenders(setup, "uniadapter", lambda op: op(x, down, ups), [x, down, *ups], dy, addmm),
    }


def pfa(setup: Setup, clips: int, tokens: int, width: int, backward: bool) -> dict[str, Rival]:
    frames, text = (
        setup.random(clips, 8, tokens, width, trained=True),
        setup.random(clips, width, fan_in=width, trained=True),
    )
    upstream = setup.random(clips, 8 * tokens, width)
    return {
        FLOOR: Rival(lambda: (frames * 0.5).flatten(1, 2), [frames] * backward, upstream=upstream),
        **contenders(setup, "pfa", lambda op: op(frames, text), [frames, text] * backward, upstream),
    }


def _cases(setup: Setup) -> Iterator[Case]:
    """The usual shapes, then sweeps that each change one thing."""
    usual = {"rows": 20, "width": 32, "rank": 16} if setup.tiny else {"rows": setup.rows, "width": 768, "rank": 16}
    sweeps = {"rank": (4, 8, 32, 64), "rows": (1, 197, 4 * setup.rows, 10 * setup.rows), "width": (384, 1024)}
    changes = [] if setup.tiny else [{name: value} for name, values in sweeps.items() for value in values]

    def case(
        build: Callable[..., dict[str, Rival]],
        op: str,
        sweep: dict[str, int] | None = None,
        on: Setup = setup,
        **shape: str | int,
    ) -> Case:
        shape |= sweep or {}
        name = "-".join(
            [op, on.precision, *(value if isinstance(value, str) else f"{key}{value}" for key, value in shape.items())]
        )
        tags = {"op": op, "sweep": next(iter(sweep or [None])), **shape}
        return Case(name, on, functools.partial(build, **shape), tags, *((4, 7) if sweep else (6, 21)))

    for kind in ("tt", "tucker", "matrix_batch"):
        for layer in LAYERS if kind != "matrix_batch" and not setup.tiny else ("up",):
            yield case(linear, "linear", kind=kind, layer=layer, **usual)
    for other in setup.in_each_precision()[1:-1]:  # bf16, on a CPU that has it
        for layer in LAYERS:
            yield case(linear, "linear", on=other, kind="tt", layer=layer, **usual)
    for change in changes:
        yield case(linear, "linear", change, kind="tt", layer="o", **usual)
    for kind in ("tt", "tucker"):
        yield case(dense_weight, "weight", kind=kind, width=usual["width"], rank=16)
    for bottleneck in (128, 512):
        yield case(adapter, "uniadapter", **usual | {"rank": bottleneck})
    for change in changes:
        if change not in ({"rank": 8}, {"rank": 32}, {"rows": 1}, {"rows": 4 * setup.rows}):
            yield case(adapter, "uniadapter", change, **usual | {"rank": 128})
    clip = {"clips": 1 if setup.tiny else setup.batch // 2, "tokens": 3 if setup.tiny else 197, "width": usual["width"]}
    for backward in (False, True):
        yield case(pfa, "pfa", **clip, backward=backward)
    for change in [] if setup.tiny else [{"clips": 1}, {"clips": 10 * clip["clips"]}, {"width": 384}, {"width": 1024}]:
        yield case(pfa, "pfa", change, **clip, backward=False)


def op_cases(setup: Setup) -> Iterator[Case]:
    """On a GPU an op takes about as long as its launch does, so the usual shapes are timed as graphs too."""
    for case in _cases(setup):
        yield case
        if setup.device == "cuda" and not case.tags["sweep"]:
            yield replace(case, name=f"{case.name}-graphs", as_graphs=True)
