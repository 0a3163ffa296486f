"""The memory that retrieval's evaluation takes, on a BLIP so small that the ranking is most of it. Linux only."""

import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import transformers as hf

from pyfact.train.data.examples import Splits
from pyfact.train.settings import Settings
from pyfact.train.tasks.blip import Row
from pyfact.train.tasks.retrieval import Retrieval

from .media import save_blip, view

PAIRS = (2_500, 10_000)
TINY = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 64}


def _peak_bytes() -> int:
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def _growth(folder: Path, pairs: int) -> int:
    """Of the process's resident memory, at its peak."""
    rows = [Row(folder / f"{index}.png", " ".join(f"{index:05}")) for index in range(pairs)]
    task = Retrieval(Settings(str(folder / "blip"), image_size=16), Splits(Retrieval.kind, "")).eval()
    task.scored(rows[:64], 32)  # what is allocated once does not count
    Path("/proc/self/clear_refs").write_text("5")  # sets the peak back to the present size
    before = _peak_bytes()
    task.scored(rows, 32)
    return _peak_bytes() - before


def measure(folder: Path) -> dict[str, int]:
    config = hf.BlipConfig(text_config=TINY, vision_config=TINY | {"image_size": 16, "patch_size": 8})
    save_blip(folder / "blip", config, "0123456789")
    for index in range(max(PAIRS)):
        view(index, (16, 16)).save(folder / f"{index}.png")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        return {str(pairs): pool.submit(_growth, folder, pairs).result() for pairs in PAIRS}
