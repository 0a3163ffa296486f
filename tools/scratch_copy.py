"""A copy of the checkout in which the extension can be rebuilt or a kernel broken."""

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).parents[1]


@contextmanager
def scratch_copy() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        ignored = shutil.ignore_patterns(".*", "build", "runs", "*.so", "__pycache__")
        yield shutil.copytree(ROOT, Path(folder) / "pyfact", symlinks=True, ignore=ignored)


def python(copy: Path, *args: str, quiet: bool = False, **env: str) -> int:
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"  # for ninja
    return subprocess.run(
        [sys.executable, *args], cwd=copy, env=os.environ | {"PATH": path} | env, capture_output=quiet
    ).returncode


def build(copy: Path, flags: str = "") -> None:
    python(copy, "setup.py", "build_ext", "--inplace", "--force", quiet=True, CXXFLAGS=flags)
    if not list(copy.glob("pyfact/_C*")):
        sys.exit("the extension did not build")
