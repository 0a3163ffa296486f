import os
import re
import shutil
import subprocess
import sys

import pytest
import torch

from pyfact import backends, ops, processor
from pyfact.calls.linear import LinearCall
from pyfact.calls.operands import Band
from pyfact.calls.updates import Adaptation, Update
from pyfact.executor import run
from pyfact.weights import Weight
from tests.oracle import fact_inputs
from tools.scratch_copy import ROOT, scratch_copy

# `make gpu` runs without it. Elsewhere a missing extension fails the ops' own tests.
cpp = pytest.importorskip("pyfact.backends.cpp", exc_type=ImportError)


def test_a_level_that_the_cpu_lacks_is_refused(monkeypatch):
    monkeypatch.setattr(cpp, "LEVELS", ["portable"])
    monkeypatch.setattr(backends, "why_not", backends.why_not.__wrapped__)
    with pytest.raises(RuntimeError, match="this CPU has no avx512"):
        ops.tt_linear(**fact_inputs("tt", (2,), 4, 4, 4, 2), backend="cpp:avx512")


def test_the_level_in_use_is_the_widest_that_torch_sees():
    widest = {"AVX2": "avx2", "AVX512": "avx512"}.get(torch.backends.cpu.get_cpu_capability(), "portable")
    if widest == "avx512" and torch.cpu._is_vnni_supported():
        widest += "_bf16" if processor.is_native(torch.bfloat16) else "_vnni"
    assert backends.load("cpp").level == ("amx" if torch.cpu._init_amx() else widest)


@pytest.mark.parametrize("backend, calls_torch", [("cpp:library", True), ("cpp:portable", False)])
def test_a_variant_pins_the_gemm(backend, calls_torch):
    with torch.profiler.profile() as profile:
        ops.tt_linear(**fact_inputs("tt", (2,), 4, 4, 4, 2), backend=backend)
    assert any("mm" in event.name for event in profile.events()) == calls_torch


def test_the_extension_checks_sizes_itself():
    """The executor can be called without the checks of `pyfact.ops`."""
    x, u, core = torch.zeros(5, 8), torch.zeros(8, 3), torch.zeros(1, 1, 3, 3)

    def call(core=core, bias=x[0], band=Band(0, 8), residual=None):  # noqa: B008
        adaptation = Adaptation((Update(u, (core,), u),), (band,), 1.0)
        run(
            LinearCall(x, (Weight(torch.zeros(8, 8)),), (bias,), x.dtype, x.dtype, adaptation, residual=residual), "cpp"
        )

    wrong = {"core": core[..., :2], "bias": x[0, :7], "band": Band(1, 8), "residual": x[:4]}
    for name, value in wrong.items():
        with pytest.raises(ValueError, match=f"bad {name}"):
            call(**{name: value})


def test_only_the_levels_test_the_instruction_set():
    particular = re.compile(r"__(AVX|AMX|SSE|x86|aarch|ARM)|\b_mm\d*_|\b_tile_|__builtin_cpu_")
    sources = [*ROOT.glob("csrc/**/*.h"), *ROOT.glob("csrc/**/*.cpp")]
    folders = {source.relative_to(ROOT).parts[1] for source in sources if particular.search(source.read_text())}
    assert folders == {"isa"}


def build_and_run(copy, arguments, **env):
    env = os.environ | {"PATH": f"{os.path.dirname(sys.executable)}{os.pathsep}{os.environ['PATH']}"} | env
    subprocess.run([sys.executable, "setup.py", "build_ext", "--inplace"], cwd=copy, env=env, check=True)
    return subprocess.run([sys.executable, *arguments], cwd=copy, env=env, capture_output=True, text=True)


@pytest.mark.compiles
def test_a_failed_build_says_why():
    with scratch_copy() as copy:
        for source in (copy / "csrc").rglob("*.cpp"):
            source.write_text("#error the compiler's own words\n")
        # An editable install would otherwise find the checkout's extension.
        script = "import sys; sys.modules['pyfact._C'] = None; from pyfact.info import report; print(report())"
        done = build_and_run(copy, ["-c", script])
    assert "the build failed" in done.stdout and "the compiler's own words" in done.stdout, done.stderr


@pytest.mark.compiles
@pytest.mark.skipif(not shutil.which("clang++"), reason="needs clang++ and its OpenMP")
def test_clang_builds_it():
    with scratch_copy() as copy:
        tests = ["tests/ops/test_linear_calls.py", "tests/ops/test_attention.py", "tests/kernels/test_gemm.py"]
        done = build_and_run(copy, ["-m", "pytest", "-q", *tests, "-k", "cpp"], CXX="clang++", CXXFLAGS="-Werror")
        assert b"clang version" in next(copy.glob("pyfact/_C*")).read_bytes()
    assert done.returncode == 0, done.stdout
