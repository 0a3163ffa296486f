"""The limit of a step: a transformer's frozen matmuls alone, on the fastest GEMM that torch has on this CPU."""

import time
from collections.abc import Callable

import torch
from torch import Tensor

Gemm = Callable[[Tensor, Tensor], Tensor]
GEMMS: dict[str, Gemm] = {
    "F.linear": torch.nn.functional.linear,
    "oneDNN": lambda x, weight: torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], ""),
}


def matmuls(gemm: Gemm, dtype: torch.dtype, rows: int, width: int, layers: int = 1) -> Callable[[], Tensor]:
    """Forward and input gradient of q/k/v, o and a four-fold MLP. Equal arguments draw equal operands."""
    generator = torch.Generator().manual_seed(0)
    shapes = [(3 * width, width), (width, width), (4 * width, width), (width, 4 * width)]
    weights = [torch.randn(shape, generator=generator).to(dtype) for shape in shapes]
    inputs = {k: torch.randn(rows, k, generator=generator).to(dtype) for k in (width, 3 * width, 4 * width)}

    def run() -> Tensor:
        for weight in weights * layers:
            gemm(inputs[weight.shape[1]], weight)
            last = gemm(inputs[weight.shape[0]], weight.T)
        return last

    return run


def fastest_gemm(dtype: torch.dtype, rows: int, width: int, rounds: int = 9) -> Gemm:
    """They take turns, so that a busy spell cannot favour the slower."""
    runs = {gemm: matmuls(gemm, dtype, rows, width) for gemm in GEMMS.values()}
    best = dict.fromkeys(runs, float("inf"))
    for _ in range(rounds):
        for gemm, run in runs.items():
            start = time.perf_counter()
            run()
            best[gemm] = min(best[gemm], time.perf_counter() - start)
    return min(best, key=best.__getitem__)


def limit(dtype: torch.dtype, rows: int, width: int, layers: int) -> Callable[[], Tensor]:
    return matmuls(fastest_gemm(dtype, rows, width), dtype, rows, width, layers)
