"""Runs a command on the mock: `python -m tools.nullgpu --devices 2 pytest tests/cuda/mocked`."""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

from . import build, environment


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", type=int, default=1)
    parser.add_argument("--capability", type=int, default=90, help="90 stands for sm_90")
    parser.add_argument("program")
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        mocked = environment(build(Path(folder)), options.devices, options.capability)
        return subprocess.run([options.program, *options.arguments], env=mocked).returncode


if __name__ == "__main__":
    sys.exit(main())
