"""Times FacT's strategies and tiles on whole linears, for `auto` to look up later."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
import triton
from torch import Tensor
from triton.testing import do_bench_cudagraph

from ...calls.linear import LinearCall, LinearGrads
from ...calls.neighbours import Norm, Prologue
from ...calls.operands import side_by_side
from ...calls.updates import Adaptation, Update
from ...kernels import tuning
from ...kernels.tiles import Tiles, gemm_candidates
from ...weights import Weight
from ..reference import Reference
from . import linear

Timer = Callable[[Callable[[], object]], float]

# The fused GEMM must win by this much: cuBLAS is the safer bet at the row counts between those measured.
MARGIN = 0.98


class Layer(NamedTuple):
    """In multiples of the model's width."""

    ins: int
    outs: int
    weights: int = 1


LAYERS = Layer(1, 3, weights=3), Layer(1, 1), Layer(1, 4), Layer(4, 1)


def device_time(work: Callable[[], object]) -> float:
    """As a graph, since the host would otherwise take longer than the kernels."""
    return do_bench_cudagraph(work, rep=10, return_mode="median")


def _call(device: torch.device, layer: Layer, width: int, rows: int, rank: int) -> LinearCall[Tensor]:
    """As in a block: one that widens follows a norm, and the others add to the residual."""

    def random(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        return (torch.randn(shape, device=device) / shape[-1] ** 0.5).to(dtype)

    weights = tuple(random(layer.outs * width // layer.weights, layer.ins * width) for _ in range(layer.weights))
    down, up = (random(width, rank, dtype=torch.float32) * (rank / width) ** 0.25 for _ in range(2))
    update = Update(down, (random(layer.outs, layer.ins, rank, rank, dtype=torch.float32),), up)
    norm = Norm(random(width), random(width), 1e-6) if layer.outs > 1 else None
    return LinearCall(
        x=random(rows, layer.ins * width),
        weights=tuple(map(Weight, weights)),
        biases=tuple(random(len(weight)) for weight in weights),
        dtype=torch.bfloat16,
        out_dtype=torch.bfloat16,
        adaptation=Adaptation((update,), tuple(side_by_side(weights)), 1.0),
        prologue=Prologue(norm, "gelu" if layer.ins > 1 else "none"),
        residual=None if norm else random(rows, width),
    )


def _measure(call: LinearCall[Tensor], backward: bool, timer: Timer) -> dict[Tiles | None, float]:
    (y, state), wanted = Reference().linear(call, True), LinearGrads(True, False, False, False)
    dy = [piece.contiguous() for piece in y.chunk(len(call.weights), -1)]
    expected = Reference().linear_backward(call, state, dy, None, wanted).x if backward else y

    def work(tiles: Tiles | None) -> Tensor | None:
        if backward:
            return linear.backward(call, state, dy, None, wanted, lambda _: tiles).x
        return linear.forward(call, True, lambda _: tiles)[0]

    major, minor = torch.cuda.get_device_capability(y.device) if y.is_cuda else (8, 6)
    times: dict[Tiles | None, float] = {}
    for tiles in (None, *gemm_candidates(call.dtype, tuple(call.weights[0].shape), 10 * major + minor)):
        found = work(tiles)
        assert found is not None and expected is not None
        if not (found - expected).float().norm() <= 0.02 * expected.float().norm():
            raise RuntimeError(f"{tiles or 'cuBLAS'} gave a wrong result for an input of {list(call.x.shape)}")
        times[tiles] = timer(functools.partial(work, tiles))
    return times


def tune(
    device: torch.device,
    folder: Path,
    widths: Sequence[int],
    rows: Sequence[int],
    ranks: Sequence[int],
    timer: Timer = device_time,
) -> Iterator[str]:
    """Stores the winner for each linear of a transformer in bf16, in each direction, and yields a line about each."""
    file, versions = folder / tuning.table_name(device), {"torch": torch.__version__, "triton": triton.__version__}
    for width, layer, count, rank, backward in itertools.product(widths, LAYERS, rows, ranks, (False, True)):
        times = _measure(_call(device, layer, width, count, rank), backward, timer)
        winner = min(times, key=lambda tiles: times[tiles] * (MARGIN if tiles is None else 1))
        inner, outer = (layer.outs, layer.ins) if backward else (layer.ins, layer.outs)
        key = tuning.Shape.of(torch.bfloat16, count, inner * width, outer * width, rank, backward)
        tuning.write_table(file, {key: winner}, versions)
        yield f"{key}: {tuple(winner) if winner else 'cuBLAS'}, {times[winner] / times[None]:.2f} of cuBLAS's time"
