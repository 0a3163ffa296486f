"""Builds the optional C++ extension with ninja. The metadata is in pyproject.toml."""

import os
import platform
import shlex
import subprocess
import sysconfig
from pathlib import Path

import pybind11
from setuptools import Extension, find_namespace_packages, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

CSRC = Path("csrc")
KERNELS = sorted([*CSRC.glob("gemm/*.cpp"), *CSRC.glob("ops/*.cpp")])
BINDINGS = sorted(CSRC.glob("bind/*.cpp"))
BUILD_ERROR = "build_error.txt"  # beside the package's modules; `pyfact info` reads it
LEVELS = {"portable": ""}
if platform.machine() in ("x86_64", "AMD64"):
    LEVELS["avx2"] = "-mavx2 -mfma -mf16c"
    LEVELS["avx512"] = "-mavx512f -mavx512dq -mavx512vl -mavx512bw -mfma"
    LEVELS["avx512_vnni"] = LEVELS["avx512"] + " -mavx512vnni"
    LEVELS["avx512_bf16"] = LEVELS["avx512_vnni"] + " -mavx512bf16"
    LEVELS["amx"] = LEVELS["avx512_bf16"] + " -mamx-tile -mamx-bf16 -mamx-int8"


def packages() -> list[str]:
    """Every folder under pyfact/. A source archive lacks the link pyfact/kernels, so those come from kernels/."""
    found = find_namespace_packages(include=["pyfact", "pyfact.*"], exclude=["pyfact.kernels", "pyfact.kernels.*"])
    inside = [f"pyfact.kernels.{name}" for name in find_namespace_packages("kernels", exclude=["tuned"])]
    return [*found, "pyfact.kernels", *inside]


def escape(path: Path) -> str:
    return str(path.resolve()).replace("$", "$$").replace(" ", "$ ").replace(":", "$:")


def compile_step(name: str, source: Path, flags: list[str]) -> str:
    command_line = shlex.join([f"-I{CSRC.resolve()}", *flags]).replace("$", "$$")
    return f"build {name}: compile {escape(source)}\n  flags = {command_line}"


def module_flags() -> list[str]:
    """The bindings are compiled as one unit with module.cpp, as each unit would compile pybind11 again."""
    flags = ["-O1", f"-I{pybind11.get_include()}", f"-I{sysconfig.get_path('include')}"]
    for source in BINDINGS:
        flags += ["-include", str(source.resolve())]
    return flags


def compile_steps() -> dict[str, str]:
    """By object file. Each kernel's source is compiled once per SIMD level, into a namespace of that name."""
    steps = {
        "module.o": compile_step("module.o", CSRC / "module.cpp", module_flags()),
        "levels.o": compile_step("levels.o", CSRC / "isa" / "levels.cpp", ["-O1"]),
    }
    for level, flags in LEVELS.items():
        for source in KERNELS:
            name = f"{source.stem}_{level}.o"
            steps[name] = compile_step(name, source, ["-O3", f"-DPYFACT_LEVEL={level}", *flags.split()])
    return steps


def ninja_script(target: Path) -> str:
    compiler = f"{os.environ.get('CXX', 'c++')} -fopenmp -fPIC"
    extra = os.environ.get("CXXFLAGS", "")
    steps = compile_steps()
    lines = [
        "rule compile",
        f"  command = {compiler} -std=c++17 -Wall -Wno-psabi -fvisibility=hidden -ffp-contract=fast"
        f" $flags {extra} -MMD -MF $out.d -c $in -o $out",
        "  depfile = $out.d",
        "rule link",
        f"  command = {compiler} -shared {extra} $in -o $out",
        f"build {escape(target)}: link {' '.join(steps)}",
        *steps.values(),
    ]
    return "\n".join(lines) + "\n"


class NinjaBuild(build_ext):
    """pip hides the output of a build that it counts as a success, so a failure is also left in the package."""

    def build_extension(self, ext: Extension) -> None:
        folder, target = Path(self.build_temp), Path(self.get_ext_fullpath(ext.name))
        report = (Path("pyfact") if self.in_checkout else target.parent) / BUILD_ERROR
        for needed in (folder, target.parent):
            needed.mkdir(parents=True, exist_ok=True)
        report.unlink(missing_ok=True)
        (folder / "build.ninja").write_text(ninja_script(target))
        try:
            subprocess.run(["ninja", "--quiet"], cwd=folder, check=True, capture_output=True, text=True)
        except (OSError, subprocess.CalledProcessError) as error:
            output = getattr(error, "stdout", "") or str(error)
            for stale in report.parent.glob("_C.*.so"):
                stale.unlink()
            report.write_text(output)
            raise CompileError(output) from error  # the kind of error that `optional` forgives

    def run(self) -> None:
        self.in_checkout = bool(self.inplace)  # setuptools clears `inplace` while it builds
        super().run()


setup(
    packages=packages(),
    package_dir={"pyfact.kernels": "kernels"},
    package_data={"pyfact": ["py.typed"], "pyfact.kernels": ["tuned/*.json"]},
    include_package_data=False,
    ext_modules=[Extension("pyfact._C", sorted(map(str, CSRC.rglob("*.cpp"))), optional=True)],
    cmdclass={"build_ext": NinjaBuild},
)
