"""Runs the C++ kernels' tests under AddressSanitizer and UndefinedBehaviorSanitizer. It needs GCC.

Arguments name other test files.
The portable level is built with 16 lanes here, so the AVX-512 level's tiling is tested on any CPU.
"""

import subprocess
import sys

from scratch_copy import build, python, scratch_copy

TESTS = "tests/ops", "tests/kernels/test_gemm.py", "tests/kernels/test_extension.py", "tests/pool/test_kernels.py"
SANITIZERS = "-fsanitize=address,undefined -fno-sanitize-recover=all -fno-sanitize=nonnull-attribute"


def library(name: str) -> str:
    return subprocess.check_output(["c++", f"-print-file-name={name}"], text=True).strip()


if __name__ == "__main__":
    with scratch_copy() as copy:
        build(copy, f"-O1 -g {SANITIZERS} -DPYFACT_PORTABLE_LANES=16")
        env = {"LD_PRELOAD": f"{library('libasan.so')} {library('libstdc++.so')}", "ASAN_OPTIONS": "detect_leaks=0"}
        chosen = "(cpp or threads or extension) and not fullgraph and not opcheck and not import"
        files = sys.argv[1:] or TESTS
        sys.exit(python(copy, "-m", "pytest", "-q", "-s", *files, "-m", "not compiles", "-k", chosen, **env))
