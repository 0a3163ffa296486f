"""Plants one bug at a time in each kernel, and checks that a test fails."""

import sys

from scratch_copy import build, python, scratch_copy

# file, the right code, the wrong code, the tests that should notice
BUGS = [
    ("kernels/project.py", "    acc *= scale\n", "", "awkward_shapes and triton"),
    ("kernels/gemm.py", "NARROW_STRIDE + block * RANK", "NARROW_STRIDE", "awkward_shapes and triton"),
    ("kernels/factor_grads.py", "m0 + rows < count", "m0 + rows < count - 1", "awkward_shapes and triton"),
    ("kernels/layer_norm.py", "tilt += grad * unit", "tilt += grad", "neighbours and triton and layer_norm"),
    ("kernels/dense_weight.py", "+ scale * update", "+ update", "dense_weight and triton"),
    ("kernels/bottleneck.py", "activate_backward(acc * scale,", "activate_backward(acc,", "test_adapter and triton"),
    ("kernels/pfa.py", "scores, index < count)", "scores, index < count - 1)", "test_shapes and triton"),
    ("kernels/pfa.py", "tl.where(at < D,", "tl.where(at <= D,", "test_shapes and triton"),
    ("kernels/pfa.py", "(dweights - expected)", "dweights", "test_shapes and triton"),
    ("csrc/fact.cpp", "io.bias[p.part] + p.column", "io.bias[p.part]", "awkward_shapes and cpp"),
    ("csrc/fact.cpp", "    scale_and_drop(f, row, rows, g, g);\n", "", "awkward_shapes and cpp"),
    ("csrc/dense_weight.cpp", "w.scale * w.core", "w.core", "dense_weight and cpp"),
    ("csrc/adapter.cpp", "if (bias) value += load(bias + column, n);", "", "test_adapter and cpp"),
    ("csrc/adapter.cpp", "input <= 0.f", "input < 0.f", "test_adapter and cpp"),
    ("csrc/adapter.cpp", "value += scale * load(bias", "value += load(bias", "test_adapter and cpp"),
    ("csrc/adapter.cpp", "threads, dbias, scale,", "threads, dbias, 1,", "test_adapter and cpp"),
    ("csrc/pfa.cpp", "p.mean ? real_frames(p, clip) : 1", "p.mean ? p.count : 1", "test_shapes and cpp"),
    ("csrc/pfa.cpp", "expected / mass", "expected", "test_shapes and cpp"),
]
TESTS_FAILED = 1

if __name__ == "__main__":
    missed = 0
    with scratch_copy() as copy:
        for name, right, wrong, tests in BUGS:
            source = (copy / name).read_text()
            if source.count(right) != 1:
                sys.exit(f"{name} no longer has exactly one {right!r}")
            (copy / name).write_text(source.replace(right, wrong))
            if name.startswith("csrc"):
                build(copy, "-O1")
            files = [f"tests/ops/test_{op}.py" for op in ("fact", "adapter", "pfa")]
            caught = python(copy, "-m", "pytest", "-x", *files, "-k", tests, quiet=True) == TESTS_FAILED
            (copy / name).write_text(source)
            missed += not caught
            print(f"{'caught' if caught else 'MISSED'}  {name}: {right.strip()}", flush=True)
    sys.exit(bool(missed))
