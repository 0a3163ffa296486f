"""`make gpu`: tests, tuning and benchmarks on this machine's GPU, from the checkout, with no network and no install.

The output folder mirrors the repository: copy its `kernels` and `benchmarks` over the checkout, and commit.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path

import torch

ROOT = Path(__file__).parents[1]
PYTEST = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"]
PARTS = ("kernels", "models", "tune", "ops", "sweep", "steps")
# The C++ extension is not built, so its tests are left out.
ON_TRITON = ["-k", "triton or gpu", "-m", "not pretrained and not compiles"]
SWEEPS = "(linear-tt-o or uniadapter or pfa)"


def tune(folder: Path, rehearse: bool) -> None:
    from pyfact.backends import tune as tuner

    if rehearse:
        lines = tuner.tune(torch.device("cpu"), folder, [32], [20], [16], timer=lambda work: 1.0)
    else:
        lines = tuner.tune(torch.device("cuda", 0), folder, [384, 768, 1024], [1576, 12608, 126080], [16])
    for line in lines:
        print(line, flush=True)


def pytest_arguments(part: str, out: Path, rehearse: bool) -> list[str]:
    if part in ("kernels", "models"):
        tests = {"kernels": ["tests/ops", "tests/kernels"], "models": ["tests/models", "tests/integration"]}[part]
        one = {"kernels": "tests/ops/test_pfa.py::test_huge_scores", "models": "tests/models/test_fusion.py"}[part]
        return [*ON_TRITON, *([one] if rehearse else ["-n", "auto", *tests])]
    chosen = {"ops": f"not {SWEEPS} and not step and not captions", "sweep": SWEEPS, "steps": "step or captions"}[part]
    return ["benchmarks", "-k", chosen, f"--results={out / 'benchmarks' / 'results'}", *["--tiny"] * rehearse]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/gpu"))
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--rehearse", action="store_true", help="tiny shapes in Triton's interpreter; no figure counts")
    options = parser.parse_args()
    if options.rehearse:
        os.environ.update(TRITON_INTERPRET="1", PYFACT_BACKEND="triton", CUDA_VISIBLE_DEVICES="")
    elif not torch.cuda.is_available():
        parser.error("there is no CUDA device; --rehearse runs the same steps in Triton's interpreter")
    out, failed = options.out.resolve(), []
    os.environ.update(PYFACT_TUNED=str(out / "kernels" / "tuned"), HF_HUB_OFFLINE="1")
    for part in options.parts:
        print(f"== {part}", flush=True)
        if part == "tune":
            tune(Path(os.environ["PYFACT_TUNED"]), options.rehearse)
        elif subprocess.run([*PYTEST, *pytest_arguments(part, out, options.rehearse)], cwd=ROOT).returncode:
            failed.append(part)
    print(f"failed: {', '.join(failed)}" if failed else f"done; the results are in {out}")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
