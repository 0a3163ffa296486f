"""Runs `make gpu` on the mock, as on a machine with only the packages that it asks for and no C++ extension.

Its arguments are those of `python -m benchmarks.gpu`. What it finds is whatever would raise; no value is checked.
"""

import importlib.metadata
import subprocess
import sys
import sysconfig
import tempfile
import venv
from pathlib import Path

from packaging.requirements import Requirement

from . import build, environment

PACKAGES = "torch", "triton", "transformers", "timm", "peft", "hypothesis", "pytest", "pytest-benchmark", "pytest-xdist"
ROOT = Path(__file__).parents[2]


def _with_dependencies(names: tuple[str, ...]) -> list[importlib.metadata.Distribution]:
    found: dict[tuple[str, str], importlib.metadata.Distribution] = {}
    waiting = [(name, "") for name in names]
    while waiting:
        name, extra = waiting.pop()
        if (name, extra) in found:
            continue
        found[name, extra] = importlib.metadata.distribution(name)
        for needed in map(Requirement, found[name, extra].requires or ()):
            if needed.marker is None or needed.marker.evaluate({"extra": extra}):
                waiting += [(needed.name, asked) for asked in ("", *needed.extras)]
    return list(found.values())


def bare_python(folder: Path) -> Path:
    """An environment of links to PACKAGES as they are installed here."""
    venv.create(folder, symlinks=True)
    site = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
    entries = {
        file.parts[0]: distribution.locate_file(file.parts[0])
        for distribution in _with_dependencies(PACKAGES)
        for file in distribution.files or ()
        if file.parts[0] not in ("..", "__pycache__")
    }
    for name, installed in entries.items():
        (site / name).symlink_to(installed)
    # Python runs such a line as it starts, and so does each part's process.
    (site / "zz_rehearsal.pth").write_text(f"{ROOT}\nimport tools.nullgpu.valueless\n")
    return folder / "bin" / "python"


def main() -> int:
    with tempfile.TemporaryDirectory() as folder:
        mocked = environment(build(Path(folder))) | {"PYTEST_PLUGINS": "tools.nullgpu.valueless"}
        command = [bare_python(Path(folder) / "venv"), "-m", "benchmarks.gpu", *sys.argv[1:]]
        return subprocess.run(command, cwd=ROOT, env=mocked).returncode


if __name__ == "__main__":
    sys.exit(main())
