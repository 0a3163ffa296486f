"""Our CPU GEMMs against torch's, on a ViT-B layer's frozen matmuls. Those in floats decide `OWN_GEMM`."""

import functools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from pyfact.calls.linear import LinearCall, LinearGrads, LinearState
from pyfact.weights import rotated

from .limit import GEMMS, Product, inputs_for, matmuls, vit_shapes
from .measure import Case, Rival, Setup
from .results import FLOOR, OURS

if TYPE_CHECKING:
    from pyfact.backends.cpp import Cpp

LAYERS = 4  # at few rows, so many sets of weights keep each out of the caches, as in a model


def _cpp() -> "Cpp":
    from pyfact.backends.cpp import LEVELS, Cpp  # a GPU machine need not have the extension

    return Cpp(LEVELS[-1])


def _own(weight: Tensor) -> tuple[Product, Product]:
    from pyfact.backends.cpp.gemm import Term

    def multiply(matrix: Tensor, x: Tensor) -> Tensor:
        return cpp.gemm(x.new_empty(len(x), matrix.shape[1]), [Term(x, matrix)], x.dtype)

    cpp = _cpp()
    return functools.partial(multiply, weight.T), functools.partial(multiply, weight)


def gemms(setup: Setup, rows: int) -> dict[str, Rival]:
    width = 32 if setup.tiny else 768
    layers = LAYERS if rows < setup.rows else 1
    weights = [setup.random(*shape) for shape in vit_shapes(width) * layers]
    inputs = inputs_for(weights, rows)
    floor = Rival(matmuls(GEMMS["F.linear"], weights, inputs))
    others = {"oneDNN": GEMMS["oneDNN"], OURS: _own}
    return {FLOOR: floor} | {
        name: Rival(matmuls(gemm, weights, inputs), expected=floor) for name, gemm in others.items()
    }


def _own_int8(weight: Tensor) -> tuple[Product, Product]:
    """From floats to floats, with both rotations, the rounding and the scales."""
    cpp = _cpp()
    if rotated.CODEC not in cpp.codecs:
        raise RuntimeError("the C++ back end takes no weight in int8")
    no_input = weight.new_empty(0, weight.shape[1])
    call = LinearCall(no_input, (rotated.encode(weight),), (None,), dtype=weight.dtype, out_dtype=weight.dtype)
    state = LinearState.allocate(call)
    wanted = LinearGrads(x=True, down=False, core=False, up=False)
    return (
        lambda x: cpp.linear(call._replace(x=x), save=True)[0],
        lambda dy: cpp.linear_backward(call, state, [dy], None, wanted).x,
    )


def _bare_int_mm(weight: Tensor) -> Product:
    return lambda x: torch._int_mm(x, weight.T)


def _bare_qlinear(weight: Tensor, rows: int, dtype: torch.dtype) -> Product:
    """Its input is unsigned, as its packing assumes: a signed one takes a reference kernel, for minutes."""
    onednn = torch.ops.onednn
    packed = onednn.qlinear_prepack(weight, [rows, weight.shape[1]])
    unscaled = torch.ones(len(weight)), torch.zeros(len(weight), dtype=torch.long)
    plain_output = None, 1.0, 0, dtype, "none", [], ""
    return lambda x: onednn.qlinear_pointwise(x.view(torch.uint8), 1.0, 0, packed, *unscaled, *plain_output)


def int8_gemms(setup: Setup) -> dict[str, Rival]:
    """torch's get rounded inputs for nothing, and a copy of the weight for each direction."""
    rows = 20 if setup.tiny else setup.rows
    shapes = vit_shapes(64 if setup.tiny else 768)
    weights = [setup.random(*shape) for shape in shapes]
    inputs = inputs_for(weights, rows)
    floor = Rival(matmuls(GEMMS["F.linear"], weights, inputs))
    whole_weights = [torch.randint(-127, 128, shape, dtype=torch.int8) for shape in shapes]
    # Seven bits are the same signed and unsigned, and cannot saturate on AVX2.
    whole_inputs = {width: torch.randint(128, (rows, width), dtype=torch.int8) for width in inputs}
    in_floats = [weight.float() for weight in whole_weights], {k: x.float() for k, x in whole_inputs.items()}
    exact = functools.cache(Rival(matmuls(GEMMS["F.linear"], *in_floats)).__call__)

    def bare(ready: Callable[[Tensor], Product], is_slow: bool = False) -> Rival:
        run = matmuls(lambda weight: (ready(weight), ready(weight.T.contiguous())), whole_weights, whole_inputs)
        return Rival(run, expected=exact, is_slow=is_slow)

    return {
        FLOOR: floor,
        OURS: Rival(matmuls(_own_int8, weights, inputs), expected=floor, least_cosine=0.999),
        "int-mm": bare(_bare_int_mm, is_slow=torch.backends.cpu.get_cpu_capability() != "AVX512"),
        "qlinear": bare(functools.partial(_bare_qlinear, rows=rows, dtype=setup.dtype)),
    }


def gemm_cases(usual: Setup) -> Iterator[Case]:
    for setup in usual.on_plain_weights() if usual.device == "cpu" else ():
        for rows in (1, 17, 197, setup.rows):
            build, tags = functools.partial(gemms, rows=rows), {"op": "gemm", "rows": rows}
            yield Case(f"gemm-{setup.precision}-rows{rows}", setup, build, tags, 3, 15)
        if setup.is_quickest:
            yield Case("gemm-int8", setup, int8_gemms, {"op": "gemm in int8", "rows": setup.rows}, 3, 31)
