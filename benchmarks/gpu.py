"""`make gpu`: tests, tuning and benchmarks on this machine's GPU, from the checkout, with no network and no install.

The parts come in the order of their worth, and each writes as it goes, so a run that is cut off keeps what it has.
The output folder mirrors the repository: copy its `kernels` and `benchmarks` over the checkout, and commit.
"""

import argparse
import importlib.metadata
import os
import re
import shutil
import subprocess
import sys
import tomllib
from collections.abc import Sequence
from pathlib import Path

import torch

from pyfact.kernels import tuning
from tools import nullgpu

from .machine import RESULTS, results_name

ROOT = Path(__file__).parents[1]
PYTEST = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-p", "benchmarks.missing_packages", "-rfEs"]
# All tests but those that need the C++ extension, which is not built, or the network.
RUNNABLE = ["-k", "not cpp", "-m", "not pretrained and not compiles"]
ON_THE_DEVICE = ["-k", "not cpp and (triton or gpu)"]  # the others show nothing more on the mock than without it
OTHER_PARTS = [f"--ignore=tests/{folder}" for folder in ("ops", "kernels", "pool", "train", "cuda")]
SWEEPS = "(tt-o- or uniadapter or pfa)"
WHOLE_MODELS = "(step or image or captions or decoding)"

# Each part's tests, and the one that stands in for them in Triton's interpreter.
TESTS = {
    "proof": (["tests/kernels/test_production.py"], "tests/kernels/test_production.py"),
    "kernels": (["tests/ops", "tests/kernels"], "tests/ops/test_pfa.py::test_huge_scores"),
    "models": (["tests", *OTHER_PARTS], "tests/models/test_merge.py"),
    "pool": (["tests/pool"], "tests/pool/test_kernels.py::test_heads_of_unequal_width"),
    "train": (["tests/train"], "tests/train/test_commands.py::test_an_earlier_run_is_kept"),
}
BENCHMARKS = {
    "first": "first-look",
    "int8": "int8-look",
    "steps": WHOLE_MODELS,
    "ops": f"not look and not {WHOLE_MODELS} and not {SWEEPS}",
    "sweep": SWEEPS,
}
UNTUNED = "first", "int8"
PARTS = ("proof", "first", "int8", "kernels", "tune", "steps", "models", "pool", "mixed", "train", "ops", "sweep")


def figures_folder(out: Path) -> Path:
    """The mock's figures would pass for a GPU's, so they go with the mock."""
    return nullgpu.scratch() if nullgpu.is_loaded() else out


def tune(rehearse: bool) -> None:
    from pyfact.backends.triton.tune import tune as measure

    folder = tuning.user_folder()
    if not torch.cuda.is_available():
        lines = measure(torch.device("cpu"), folder, [32], [20], [16], timer=lambda work: 1.0)
    elif rehearse:
        lines = measure(torch.device("cuda", 0), folder, [32], [20], [16])
    else:
        lines = measure(torch.device("cuda", 0), folder, [768, 384, 1024], [1576, 12608, 126080], [16])
    for line in lines:
        print(line, flush=True)


def command_for(part: str, out: Path, rehearse: bool) -> list[str]:
    if part in TESTS:
        folders, stand_in = TESTS[part]
        if nullgpu.is_loaded():
            return [*PYTEST, *RUNNABLE, *ON_THE_DEVICE, *folders]
        if rehearse:
            return [*PYTEST, *RUNNABLE, stand_in]
        return [*PYTEST, *RUNNABLE, "-n", "auto", "--maxprocesses", "8", *folders]
    timed = [f"--results={figures_folder(out) / 'benchmarks' / 'results'}", *["--tiny"] * rehearse]
    if part in BENCHMARKS:
        return [*PYTEST, "benchmarks", "-k", BENCHMARKS[part], *timed]
    if part == "mixed":
        return [sys.executable, "-m", "benchmarks.pool", *timed]
    return [sys.executable, "-c", f"from benchmarks.gpu import tune; tune({rehearse})"]


def missing_for_the_commands() -> list[str]:
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["optional-dependencies"]
    names = [re.split(r"[^\w-]", requirement)[0] for requirement in extras["train"]]
    return [name for name in names if not any(importlib.metadata.distributions(name=name))]


def run_parts(parts: Sequence[str], out: Path, rehearse: bool) -> list[str]:
    """Each in a process of its own, so that no failure ends the later ones. Returns those that failed."""
    failed = []
    (out / "logs").mkdir(parents=True, exist_ok=True)
    for part in parts:
        print(f"== {part}", flush=True)
        log = out / "logs" / f"{part}.log"
        with log.open("w") as file:
            if subprocess.run(command_for(part, out, rehearse), cwd=ROOT, stdout=file, stderr=file).returncode:
                failed.append(part)
        print(*log.read_text().splitlines()[-12:], sep="\n", flush=True)
    return failed


def continue_from_checkout(out: Path, device: torch.device) -> None:
    """A part may run on another machine than the one before it. What that one brought back is added to, not lost."""
    for file in (tuning.COMMITTED.resolve() / tuning.table_name(device), RESULTS.resolve() / results_name()):
        copy = out / file.relative_to(ROOT.resolve())
        if file.exists() and not copy.exists():
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(file, copy)


def with_tuning(parts: Sequence[str], out: Path, device: torch.device) -> list[str]:
    """Benchmarks without a table would time cuBLAS alone, so the tuning comes first if there is none."""
    timed = [index for index, part in enumerate(parts) if part in BENCHMARKS and part not in UNTUNED]
    if not timed or "tune" in parts or (out / "kernels" / "tuned" / tuning.table_name(device)).exists():
        return list(parts)
    return [*parts[: timed[0]], "tune", *parts[timed[0] :]]


def run_and_report(parts: Sequence[str], out: Path, rehearse: bool) -> int:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    figures = figures_folder(out)
    os.environ.update(PYFACT_TUNED=str(figures / "kernels" / "tuned"), HF_HUB_OFFLINE="1", PYTHONUNBUFFERED="1")
    missing = missing_for_the_commands() if "train" in parts else []
    runnable = [part for part in parts if not (part == "train" and missing)]
    failed = run_parts(with_tuning(runnable, figures, device), out, rehearse)
    if missing:
        print(f"not run: train, which needs {', '.join(missing)}")
    if failed:
        print(f"failed: {', '.join(failed)}; see {out / 'logs'}")
    else:
        print("rehearsed; no figure counts" if rehearse else f"done; the results are in {out}")
    return bool(failed)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/gpu"))
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--rehearse", action="store_true", help="tiny shapes in Triton's interpreter; no figure counts")
    options = parser.parse_args()
    out = options.out.resolve()
    if nullgpu.is_loaded():
        return run_and_report(options.parts, out, rehearse=True)
    if options.rehearse:
        os.environ.update(TRITON_INTERPRET="1", PYFACT_BACKEND="triton", CUDA_VISIBLE_DEVICES="")
    elif torch.cuda.is_available():
        continue_from_checkout(out, torch.device("cuda"))
    else:
        parser.error("there is no CUDA device; --rehearse runs the same steps in Triton's interpreter")
    return run_and_report(options.parts, out, options.rehearse)


if __name__ == "__main__":
    sys.exit(main())
