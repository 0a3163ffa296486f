"""The Triton kernels compile for real GPUs, which the interpreter cannot show.

One version of Triton takes code that another refuses, so this file is run with the oldest too.
"""

import os
import subprocess
import sys

import pytest

from tests.oracle import ROOT

pytestmark = pytest.mark.compiles

PIPELINED = """
import torch, triton, triton.language as tl

@triton.jit
def outer_sum(x_ptr, narrow_ptr, out_ptr, rows):
    cols, ranks, acc = tl.arange(0, 64), tl.arange(0, 16), tl.zeros((64, 16), tl.float32)
    tl.assume(rows > 0)
    for m0 in range(0, rows, 32):
        at = m0 + tl.arange(0, 32)[:, None]
        z = tl.erf(tl.load(x_ptr + at * 64 + cols[None, :]).to(tl.float32)).to(tl.bfloat16)
        acc = tl.dot(tl.trans(z), tl.load(narrow_ptr + at * 16 + ranks[None, :]), acc)
    tl.store(out_ptr + cols[:, None] * 16 + ranks[None, :], acc)

x = torch.zeros(96, 64).bfloat16()
outer_sum[(1,)](x, x, x.float(), 96, num_stages=3)
"""


def run_tool(name, *args):
    """In a process of its own: interpreted and compiled kernels do not mix."""
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, ROOT / "tools" / f"{name}.py", *map(str, args)]
    path = os.pathsep.join([str(ROOT), *filter(None, sys.path)])  # which may start with another Triton
    return subprocess.run(command, capture_output=True, text=True, env=env | {"PYTHONPATH": path})


def dry_run(arch, script):
    return run_tool("gpu_dry_run", "--arch", arch, script)


@pytest.mark.parametrize(
    "arch", [pytest.param(80, marks=pytest.mark.slow), pytest.param(86, marks=pytest.mark.slow), 90]
)
def test_every_launch_setting_fits(arch):
    done = dry_run(arch, ROOT / "tools" / "launch_all.py")
    assert done.returncode == 0, done.stdout + done.stderr
    rows = [line.split() for line in done.stdout.splitlines()[1:]]
    assert "serialized" not in done.stdout
    assert any("PRECISION=tf32" in row and row[7] != "-" for row in rows)
    for row in rows:
        name, tensor_core, asynchronous, wide_loads = row[0], *row[7:10]
        if "D=768" in row and "PRECISION=ieee" in row and "BLOCK_K=64" in row:
            assert (tensor_core, asynchronous, wide_loads) == ("wgmma" if arch == 90 else "mma", "True", "True"), row
        streams = name in ("project_kernel", "gradients_kernel", "few_rows_kernel")
        if streams and "rank=16," in row and "block=768," in row:
            rotates = arch == 90 and name == "project_kernel" and "ROUNDING=None" not in row
            assert (tensor_core, asynchronous, wide_loads) == ("wgmma+mma" if rotates else "mma", "True", "True"), row
        if name == "int8_gemm_kernel" and "TILES=Tiles(m=128," in row:
            assert (tensor_core, asynchronous, wide_loads) == ("wgmma" if arch == 90 else "mma", "True", "True"), row
        if (name == "pfa_weigh_kernel" and "D=768" in row) or (name == "rotary_kernel" and "COLUMNS=64" in row):
            assert wide_loads == "True"
    if arch == 90:  # here, since Triton has just cached these kernels
        done = run_tool("wgmma_hazards", ROOT / "tools" / "launch_all.py")
        assert done.returncode == 0, done.stdout + done.stderr


def test_a_function_that_is_never_compiled_is_named(tmp_path):
    script = tmp_path / "only_a_norm.py"
    script.write_text(
        "from tools import jit_functions, launch_all\nwith jit_functions.all_compiled():\n    launch_all.norm('bf16')\n"
    )
    done = dry_run(90, script)
    missing = done.stderr.rpartition("never compiled: ")[2].strip().split(", ")
    assert done.returncode == 1 and {"shrink_kernel", "_add_up"} <= set(missing), done.stderr
    assert not {"project_kernel", "through_norm"} & set(missing)


def test_the_hazard_check_can_fail(tmp_path):
    """A pipelined dot whose left operand is computed in registers has the hazard in Triton 3.6 to 3.8."""
    script = tmp_path / "pipelined.py"
    script.write_text(PIPELINED)
    done = run_tool("wgmma_hazards", script)
    assert done.returncode == 1 and done.stdout.startswith("outer_sum"), done.stdout + done.stderr


def test_the_row_count_is_compiled_into_no_kernel(tmp_path):
    script = tmp_path / "rows.py"
    script.write_text(
        "from tools import launch_all\n"
        "from triton import knobs\n"
        "knobs.runtime.jit_cache_hook = lambda **_: print('compiling at', launch_all.ROWS)\n"
        "for launch_all.ROWS in (3, 1, 1024):\n"
        "    launch_all.fact('bf16', 'qkv', 16, fused=True)\n"
        "    launch_all.adapter('bf16', 128, 'relu')\n"
    )
    lines = dry_run(90, script).stdout.splitlines()
    assert {line for line in lines if line.startswith("compiling")} == {"compiling at 3"}


def test_the_dry_run_can_fail(tmp_path):
    script = tmp_path / "too_large.py"
    script.write_text(
        "import torch\n"
        "from pyfact.kernels.gemm import gemm\n"
        "from pyfact.kernels.tiles import Tiles\n"
        "x = torch.zeros(768, 768).half()\n"
        "gemm(x, x, x, tiles=Tiles(128, 128, 64, 8, 6))\n"
    )
    done = dry_run(86, script)
    assert done.returncode == 1 and "shared" in done.stdout.splitlines()[-1]
