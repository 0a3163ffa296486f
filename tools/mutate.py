"""Plants one bug at a time in the kernels, and checks that a test fails."""

import argparse
import multiprocessing
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import NamedTuple

import pytest
from scratch_copy import build, python, scratch_copy


class Bug(NamedTuple):
    file: str
    right: str
    wrong: str
    test_file: str
    tests: str  # a pytest -k expression

    @property
    def pytest_arguments(self) -> list[str]:
        return ["-x", f"tests/{self.test_file}.py", "-k", self.tests]


FACT, CALLS, ADAPTER = "ops/test_fact", "ops/test_linear_calls", "ops/test_adapter"
PFA, ATTENTION, GEMM = "ops/test_pfa", "ops/test_attention", "kernels/test_gemm"
GATHERED = "pool/test_kernels"
INT8 = "ops/test_int8_calls"
INT8_TILES = "kernels/test_int8"
ROTARY = "ops/test_rotary"
LOSS = "ops/test_loss"
REPLAY = "pyfact/backends/triton/replay.py"
REPLAYS = "kernels/test_replay"
TRITON = [
    Bug("kernels/linear/project.py", "2 * rows + 1, rstd", "2 * rows + 1, mean", CALLS, "prologues and triton"),
    Bug("kernels/linear/rank_space.py", "    tile *= narrow.scale\n", "", FACT, "awkward_shapes and triton"),
    Bug("kernels/operands.py", "rows // tokens", "rows % tokens", CALLS, "epilogue and triton"),
    Bug(
        "kernels/linear/pack.py", "block, within, slots, OUTER)", "block, within, slots + 1, OUTER)", CALLS, "both_ways"
    ),
    Bug(
        "kernels/linear/epilogue.py",
        "tile += load_tile(addend_ptr",
        "tile -= load_tile(addend_ptr",
        CALLS,
        "epilogue and triton",
    ),
    Bug("kernels/linear/few_rows.py", "update * narrow.scale", "update", CALLS, "few_rows"),
    Bug("kernels/sum_terms.py", "total += load_tile(", "total = load_tile(", "kernels/test_launches", "many_terms"),
    Bug("kernels/primitives.py", "0.134145", "0.044715", CALLS, "prologues and triton and gelu_tanh"),
    Bug(REPLAY, "self._add(self._constant(bare(op)) + self._arguments(args, kwargs))", "pass", REPLAYS, "strides"),
    Bug("kernels/gemm.py", "NARROW_STRIDE + block * RANK", "NARROW_STRIDE", FACT, "awkward_shapes and triton"),
    Bug("kernels/linear/gradients.py", "TILES.m) < count", "TILES.m) < count - 1", FACT, "awkward_shapes and triton"),
    Bug("kernels/linear/prologue_backward.py", "tl.sum(grad * unit,", "tl.sum(grad,", CALLS, "prologues and triton"),
    Bug("kernels/loss.py", "pull * fade,", "pull,", LOSS, "metrics_and and triton"),
    Bug("kernels/loss.py", "shares * bend * LIFT", "shares * LIFT", LOSS, "metrics_and and triton and cap"),
    Bug("kernels/dense_weight.py", "+ scale * update", "+ update", FACT, "dense_weight and triton"),
    Bug("kernels/bottleneck.py", "activate_backward(acc * scale,", "activate_backward(acc,", ADAPTER, "triton"),
    Bug(
        "kernels/pfa.py",
        "scores, index < count)",
        "scores, index < count - 1)",
        PFA,
        "test_shapes and shape3 and triton",
    ),
    Bug("kernels/pfa.py", "tl.where(at < D,", "tl.where(at <= D,", PFA, "test_shapes and triton"),
    Bug("kernels/pfa.py", "(dweights - expected)", "dweights", PFA, "test_shapes and triton"),
    Bug("kernels/int8/hadamard.py", "    shared ^= shared >> 4\n", "", INT8, "unequal and triton"),
    Bug("kernels/int8/hadamard.py", "DTYPE else 3", "DTYPE else 1", INT8, "unequal and triton"),
    Bug("kernels/int8/rounding.py", "(1.5 * 2**23)", "(1.5 * 2**23 + 1)", INT8, "unequal and triton"),
    Bug("kernels/int8/rounding.py", "scales[INDEX] + cols", "scales[0] + cols % BLOCK", INT8, "unequal and triton"),
    Bug("kernels/int8/rounding.py", ", tl.trans(tile))", ", tile)", INT8, "unequal and triton"),
    Bug("kernels/int8/gemm.py", "rows * INNER_BANDS + i,", "rows * INNER_BANDS,", INT8, "unequal and triton"),
    Bug("kernels/int8/gemm.py", "place // SIDE.block, whole_span)", "0, whole_span)", INT8, "unequal and triton"),
    Bug(
        "kernels/int8/gemm.py", "        acc, second = tl.split", "        second, acc = tl.split", INT8_TILES, "large"
    ),
    Bug("kernels/rotary.py", "sin_ptr, positions, partners,", "sin_ptr, positions, cols,", ROTARY, "triton"),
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
# The same on every card, and shown only by a later replay than the first: not the self-check's to find.
HOST = [Bug(REPLAY, "t.shape, t.stride(), t.dtype", "t.shape, t.dtype", REPLAYS, "strides")]
CPP = [
    Bug("csrc/gemm/gemm.cpp", "sums.add = start_.has_floats", "sums.add = false", GEMM, "passes"),
    Bug("csrc/gemm/gemm.cpp", "first == 0 && start_.word > 0", "false", INT8, "passes"),
    Bug("csrc/gemm/rotated.h", "load(column_scales + column)", "load(column_scales + first)", INT8, "bits"),
    Bug("csrc/hadamard.h", "block[i] - block[partner]", "block[partner] - block[i]", INT8, "bits"),
    Bug("csrc/ops/rounding.h", "source.from(r.column)", "source", INT8, "unequal and cpp"),
    Bug("csrc/ops/rank_space.h", "(count_ == 1 ? 0 : n)", "0", CALLS, "epilogue and cpp"),
    Bug("csrc/isa/parts/saturating_int8.h", "(pair_sums) > 128", "(pair_sums) > 129", INT8, "saturation and avx2"),
    Bug("csrc/isa/parts/widened_int8.h", "(Bits)(in_high_byte >> 8)", "(Bits)in_high_byte >> 8", INT8, "portable"),
    Bug("csrc/gemm/finish.h", "{row_of(g.bias, 0, columns.begin)", "{row_of(g.bias, 0)", CALLS, "unequal and cpp"),
    Bug("csrc/gemm/few_rows.h", "if (rest > 0) step(", "if (rest < 0) step(", GEMM, "row"),
    Bug("csrc/gemm/pack.h", "if (word + i < words) store(", "if (word + i + 1 < words) store(", GEMM, "packed"),
    Bug("csrc/gemm/tile.h", "    strips(micro_kernel<Dot, 1, Vectors>, 1);\n", "", GEMM, "packed"),
    Bug("csrc/gemm/expand.h", "rows_per_share <= begin)", "rows_per_share <= end)", GATHERED, "cpp"),
    Bug("csrc/gemm/expand.h", "weight + rank * up.width", "weight", GATHERED, "own_update and cpp"),
    Bug("csrc/ops/linear.cpp", "    scale_and_drop(u, row, g);\n", "", CALLS, "epilogue and cpp"),
    Bug("csrc/ops/attention.cpp", "share.end > group_end", "share.end >= group_end", ATTENTION, "share_a_group"),
    Bug("csrc/ops/attention/backward.h", "(load(dshares + at) - means[j])", "load(dshares + at)", ATTENTION, "cpp"),
    Bug("csrc/ops/attention/forward.h", "if (sums.add) fade(tile, softmax);", "", ATTENTION, "ranges and cpp"),
    Bug("csrc/ops/attention/operands.h", "in_pairs(tile.keys.end)", "tile.keys.end / 2 * 2", ATTENTION, "cpp"),
    Bug("csrc/ops/attention/softmax.h", "total == 0.f ? Vec{} : faded", "faded", ATTENTION, "masks and cpp"),
    Bug("csrc/ops/attention/tiles.h", "top > -1e30f", "top > -kInfinity", ATTENTION, "sees_no_key and cpp"),
    Bug("csrc/ops/rotary.cpp", "is_transposed_ ? swap_neighbours(signed_sin) : ", "", ROTARY, "cpp"),
    Bug("csrc/ops/pfa.cpp", "p.mean ? real_frames(p, clip) : 1", "p.mean ? p.count : 1", PFA, "test_shapes and cpp"),
    Bug("csrc/ops/loss.cpp", "tally.moment * fade", "tally.moment", LOSS, "metrics_and and cpp"),
    Bug("csrc/ops/loss.cpp", "s.pull.data && fade != 1", "s.pull.data && fade == 1", LOSS, "metrics_and and cpp"),
    Bug("csrc/ops/activation.h", "share + 0.39894228f", "share + 0.3989f", CALLS, "far_from_zero"),
    Bug("csrc/ops/prologue.h", "first_lanes(x.get(i, n) - mean, n)", "x.get(i, n) - mean", CALLS, "prologues and cpp"),
    Bug("csrc/ops/gathered.cpp", "index * g.depth + down.slot", "down.slot", GATHERED, "own_update and cpp"),
    Bug("csrc/parallel.h", "for (Index copy = 1;", "for (Index copy = 2;", CALLS, "threads_share"),
    # Only the baseline level has these lines.
    Bug("csrc/isa/parts/vectors.h", "h, h + 4, h + 1, h + 5", "h, h + 4, h + 1, h + 4", GEMM, "portable"),
    Bug("csrc/isa/portable.h", "0xfff + (size >> 13 & 1)", "0xfff", GEMM, "round and portable"),
]
AMX = [
    Bug("csrc/isa/parts/amx_tile.h", "row_stride, words));", "row_stride));", GEMM, "amx"),
    Bug("csrc/isa/parts/amx_tile.h", "registers<3, 5, 7>", "registers<3, 5, 6>", GEMM, "amx"),
    Bug("csrc/gemm/pack.h", "word < panels.words; ++word", "word < words; ++word", GEMM, "amx"),
]
TESTS_FAILED = 1


@contextmanager
def planted(bug: Bug, copy: Path) -> Iterator[None]:
    source = (copy / bug.file).read_text()
    if source.count(bug.right) != 1:
        sys.exit(f"{bug.file} no longer has exactly one {bug.right!r}")
    (copy / bug.file).write_text(source.replace(bug.right, bug.wrong))
    yield
    (copy / bug.file).write_text(source)


def a_test_fails(bug: Bug, copy: Path) -> bool:
    if bug not in TRITON + HOST:
        build(copy, "-O0")
    return python(copy, "-m", "pytest", *bug.pytest_arguments, quiet=True, PYFACT_SELF_CHECK="0") == TESTS_FAILED


class _FirstFailure:
    """A plugin of pytest."""

    message = ""

    def pytest_exception_interact(self, call: pytest.CallInfo[None]) -> None:
        self.message = self.message or str(call.excinfo.value)


def _exit_with_the_self_checks_verdict(bug: Bug, copy: Path) -> None:
    os.chdir(copy)
    sys.path.insert(0, str(copy))
    sys.dont_write_bytecode = True  # a bug of the same length, planted within a second, would get stale code
    os.environ["PYFACT_SELF_CHECK"] = "1"
    failure = _FirstFailure()
    with tempfile.TemporaryFile("w") as log, redirect_stdout(log):
        pytest.main([*bug.pytest_arguments, "--tb=no"], [failure])
    print(f"  {failure.message.partition(': ')[2][:200]}", flush=True)
    sys.exit("failed the self-check" not in failure.message)


def the_self_check_objects(bug: Bug, copy: Path) -> bool:
    """The bug's tests serve only as users: the check must raise before a wrong value reaches any of them."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "pytest"])
    process = context.Process(target=_exit_with_the_self_checks_verdict, args=(bug, copy))
    process.start()
    process.join()
    return process.exitcode == 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", help="only the bugs in files whose paths start so")
    parser.add_argument("--self-check", action="store_true", help="the self-check must catch Triton's bugs, unaided")
    options = parser.parse_args()
    from pyfact.backends.cpp.gemm import LEVELS  # not at the top, which the processes of --self-check run too

    bugs = TRITON if options.self_check else TRITON + HOST + CPP + AMX
    is_caught = the_self_check_objects if options.self_check else a_test_fails
    outcomes = []
    with scratch_copy() as copy:
        for bug in bugs:
            if not bug.file.startswith(tuple(options.files) or ""):
                continue
            if bug in AMX and "amx" not in LEVELS:
                print(f"not run, as this CPU has no AMX  {bug.file}: {bug.right.strip()}")
                continue
            with planted(bug, copy):
                outcomes.append(is_caught(bug, copy))
            print(f"{'caught' if outcomes[-1] else 'MISSED'}  {bug.file}: {bug.right.strip()}", flush=True)
    print(f"caught {sum(outcomes)} of {len(outcomes)}")
    return not all(outcomes)


if __name__ == "__main__":
    sys.exit(main())
