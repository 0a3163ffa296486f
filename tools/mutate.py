"""Plants one bug at a time in the kernels, and checks that a test fails. Arguments narrow it to some files."""

import sys
from typing import NamedTuple

from scratch_copy import build, python, scratch_copy

from pyfact.backends.cpp import LEVELS


class Bug(NamedTuple):
    file: str
    right: str
    wrong: str
    test_file: str
    tests: str  # a pytest -k expression


FACT, CALLS, ADAPTER = "ops/test_fact", "ops/test_linear_calls", "ops/test_adapter"
PFA, ATTENTION, GEMM = "ops/test_pfa", "ops/test_attention", "kernels/test_gemm"
GATHERED = "pool/test_kernels"
TRITON = [
    Bug("kernels/project.py", "2 * rows + 1, rstd", "2 * rows + 1, mean", CALLS, "prologues and triton"),
    Bug("kernels/rank_space.py", "    tile *= narrow.scale\n", "", FACT, "awkward_shapes and triton"),
    Bug("kernels/operands.py", "rows // tokens", "rows % tokens", CALLS, "epilogue and triton"),
    Bug("kernels/pack.py", "block, within, slots, OUTER)", "block, within, slots + 1, OUTER)", CALLS, "both_ways"),
    Bug(
        "kernels/epilogue.py",
        "tile += load_tile(addend_ptr",
        "tile -= load_tile(addend_ptr",
        CALLS,
        "epilogue and triton",
    ),
    Bug("kernels/few_rows.py", "update * narrow.scale", "update", CALLS, "few_rows"),
    Bug("kernels/sum_terms.py", "total += load_tile(", "total = load_tile(", CALLS, "every_term"),
    Bug("kernels/primitives.py", "0.134145", "0.044715", CALLS, "prologues and triton and gelu_tanh"),
    Bug(
        "pyfact/backends/triton/replay.py",
        "t.shape, t.stride(), t.dtype",
        "t.shape, t.dtype",
        "kernels/test_replay",
        "",
    ),
    Bug("kernels/gemm.py", "NARROW_STRIDE + block * RANK", "NARROW_STRIDE", FACT, "awkward_shapes and triton"),
    Bug("kernels/gradients.py", "TILES.m) < count", "TILES.m) < count - 1", FACT, "awkward_shapes and triton"),
    Bug("kernels/prologue_backward.py", "tl.sum(grad * unit,", "tl.sum(grad,", CALLS, "prologues and triton"),
    Bug("kernels/dense_weight.py", "+ scale * update", "+ update", FACT, "dense_weight and triton"),
    Bug("kernels/bottleneck.py", "activate_backward(acc * scale,", "activate_backward(acc,", ADAPTER, "triton"),
    Bug("kernels/pfa.py", "scores, index < count)", "scores, index < count - 1)", PFA, "test_shapes and triton"),
    Bug("kernels/pfa.py", "tl.where(at < D,", "tl.where(at <= D,", PFA, "test_shapes and triton"),
    Bug("kernels/pfa.py", "(dweights - expected)", "dweights", PFA, "test_shapes and triton"),
    Bug("kernels/gathered.py", "rows < end, ranks < rank", "rows <= end, ranks < rank", GATHERED, "heads and triton"),
    Bug("kernels/gathered.py", "t_ptr + site * depth + slot", "t_ptr + slot", GATHERED, "own_update and triton"),
    Bug(
        "kernels/gathered.py",
        "DTYPE), total, PRECISION)",
        "DTYPE), 0 * total, PRECISION)",
        GATHERED,
        "own_update and triton",
    ),
    Bug("kernels/gathered.py", "(within >= 0) & (within < width)", "within < width", GATHERED, "own_update and triton"),
]
CPP = [
    Bug("csrc/gemm.cpp", "{target, stride, !first}", "{target, stride, false}", GEMM, "passes"),
    Bug("csrc/gemm.cpp", "if (whole < words) step(", "if (whole > words) step(", GEMM, "row"),
    Bug("csrc/gemm.cpp", "row_of(g.bias, 0, columns.begin)", "row_of(g.bias, 0)", CALLS, "unequal and cpp"),
    Bug("csrc/linear.cpp", "    scale_and_drop(u, row, g);\n", "", CALLS, "epilogue and cpp"),
    Bug("csrc/attention.cpp", "(load(ds + j) - expected)", "load(ds + j)", ATTENTION, "cpp"),
    Bug("csrc/attention.cpp", "mass == 0 ? 0 : 1 / mass", "1 / mass", ATTENTION, "masks and cpp"),
    Bug("csrc/pfa.cpp", "p.mean ? real_frames(p, clip) : 1", "p.mean ? p.count : 1", PFA, "test_shapes and cpp"),
    Bug("csrc/activation.h", "share + 0.39894228f", "share + 0.3989f", CALLS, "far_from_zero"),
    Bug("csrc/prologue.h", "first_lanes(x.get(i, n) - mean, n)", "x.get(i, n) - mean", CALLS, "prologues and cpp"),
    Bug("csrc/pack.h", "if (word + i < words) store(place", "if (word + i + 1 < words) store(place", GEMM, "packed"),
    Bug("csrc/tile.h", "  strips(micro_kernel<Pairs, 1, Vectors>, 1);\n", "", GEMM, "packed"),
    Bug("csrc/parallel.h", "for (Index copy = 1;", "for (Index copy = 2;", CALLS, "threads_share"),
    Bug("csrc/gathered.cpp", "index * g.depth + down.slot", "down.slot", GATHERED, "own_update and cpp"),
    Bug("csrc/gathered.h", "rows_per_share <= begin)", "rows_per_share <= end)", GATHERED, "cpp"),
    Bug("csrc/gathered.h", "weight + rank * up.width", "weight", GATHERED, "own_update and cpp"),
    # Only the baseline level has these lines.
    Bug("csrc/simd.h", "h, h + 4, h + 1, h + 5", "h, h + 4, h + 1, h + 4", GEMM, "portable"),
    Bug("csrc/matrix.h", "0xfff + (size >> 13 & 1)", "0xfff", GEMM, "round and portable"),
]
AMX = [
    Bug("csrc/amx.h", "row_stride, words));", "row_stride));", GEMM, "amx"),
    Bug("csrc/amx.h", "_tile_dpbf16ps(3, 5, 7)", "_tile_dpbf16ps(3, 5, 6)", GEMM, "amx"),
    Bug("csrc/pack.h", "word < padded; ++word", "word < words; ++word", GEMM, "amx"),
]
TESTS_FAILED = 1

if __name__ == "__main__":
    missed = 0
    with scratch_copy() as copy:
        for bug in TRITON + CPP + AMX:
            if sys.argv[1:] and not bug.file.startswith(tuple(sys.argv[1:])):
                continue
            if bug in AMX and "amx" not in LEVELS:
                print(f"not run, as this CPU has no AMX  {bug.file}: {bug.right.strip()}")
                continue
            source = (copy / bug.file).read_text()
            if source.count(bug.right) != 1:
                sys.exit(f"{bug.file} no longer has exactly one {bug.right!r}")
            (copy / bug.file).write_text(source.replace(bug.right, bug.wrong))
            if bug not in TRITON:
                build(copy, "-O0")
            pytest = "-m", "pytest", "-x", f"tests/{bug.test_file}.py", "-k", bug.tests
            caught = python(copy, *pytest, quiet=True) == TESTS_FAILED
            (copy / bug.file).write_text(source)
            missed += not caught
            print(f"{'caught' if caught else 'MISSED'}  {bug.file}: {bug.right.strip()}", flush=True)
    sys.exit(bool(missed))
