"""What every results file says about where it was measured."""

import importlib.metadata
import platform
import re
from pathlib import Path

import torch

from pyfact.info import versions

RESULTS = Path(__file__).parent / "results"


def device_name() -> str:
    if torch.cuda.is_available():
        return torch.cuda.get_device_name()
    cpuinfo = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else []
    return f"{names[0] if names else platform.machine()} ({torch.backends.cpu.get_cpu_capability()})"


def describe() -> dict[str, object]:
    peft = next((found.version for found in importlib.metadata.distributions(name="peft")), "not installed")
    return {"device": device_name(), "threads": torch.get_num_threads(), "versions": versions() | {"peft": peft}}
