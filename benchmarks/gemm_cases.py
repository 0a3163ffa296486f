"""Our CPU GEMM against torch's two, on a ViT-B layer's frozen matmuls. These decide `OWN_GEMM`."""

import functools
from collections.abc import Iterator

from torch import Tensor

from .limit import GEMMS, Gemm, matmuls
from .measure import Case, Rival, Setup
from .results import FLOOR, OURS

LAYERS = 4  # at few rows, so many sets of weights keep each out of the caches, as in a model


def _own(x: Tensor, weight: Tensor) -> Tensor:
    from pyfact.backends.cpp import Cpp  # a GPU machine need not have the extension
    from pyfact.backends.cpp.gemm import LEVELS, Term

    return Cpp(LEVELS[-1]).gemm(x.new_empty(len(x), len(weight)), [Term(x, weight.T)], x.dtype)


def gemms(setup: Setup, rows: int) -> dict[str, Rival]:
    def rival(gemm: Gemm, expected: Rival | None = None) -> Rival:
        width, count = (32, 1) if setup.tiny else (768, LAYERS if rows < setup.rows else 1)
        layers = [matmuls(gemm, setup.dtype, rows, width) for _ in range(count)]
        return Rival(lambda: [layer() for layer in layers][-1], expected=expected)

    floor = rival(GEMMS["F.linear"])
    return {FLOOR: floor, "oneDNN": rival(GEMMS["oneDNN"], floor), OURS: rival(_own, floor)}


def gemm_cases(usual: Setup) -> Iterator[Case]:
    for setup in usual.in_each_precision()[:2] if usual.device == "cpu" else ():
        for rows in (1, 17, 197, setup.rows):
            build, tags = functools.partial(gemms, rows=rows), {"op": "gemm", "rows": rows}
            yield Case(f"gemm-{setup.precision}-rows{rows}", setup, build, tags, 3, 15)
