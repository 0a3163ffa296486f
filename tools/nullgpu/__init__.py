"""A mock of CUDA's driver, runtime and libraries, for machines without a GPU.

torch's host code and Triton's compiler and launcher run as they would. Kernels do nothing, so no value means anything.
The mock must be in a process before torch is, so this file imports neither torch nor Triton.
"""

import ctypes
import importlib.metadata
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

SOURCES = Path(__file__).parent / "csrc"
LIBRARY = "libcuda.so.1"


def _folder_of(distribution: str, header: str) -> Path:
    files = importlib.metadata.files(distribution) or []
    return next(Path(file.locate()).parent for file in files if file.name == header)


def build(folder: Path) -> Path:
    """The headers are those of the CUDA 13 wheel that torch runs on. It lacks `crt/`, which Triton ships."""
    includes = [_folder_of(name, "cuda_runtime_api.h") for name in ("nvidia-cuda-runtime", "triton")]
    flags = ["-std=c++17", "-Wall", "-Werror", "-fPIC", "-shared", f"-Wl,-soname,{LIBRARY}"]
    flags += [f"-isystem{include}" for include in includes]
    library = folder / LIBRARY
    subprocess.run(["c++", *flags, *sorted(SOURCES.glob("*.cpp")), "-o", library, "-ldl"], check=True)
    return library


def environment(library: Path, devices: int = 1, capability: int = 90) -> dict[str, str]:
    """This process's environment, changed so that a child and its own children run on the mock."""
    unset = ("TRITON_INTERPRET", "CUDA_VISIBLE_DEVICES", "PYTORCH_NVML_BASED_CUDA_CHECK")
    inherited = {name: value for name, value in os.environ.items() if name not in unset}
    return inherited | {
        "LD_PRELOAD": str(library),
        "TRITON_LIBCUDA_PATH": str(library.parent),
        "NULLGPU_COUNT": str(devices),
        "NULLGPU_CC": str(capability),
        "PYFACT_SELF_CHECK": "0",  # a kernel that does nothing would fail it
        "PYFACT_TUNED": str(library.parent / "tuned"),
    }


def is_loaded() -> bool:
    return sys.platform == "linux" and hasattr(ctypes.CDLL(None), "nullgpu_waits")


def scratch() -> Path:
    """The mock's own folder, for whatever a run on it would store. None of that means anything."""
    return Path(os.environ["TRITON_LIBCUDA_PATH"])


@contextmanager
def reading_zeros() -> Iterator[None]:
    """For code that branches on a kernel's results, or indexes with them."""
    switch = ctypes.c_bool.in_dll(ctypes.CDLL(None), "nullgpu_reads_zeros")
    switch.value = True
    try:
        yield
    finally:
        switch.value = False


def count(name: Literal["waits", "uncaptured", "graph_launches"]) -> int:
    """One of the counters in `streams.cpp`."""
    return ctypes.c_long.in_dll(ctypes.CDLL(None), f"nullgpu_{name}").value
