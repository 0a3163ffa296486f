"""What every results file says about where it was measured."""

import importlib.metadata
import platform
import re
from pathlib import Path
from typing import TypedDict

import torch

from pyfact import processor
from pyfact.info import versions
from tools import nullgpu

RESULTS = (nullgpu.scratch() if nullgpu.is_loaded() else Path(__file__).parent) / "results"
# Virtual machines call all of these "AMD EPYC", or "Intel Xeon". By family, and whether it has AVX-512.
AMD_CORES = {("25", False): "Zen 3", ("25", True): "Zen 4", ("26", True): "Zen 5"}
INTEL_CORES = {"85": "Skylake", "106": "Ice Lake", "143": "Sapphire Rapids", "207": "Emerald Rapids"}  # by model


class Machine(TypedDict):
    device: str
    threads: int
    versions: dict[str, str]


def _cpuinfo(field: str) -> str:
    file = Path("/proc/cpuinfo")
    found = re.search(rf"^{field}\s*: (.*)", file.read_text() if file.exists() else "", re.MULTILINE)
    return found[1] if found else ""


def device_name() -> str:
    """A GPU's name, or a CPU's kind: its cores and the instructions that matter to us."""
    if torch.cuda.is_available():
        return torch.cuda.get_device_name()
    family, name = _cpuinfo("cpu family"), _cpuinfo("model name") or platform.machine()
    if _cpuinfo("vendor_id") == "AuthenticAMD":
        unnamed = f"family {family} model {_cpuinfo('model')}"
        name = "AMD " + AMD_CORES.get((family, "avx512f" in _cpuinfo("flags")), unnamed)
    elif _cpuinfo("vendor_id") == "GenuineIntel" and family == "6":
        name = "Intel " + INTEL_CORES.get(_cpuinfo("model"), f"model {_cpuinfo('model')}")
    bf16 = " with AMX" if "amx_bf16" in _cpuinfo("flags") else " with bf16" * processor.is_native(torch.bfloat16)
    instructions = torch.backends.cpu.get_cpu_capability().replace("AVX512", "AVX-512")
    return f"{name} ({instructions}{bf16})"


def results_name() -> str:
    kind = "-".join(re.findall(r"[a-z0-9]+", device_name().lower()))
    return f"speed-{'cuda' if torch.cuda.is_available() else 'cpu'}-{kind}.json"


def describe() -> Machine:
    peft = next((found.version for found in importlib.metadata.distributions(name="peft")), "not installed")
    return {"device": device_name(), "threads": torch.get_num_threads(), "versions": versions() | {"peft": peft}}
