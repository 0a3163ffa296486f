"""Runs the Triton kernels' tests on their compiled IR, on a CPU, with ttsem. Arguments go to pytest.

Unlike the interpreter it runs the code that a GPU gets, and it stops at a stray access or a race between programs.
"""

import os
import sys

os.environ["TRITON_INTERPRET"] = "0"
os.environ["PYFACT_SELF_CHECK"] = "0"

import pytest
from ttsem import ops, sanitize

from pyfact.backends import triton

TESTS = [f"tests/ops/test_{name}.py" for name in ("linear_calls", "int8_calls", "fact", "adapter", "pfa")]
CHOSEN = "triton and not (long_sums or vit_b or 1024_frames or 131072)"  # those are too large for it

if __name__ == "__main__":
    triton.why_not = lambda variant, device, dtype: None  # here it takes CPU tensors
    ops.PTX_FRAGMENTS["mov.b32 $0, $1;"] = (lambda x: [x], None)  # `computed_once`
    with sanitize.session() as session:
        status = pytest.main(["-q", *(sys.argv[1:] or [*TESTS, "-k", CHOSEN])])
    print(f"{session.launches} launches")
    sys.exit(status or not session.launches)
