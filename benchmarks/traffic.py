"""Counts each Triton launch's bytes and operations against the floor's, at H100 shapes, without running anything.

A launch is charged once for each array that it is handed, so this is the traffic if no cache held anything between
launches. It is a count, not a measurement.
"""

from collections.abc import Callable, Mapping, Sequence
from unittest.mock import patch

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode
from triton.runtime import JITFunction

from pyfact.backends import calls
from pyfact.backends.triton import Triton

ROWS, WIDTH, RANK = 64 * 197, 768, 16
Launches = list[tuple[str, int, int]]  # name, bytes, floating-point operations


def _operations(name: str, given: Mapping[str, int]) -> int:
    if name == "project_kernel":
        return 2 * ROWS * given["RANK"] * (given["WIDTH"] + given["BLOCKS"] * given["SECOND_WIDTH"])
    if name == "gemm_kernel":
        return 2 * ROWS * given["N"] * (given["K"] + given["RANK"])
    if name == "factor_grads_kernel":
        return 2 * ROWS * RANK * (given["K"] + given["N"] + given["K"] * given["N"] // WIDTH**2 * RANK)
    return 4 * ROWS * given["D"] * given["R"] if name == "bottleneck_kernel" else 0


def count(work: Callable[[], object]) -> Launches:
    launches: Launches = []

    def launched(kernel: JITFunction, *args: object, **given: int) -> None:
        arrays = {id(arg): arg.nbytes for arg in args if isinstance(arg, Tensor)}
        launches.append(
            (kernel.__name__.removesuffix("_kernel"), sum(arrays.values()), _operations(kernel.__name__, given))
        )

    class Gemms(TorchDispatchMode):
        def __torch_dispatch__(
            self, op: OpOverload, types: object, args: Sequence[Tensor] = (), kwargs: dict[str, object] | None = None
        ) -> Tensor:
            out, kwargs = op(*args, **(kwargs or {})), kwargs or {}
            if op.overloadpacket.__name__ in ("mm", "addmm_"):
                a, b = args[-2:]
                passes = 2 if len(args) == 3 and kwargs.get("beta", 1) else 1
                launches.append(("cuBLAS", a.nbytes + b.nbytes + passes * out.nbytes, 2 * a.numel() * b.shape[1]))
            return out

    with patch.object(JITFunction, "run", launched), Gemms():
        work()
    return launches


def _empty(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def linear(outs: int, ins: int, strategy: str) -> tuple[Launches, Launches]:
    x, weight = _empty(ROWS, ins * WIDTH), _empty(outs * WIDTH, ins * WIDTH)
    update = calls.Update(_empty(WIDTH, RANK), _empty(outs, ins, RANK, RANK), _empty(WIDTH, RANK))
    keep = _empty(ROWS, outs * RANK, dtype=torch.bool)
    adaptation = calls.Adaptation(update, (calls.Band(0, len(weight)),), 1.0, keep)
    call = calls.LinearCall(x, (weight,), (None,), x.dtype, x.dtype, adaptation)

    def work() -> None:
        y, state = Triton(strategy).linear(call)
        Triton(strategy).linear_backward(call, state, y, None, calls.LinearGrads(True, True, True, True))

    return count(work), count(lambda: x @ weight.T @ weight)


def adapter(rank: int) -> tuple[Launches, Launches]:
    x, down, up = _empty(ROWS, WIDTH), _empty(rank, WIDTH), _empty(WIDTH, rank)
    call = calls.AdapterCall(x, down, (up,), None, None, x, 0.1, "relu", x.dtype, x.dtype)

    def work() -> None:
        y, state = Triton("").adapter(call, True)
        Triton("").adapter_backward(call, state, y, y, calls.AdapterGrads(True, True, True, False, False))

    return count(work), 3 * count(lambda: x @ down.T @ up.T)


def pfa() -> tuple[Launches, Launches]:
    call = calls.PfaCall(_empty(32, 8, 197, WIDTH), _empty(32, WIDTH), None, None, 1.0, False)
    return count(lambda: Triton("").pfa(call)), [("scale", 2 * call.frames.nbytes, 0)]


def rows() -> list[list[str]]:
    works = {
        f"{outs * WIDTH} x {ins * WIDTH}, {strategy}": linear(outs, ins, strategy)
        for outs, ins in ((1, 1), (3, 1), (4, 1), (1, 4))
        for strategy in ("fused", "cublas")
    }
    works |= {f"UniAdapter, bottleneck {rank}": adapter(rank) for rank in (128, 512)} | {"PFA forward": pfa()}
    table = []
    for name, (ours, floor) in works.items():
        totals = [[sum(launch[i] for launch in launches) for launches in (ours, floor)] for i in (1, 2)]
        each = ", ".join(f"{kernel} {size / 1e6:.0f}" for kernel, size, _ in ours)
        table.append([name, each, *(f"{a / b:.2f}" if b else "" for a, b in totals)])
    return table
