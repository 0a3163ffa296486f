"""The limit of a step: a transformer's frozen matmuls alone, on the fastest GEMM that torch has on this CPU."""

import time
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

Product = Callable[[Tensor], Tensor]
Gemm = Callable[[Tensor], tuple[Product, Product]]  # readies a weight, and gives its forward and backward product
SAMPLED_ROWS = slice(None, None, 97)


def _both_ways(linear: Callable[[Tensor, Tensor], Tensor]) -> Gemm:
    return lambda weight: (lambda x: linear(x, weight), lambda dy: linear(dy, weight.T))


GEMMS = {
    "F.linear": _both_ways(torch.nn.functional.linear),
    "oneDNN": _both_ways(lambda x, weight: torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")),
}


def vit_shapes(width: int) -> list[tuple[int, int]]:
    """q/k/v, o and a four-fold MLP."""
    return [(3 * width, width), (width, width), (4 * width, width), (width, 4 * width)]


def inputs_for(weights: Sequence[Tensor], rows: int) -> dict[int, Tensor]:
    """By width."""
    widths = {width for weight in weights for width in weight.shape}
    return {width: torch.randn(rows, width, dtype=weights[0].dtype) for width in sorted(widths)}


def matmuls(gemm: Gemm, weights: Sequence[Tensor], inputs: dict[int, Tensor]) -> Callable[[], Tensor]:
    """Each weight's forward product and input gradient. It returns a few rows of every one, to be checked."""
    work = []
    for weight in weights:
        forward, backward = gemm(weight)
        work += [(forward, inputs[weight.shape[1]]), (backward, inputs[weight.shape[0]])]
    return lambda: torch.cat([product(x)[SAMPLED_ROWS].flatten() for product, x in work])


def _fastest(weights: Sequence[Tensor], rows: int, seconds: float = 1.5) -> Callable[[], Tensor]:
    """They take turns, so that a busy spell cannot favour the slower."""
    inputs = inputs_for(weights, rows)
    best = {matmuls(gemm, weights, inputs): float("inf") for gemm in GEMMS.values()}
    begun = time.perf_counter()
    for turn in range(9):
        if turn >= 2 and time.perf_counter() - begun > seconds:
            break
        for run in best:
            start = time.perf_counter()
            run()
            best[run] = min(best[run], time.perf_counter() - start)
    return min(best, key=best.__getitem__)


def limit(block: Sequence[Tensor], layers: int, rows: int, head: Tensor | None = None) -> Callable[[], Tensor]:
    """One block's weights stand for those of every layer."""
    runs = [_fastest(block, rows)] * layers
    if head is not None:
        runs.append(_fastest([head], rows))
    return lambda: torch.cat([run() for run in runs])
