"""Launches every Triton kernel with every tile setting, for `gpu_dry_run.py` and `wgmma_hazards.py` to compile.

    python tools/gpu_dry_run.py --arch 90 tools/launch_all.py [--wide]
    python tools/wgmma_hazards.py tools/launch_all.py [--wide]

It fails if a `@jit` function of the package is left uncompiled.
`--wide` crosses more ranks, dtypes and neighbours than the tests have time for.
"""

import itertools
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from triton.runtime import driver

from pyfact.backends.triton import Triton
from pyfact.calls.adapter import AdapterCall, AdapterGrads
from pyfact.calls.bank import Bank, Down, Gathered, Mix, Steps, Up
from pyfact.calls.dense_weight import DenseWeightCall
from pyfact.calls.linear import LinearCall, LinearGrads
from pyfact.calls.loss import LossCall
from pyfact.calls.neighbours import Norm, Prologue, Scaling
from pyfact.calls.norm import NormCall
from pyfact.calls.operands import side_by_side
from pyfact.calls.pfa import PfaCall, PfaGrads
from pyfact.calls.rotary import RotaryCall
from pyfact.calls.updates import Adaptation, Update
from pyfact.kernels.gemm import LowRank, gemm
from pyfact.kernels.tiles import gemm_candidates
from pyfact.numerics import ceil_div
from pyfact.weights import Codec, Weight, rotated
from tools.jit_functions import all_compiled

ROWS = 3  # the row count picks tiles and a strategy, and is compiled into no kernel
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32, "tf32": torch.float32}
# in, out, weights, prologue
LAYERS = {
    "qkv": (1, 3, 3, "layer_norm"),
    "o": (1, 1, 1, "none"),
    "up": (1, 4, 1, "layer_norm"),
    "down": (4, 1, 1, "gelu"),
    "gate_up": (1, 8, 2, "rms_norm"),
    "gated": (4, 1, 1, "silu"),
}


@contextmanager
def precision(name: str) -> Iterator[torch.dtype]:
    before = torch.backends.cuda.matmul.fp32_precision
    torch.backends.cuda.matmul.fp32_precision = "tf32" if name == "tf32" else "ieee"
    yield DTYPES[name]
    torch.backends.cuda.matmul.fp32_precision = before


def _in_int8(matrix: torch.Tensor) -> Weight[torch.Tensor]:
    """Unwritten, as encoding takes time."""
    height, width = matrix.shape
    values = torch.empty(rotated.padded(height), rotated.padded(width), dtype=torch.int8)
    return Weight(values, (torch.empty(len(values)),), Codec(rotated.CODEC, (height, width)))


