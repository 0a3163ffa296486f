"""Times FacT's GEMM strategies and tiles, for `auto` to look up later."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch
import triton
from triton.testing import do_bench

from ...kernels import tuning
from ...kernels.gemm import LowRank
from ...kernels.tiles import Tiles, gemm_candidates
from .linear import accumulate

Timer = Callable[[Callable[[], object]], float]

# The fused GEMM must win by this much: cuBLAS is the safer bet at the row counts between those measured.
MARGIN = 0.98


def device_time(work: Callable[[], object]) -> float:
    return do_bench(work, warmup=5, rep=20, return_mode="median")


def _measure(
    device: torch.device, rows: int, inner: int, columns: int, width: int, rank: int, backward: bool, timer: Timer
) -> dict[Tiles | None, float]:
    def random(*shape: int) -> torch.Tensor:
        return (torch.randn(shape, device=device) / shape[-1] ** 0.5).bfloat16()

    a, b = random(rows, inner), random(inner, columns) if backward else random(columns, inner).T
    narrow, factor = random(rows, columns // width * rank), random(width, rank).float()
    expected = a.float() @ b.float() + (narrow.float().view(rows, -1, rank) @ factor.T).flatten(1)
    major, minor = torch.cuda.get_device_capability(device) if device.type == "cuda" else (8, 6)
    times: dict[Tiles | None, float] = {}
    for tiles in (None, *gemm_candidates(a.dtype, (inner, columns, width), 10 * major + minor)):
        out = torch.full_like(expected, torch.nan, dtype=a.dtype)

        def work(out: torch.Tensor = out, tiles: Tiles | None = tiles) -> None:
            accumulate(out, a, b, LowRank(narrow, factor), tiles)

        work()
        if not (out - expected).norm() <= 0.01 * expected.norm():
            raise RuntimeError(f"{tiles or 'cuBLAS'} gave a wrong result at {rows} x {inner} x {columns}, rank {rank}")
        times[tiles] = timer(work)
    return times


def tune(
    device: torch.device,
    folder: Path,
    widths: Sequence[int],
    rows: Sequence[int],
    ranks: Sequence[int],
    timer: Timer = device_time,
) -> Iterator[str]:
    """Stores the winner for each layer shape of a transformer in bf16, and yields a line about each."""
    file, versions = folder / tuning.table_name(device), {"torch": torch.__version__, "triton": triton.__version__}
    shapes = ((1, 1), (1, 3), (3, 1), (1, 4), (4, 1))
    for width, (ins, outs), count, rank, backward in itertools.product(widths, shapes, rows, ranks, (False, True)):
        times = _measure(device, count, ins * width, outs * width, width, rank, backward, timer)
        winner = min(times, key=lambda tiles: times[tiles] * (MARGIN if tiles is None else 1))
        key = tuning.Shape.of(torch.bfloat16, count, ins * width, outs * width, rank, backward)
        tuning.write_table(file, {key: winner}, versions)
        yield f"{key}: {tuple(winner) if winner else 'cuBLAS'}, {times[winner] / times[None]:.2f} of cuBLAS's time"
