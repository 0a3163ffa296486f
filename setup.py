"""Builds the optional C++ extension with ninja. The metadata is in pyproject.toml."""

import os
import platform
import shlex
import subprocess
import sysconfig
from pathlib import Path

import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

CSRC = Path("csrc")
OPS = ("fact", "dense_weight", "adapter", "pfa")
LEVELS = {"portable": "-DPYFACT_LANES=4"}
if platform.machine() in ("x86_64", "AMD64"):
    LEVELS["avx2"] = "-DPYFACT_LANES=8 -mavx2 -mfma"
    LEVELS["avx512"] = "-DPYFACT_LANES=16 -mavx512f -mavx512dq -mavx512vl -mfma"


def escape(path: Path) -> str:
    return str(path.resolve()).replace("$", "$$").replace(" ", "$ ").replace(":", "$:")


def ninja_script(target: Path) -> str:
    """Each op's source is compiled once per SIMD level, into a namespace of that name."""
    includes = shlex.join([f"-I{pybind11.get_include()}", f"-I{sysconfig.get_path('include')}"])
    compiler = f"{os.environ.get('CXX', 'c++')} -fopenmp -fPIC"
    extra = os.environ.get("CXXFLAGS", "")
    objects = {"bindings.o": ("bindings", f"-O1 {includes}")}
    for level, flags in LEVELS.items():
        objects |= {f"{op}_{level}.o": (op, f"-O3 -DPYFACT_LEVEL={level} {flags}") for op in OPS}
    lines = [
        "rule compile",
        f"  command = {compiler} -std=c++17 -Wall -Wno-psabi -fvisibility=hidden -ffp-contract=fast"
        f" $flags {extra} -MMD -MF $out.d -c $in -o $out",
        "  depfile = $out.d",
        "rule link",
        f"  command = {compiler} -shared {extra} $in -o $out",
        f"build {escape(target)}: link {' '.join(objects)}",
    ]
    for name, (source, flags) in objects.items():
        lines += [f"build {name}: compile {escape(CSRC / f'{source}.cpp')}", f"  flags = {flags}"]
    return "\n".join(lines) + "\n"


class NinjaBuild(build_ext):
    def build_extension(self, ext: Extension) -> None:
        folder = Path(self.build_temp)
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "build.ninja").write_text(ninja_script(Path(self.get_ext_fullpath(ext.name))))
        try:
            subprocess.run(["ninja", "-C", str(folder)], check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            raise CompileError(str(error)) from error  # the kind of error that `optional` forgives


setup(
    packages=[
        "pyfact",
        *(f"pyfact.{name}" for name in ("backends", "checkpoints", "kernels", "models", "nn", "ops", "train")),
    ],
    package_dir={"pyfact.kernels": "kernels"},
    package_data={"pyfact": ["py.typed"], "pyfact.kernels": ["tuned/*.json"]},
    include_package_data=False,
    ext_modules=[Extension("pyfact._C", sorted(map(str, CSRC.glob("*.cpp"))), optional=True)],
    cmdclass={"build_ext": NinjaBuild},
)