def linear_call(
    dtype: torch.dtype,
    layer: str,
    rank: int,
    d: int,
    rows: int,
    *,
    lora: bool = False,
    scaled: bool = False,
    int8: bool = False,
) -> LinearCall[torch.Tensor]:
    """Rank 0 has no update. `scaled` is a block under autocast, with LayerScale, dropout and drop-path."""
    (in_blocks, out_blocks, parts, prologue), stream = LAYERS[layer], torch.float32 if scaled else dtype
    x = torch.empty(1, rows, in_blocks * d * (1 + (layer == "gated")), dtype=stream if out_blocks > 1 else dtype)
    weights, vector = (torch.empty(out_blocks * d // parts, in_blocks * d, dtype=stream),) * parts, torch.empty(d)
    cores = (torch.empty(out_blocks // parts, in_blocks, rank, rank),) * parts
    update = Update(torch.empty(d, rank), cores, torch.empty(d, rank))
    if lora:
        update = Update(torch.empty(in_blocks, d, out_blocks * rank), (), torch.empty(out_blocks, d, in_blocks * rank))
    noise = (torch.empty(rows, out_blocks // parts * update.up.shape[-1]),) * parts
    residual = torch.empty(1, rows, d, dtype=stream) if out_blocks == 1 else None
    return LinearCall(
        x,
        tuple(map(_in_int8 if int8 else Weight, weights)),
        (weights[0].new_empty(len(weights[0])),) * parts,
        dtype,
        dtype if residual is None else stream,
        Adaptation((update,), tuple(side_by_side(weights)), 0.5, noise, 0.1) if rank else None,
        Prologue(Norm(vector.to(stream), vector.to(stream), 1e-6, prologue == "rms_norm"))
        if prologue.endswith("norm")
        else Prologue(None, prologue, layer == "gated"),
        Scaling(1.1, vector, residual.bool(), torch.ones(1)) if scaled and residual is not None else None,
        residual,
    )


def fact(kind: str, layer: str, rank: int, d: int = 768, fused: bool = False, rows: int = 0, **options: bool) -> None:
    with precision(kind) as dtype:
        call = linear_call(dtype, layer, rank, d, rows or ROWS, **options)
        wanted = LinearGrads(True, rank > 0, rank > 0 and not options.get("lora"), rank > 0)
        for backend in map(Triton, ["cublas", "fused"] if fused else ["cublas"]):
            y, state = backend.linear(call, True)
            dy = [y.new_empty(1, y.shape[1], weight.shape[0]) for weight in call.weights]
            grads = backend.linear_backward(call, state, dy, None if call.prologue.norm is None else call.x, wanted)
        if rank:
            backend.sum_terms([[stack] for stack in grads[1:] if stack is not None])


def one_token(kind: str, layer: str, rank: int, d: int = 768, **options: bool) -> None:
    with precision(kind) as dtype:
        call = linear_call(dtype, layer, rank, d, 1, **options)
        assert call.adaptation is not None
        Triton("").linear(call._replace(adaptation=call.adaptation._replace(noise=())), False)


def norm(kind: str, d: int = 768) -> None:
    x = torch.empty(ROWS, d, dtype=DTYPES[kind])
    call = NormCall(x, Norm(x[0], x[0], 1e-6), x.dtype)
    y, stats = Triton("").norm(call)
    Triton("").norm_backward(call, stats, y, y)


def rotary(kind: str, width: int, turned: int, *, normed: bool = False, interleaved: bool = False) -> None:
    """Flash attention returns its gradient in pieces, and the reference's returns it whole."""
    qkv = torch.zeros(1, ROWS, 4 * width, dtype=DTYPES[kind])
    table = qkv.new_zeros(1, ROWS, turned) if turned else None
    norms = (Norm(qkv.new_zeros(width), None, 1e-6, True),) * 2 if normed else ()
    call = RotaryCall(qkv, 2, 1, table, table, norms, interleaved)
    out = Triton("").rotary(call)
    pieces = [out.new_zeros(1, ROWS, heads * width) for heads in (2, 1, 1)]
    Triton("").rotary_backward(call, [out] if interleaved else pieces)


def tunable_gemms(arch: int, rank: int = 16) -> None:
    x, weight, y = (torch.zeros(shape, dtype=torch.bfloat16) for shape in ((ROWS, 768), (768, 768), (ROWS, 768)))
    low_rank = LowRank(x[:, :rank].contiguous(), torch.zeros(768, rank))
    for tiles in gemm_candidates(x.dtype, (768,), arch):
        gemm(y, x, weight.T, low_rank=low_rank, bias=y[0], addend=x, tiles=tiles)
        gemm(y, x, weight, low_rank=low_rank, tiles=tiles)


def adapter(kind: str, bottleneck: int, activation: str, d: int = 768) -> None:
    with precision(kind) as dtype:
        x, down, up = (torch.zeros(shape, dtype=dtype) for shape in ((ROWS, d), (bottleneck, d), (d, bottleneck)))
        call = AdapterCall(x, down, (up,), up[0], x[0], x, 0.1, activation, dtype, dtype)
        y, state = Triton("").adapter(call, True)
        Triton("").adapter_backward(call, state, y, y, AdapterGrads(True, False, False, False, False))


def pfa(kind: str, count: int, d: int = 768, projected: bool = False, tokens: int = 197) -> None:
    frames = torch.zeros(1, count, tokens, d, dtype=DTYPES[kind])
    keys = frames.new_zeros(1, count, 256) if projected else None
    text = frames.new_zeros(1, 256 if projected else d)
    call = PfaCall(frames, text, keys, torch.ones(1, count).bool(), 1.0, True)
    out, weights = Triton("").pfa(call)
    Triton("").pfa_backward(call, weights, out, weights, PfaGrads(True, True, projected))


def dense_weight(kind: str, rank: int, d: int = 768, shape: tuple[int, int] = (3072, 768)) -> None:
    weight, factor = torch.zeros(shape, dtype=DTYPES[kind]), torch.zeros(d, rank)
    core = torch.zeros(ceil_div(shape[0], d), ceil_div(shape[1], d), rank, rank)
    Triton("").dense_weight(DenseWeightCall(weight, factor, core, factor, 1.0))


def loss(kind: str, d: int = 576, vocabulary: int = 512, cap: float | None = None, save: bool = True) -> None:
    x, weight = (torch.zeros(rows, d, dtype=DTYPES[kind]) for rows in (ROWS, vocabulary))
    bias = None if cap is None else weight.new_zeros(vocabulary)
    Triton("").loss(LossCall(x, weight, bias, torch.arange(ROWS), -100, 1.0, cap, x.dtype), save)


def gathered(kind: str, layer: str, d: int = 768, rank: int = 8, samples: int = 2, **options: bool) -> None:
    """A mixed batch's linear, and a head on the same input."""
    with precision(kind) as dtype:
        call = linear_call(dtype, layer, 0, d, samples * ROWS, **options)
        outputs, inputs = call.weights[0].shape
        steps = Steps([Down(torch.zeros(rank, inputs))], [Up(torch.zeros(rank, outputs))])
        banks = [Bank({0: steps}, 1, call.x.device, torch.float32) for _ in range(samples)]
        mix, columns = Mix(banks, [1] * samples), [band.start for band in side_by_side(call.weights)]
        Triton("").gathered_linear(call, Gathered(mix, tuple((0, column) for column in columns)))
        x = torch.empty(samples, inputs, dtype=dtype)
        Triton("").gathered_head(x.new_empty(samples, rank), x, Gathered(mix, ((0, 0),)))


def production(arch: int) -> None:
    """ViT-B, BLIP and a language model's MLP in bf16."""
    for layer in ("qkv", "o", "up", "down"):
        fact("bf16", layer, 16, rows=64 * 197, fused=layer == "qkv")
    fact("bf16", "qkv", 0, rows=16 * 197)
    fact("bf16", "down", 0)
    fact("bf16", "gate_up", 16)
    one_token("bf16", "qkv", 16)
    norm("bf16")
    rotary("bf16", 64, 64)
    rotary("bf16", 128, 128, normed=True)
    tunable_gemms(arch)
    for bottleneck in (128, 512):
        adapter("bf16", bottleneck, "relu")
    pfa("bf16", 8)
    loss("bf16")
    gathered("bf16", "qkv")


def other_tiles() -> None:
    """Every tile setting that `production` leaves out."""
    fact("fp16", "o", 128, fused=True, rows=64 * 197)
    fact("bf16", "gated", 8, scaled=True)
    fact("fp16", "up", 32)
    fact("fp32", "up", 8, lora=True, fused=True)
    fact("tf32", "down", 64)
    fact("bf16", "o", 3, d=100)
    one_token("fp32", "down", 8, lora=True)
    for kind, bottleneck in (
        ("fp16", 16),
        ("fp16", 32),
        ("bf16", 64),
        ("fp16", 256),
        ("fp32", 8),
        ("tf32", 32),
        ("fp32", 64),
        ("fp32", 512),
    ):
        adapter(kind, bottleneck, "gelu")
    adapter("fp16", 256, "relu")
    pfa("fp32", 40, d=100, projected=True)
    rotary("fp32", 80, 20, interleaved=True)
    dense_weight("bf16", 24)
    loss("fp16", d=101, vocabulary=77, cap=30.0)
    gathered("fp32", "o", d=100, scaled=True)


def in_int8() -> None:
    """Each tile setting, and each way to z."""
    fact("bf16", "qkv", 16, rows=64 * 197, int8=True)
    fact("bf16", "down", 16, rows=16 * 197, int8=True)
    fact("fp16", "gated", 40, d=576, rows=2048, scaled=True, int8=True)
    fact("fp32", "gate_up", 3, d=100, rows=197, int8=True)
    one_token("bf16", "qkv", 16, int8=True)


def wide_in_int8() -> None:
    for layer, rank in ("o", 0), ("up", 4), ("gate_up", 32), ("down", 128):
        fact("bf16", layer, rank, 576 if rank == 32 else 768, rows=64 * 197, scaled=rank == 0, int8=True)
    fact("fp16", "qkv", 8, d=80, rows=64 * 197, lora=True, int8=True)
    fact("fp32", "down", 16, rows=197, int8=True)
    fact("bf16", "qkv", 24, d=101, rows=197, int8=True)
    one_token("fp32", "gated", 8, d=576, lora=True, int8=True)


def wide(arch: int) -> None:
    for kind, layer, rank in itertools.product(("bf16", "fp32", "tf32"), LAYERS, (4, 24, 32, 128)):
        d, lora = {4: 384, 32: 1024}.get(rank, 768), rank == 128 and layer != "o"
        fact(kind, layer, rank, d, fused=True, rows=16 * 197 if rank == 24 else 64 * 197, lora=lora, scaled=rank == 4)
        one_token(kind, layer, rank, d, lora=lora)
    for kind, layer in itertools.product(("fp16", "fp32"), LAYERS):
        fact(kind, layer, 40, d=101, fused=True)
    for rank in (1, 8, 64, 128):
        tunable_gemms(arch, rank)
    for kind, bottleneck in itertools.product(("bf16", "tf32"), (1, 48, 63, 100, 192, 1024)):
        adapter(kind, bottleneck, "gelu", d=101 if bottleneck in (63, 100) else 1024)
    for kind, count in itertools.product(("fp16", "fp32"), (1, 20)):
        pfa(kind, count, d=101)
    for kind, (width, turned) in itertools.product(("fp16", "fp32"), ((256, 256), (96, 72), (101, 0))):
        rotary(kind, width, turned, normed=True)
    dense_weight("fp32", 128, d=101)
    for kind, cap, save in itertools.product(("bf16", "fp32"), (None, 30.0), (False, True)):
        loss(kind, d=4096, vocabulary=513, cap=cap, save=save)
    for kind, layer, d in itertools.product(DTYPES, ("o", "down"), (101, 768)):
        gathered(kind, layer, d, scaled=layer == "o")


if __name__ == "__main__":
    torch.Tensor.addmm_ = lambda out, *_: out  # nothing reads the results, and cuBLAS's stand-in is slow
    target = driver.active.get_current_target().arch
    with all_compiled():
        production(target)
        other_tiles()
        in_int8()
        if "--wide" in sys.argv:
            wide(target)
            wide_in_int8()
