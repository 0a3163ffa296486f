"""A batch with another adapter in each row, beside the stock model's plain batch and PEFT's mixed one.

Run it as `python -m benchmarks.pool`. Weights are random, so that nothing is downloaded.
"""

import argparse
import copy
import ctypes
import functools
import gc
import json
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, TypedDict
from unittest.mock import patch

import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # for `launches`; Triton reads it when it is first imported

import peft
import psutil
import transformers as hf
from torch import Tensor, nn

import pyfact

from .machine import RESULTS, Machine, describe, results_name
from .measure import Case, Race, Rival, Setup
from .results import FLOOR, OURS, Result, summary

VIT_S = {"hidden_size": 384, "num_attention_heads": 6, "intermediate_size": 1536, "image_size": 112}
TINY = {"hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 64, "image_size": 32, "num_hidden_layers": 1}
RANK, CLASSES = 8, 10
LINEARS = r".*layer.*\.(q_proj|k_proj|v_proj|o_proj|fc1|fc2|query|key|value|dense)"


class Growth(TypedDict):
    """By the number of adapters in the pool."""

    batch: Result
    load_milliseconds: dict[str, float]


class PoolCosts(Machine):
    mixed: dict[str, Result]  # by precision
    growth: Growth
    megabytes: float  # that the process, or the GPU, gains with a pool of 1,000
    launches: dict[str, int]  # of Triton kernels, by the kind of mix


class Folders(NamedTuple):
    fact: list[Path]
    lora: list[Path]


def _save_versions(model: nn.Module, save: Callable[[Path], object], folders: list[Path]) -> list[Path]:
    for folder in folders:
        for parameter in model.parameters():
            if parameter.requires_grad:
                nn.init.normal_(parameter, std=0.05)
        save(folder)
    return folders


def save_adapters(base: nn.Module, root: Path, count: int) -> Folders:
    """Each adapts every linear in the blocks, and has a head of its own."""
    ours = pyfact.apply(copy.deepcopy(base), pyfact.FacTConfig(rank=RANK, scale=1.0))
    config = peft.LoraConfig(r=RANK, target_modules=LINEARS, modules_to_save=["classifier"])
    theirs = peft.get_peft_model(copy.deepcopy(base), config)
    return Folders(
        _save_versions(ours, functools.partial(pyfact.save_adapter, ours), [root / f"fact{i}" for i in range(count)]),
        _save_versions(theirs, theirs.save_pretrained, [root / f"lora{i}" for i in range(count)]),
    )


def pool_of(model: nn.Module, folders: Sequence[Path], size: int) -> pyfact.AdapterPool:
    """Folders are used in turn, and each name has its own copy in memory."""
    pool = pyfact.AdapterPool(model)
    for index in range(size):
        pool.load(str(index), folders[index % len(folders)])
    return pool


def spread_names(size: int, batch: int) -> list[str]:
    """From all over a pool, such that row i has the adapter of folder i."""
    return [str(row + batch * (row * (size // batch) // batch)) for row in range(batch)]


def one_by_one(model: nn.Module, folders: Sequence[Path], pixels: Tensor) -> Callable[[], list[Tensor]]:
    """What a mixed batch must give: each row from a model that has only its adapter."""

    @functools.cache
    @torch.no_grad()
    def expected() -> list[Tensor]:
        single = copy.deepcopy(model)
        with pyfact.use_backend("reference"):
            rows = [pyfact.load_adapter(single, f)(x[None]).logits for f, x in zip(folders, pixels, strict=True)]
        return [torch.cat(rows)]

    return expected


def mixed_rivals(base: nn.Module, folders: Folders, setup: Setup) -> dict[str, Rival]:
    model = copy.deepcopy(base).to(setup.device, setup.dtype)
    pixels, names = _pixels(base, setup), list(map(str, range(setup.batch)))
    # PEFT looks for a name inside each key, where a bare number would also match a layer's.
    their_names, in_dtype = [f"task{name}_" for name in names], {"autocast_adapter_dtype": False}
    theirs = peft.PeftModel.from_pretrained(copy.deepcopy(model), folders.lora[0], their_names[0], **in_dtype)
    for name, folder in zip(their_names[1:], folders.lora[1:], strict=True):
        theirs.load_adapter(folder, name, **in_dtype)
    theirs.eval()
    facts, loras = (pool_of(model, kind, setup.batch) for kind in folders)
    of_facts, of_loras = (one_by_one(model, kind, pixels) for kind in folders)
    plain = Rival(lambda: model(pixels).logits)
    return {
        FLOOR: plain,
        OURS: Rival(lambda: facts(pixels, adapter_names=names).logits, expected=of_facts),
        "lora": Rival(lambda: loras(pixels, adapter_names=names).logits, expected=of_loras),
        "no adapter": Rival(lambda: facts(pixels, adapter_names=[None] * setup.batch).logits, expected=plain),
        "peft": Rival(lambda: theirs(pixels, adapter_names=their_names).logits, expected=of_loras),
    }


def _pixels(model: nn.Module, setup: Setup) -> Tensor:
    return setup.random(setup.batch, 3, model.config.image_size, model.config.image_size)


def raced(name: str, setup: Setup, build: Callable[[Setup], dict[str, Rival]]) -> Result:
    race = Race(Case(name, setup, build, least_rounds=21))
    for _ in range(race.rounds):
        race.run_round()
    result = race.result()
    print(f"{name}: {summary(result)}", flush=True)
    return result


def _bytes_held(device: str) -> int:
    gc.collect()
    if hasattr(libc := ctypes.CDLL(None), "malloc_trim"):  # or a pool would fill freed pages, and seem to cost nothing
        libc.malloc_trim(0)
    return torch.cuda.memory_allocated() if device == "cuda" else psutil.Process().memory_info().rss


def megabytes(model: nn.Module, folders: Sequence[Path], device: str, size: int) -> float:
    before, pool = _bytes_held(device), pool_of(model, folders, size)
    gained = round((_bytes_held(device) - before) / 1e6, 1)
    print(f"{pool}: {gained} MB", flush=True)
    return gained


def load_milliseconds(pools: dict[int, pyfact.AdapterPool], folder: Path, rounds: int) -> dict[str, float]:
    times: dict[int, list[float]] = {size: [] for size in pools}
    for _ in range(rounds):
        for size, pool in pools.items():
            start = time.perf_counter()
            pool.load("one more", folder)
            times[size].append(time.perf_counter() - start)
            pool.unload("one more")
    return {str(size): round(1000 * statistics.median(own), 2) for size, own in times.items()}


def growth(model: nn.Module, folders: Sequence[Path], setup: Setup, sizes: Sequence[int]) -> Growth:
    pools, pixels = {size: pool_of(model, folders, size) for size in sizes}, _pixels(model, setup)
    expected = one_by_one(model, folders, pixels)

    def rival(size: int) -> Rival:
        names = spread_names(size, setup.batch)
        return Rival(lambda: pools[size](pixels, adapter_names=names).logits, expected=expected)

    rivals = {OURS: rival(sizes[0]), **{str(size): rival(size) for size in sizes[1:]}}
    batch = raced("larger pools", setup, lambda _: rivals)
    loads = load_milliseconds(pools, folders[0], 3 if setup.tiny else 101)
    print(f"milliseconds for a load: {loads}", flush=True)
    return {"batch": batch, "load_milliseconds": loads}


def launches(model: nn.Module, folders: Folders, setup: Setup) -> dict[str, int]:
    """The kernels are counted, and not run."""
    from pyfact.kernels.gathered import shrink_kernel

    pool, pixels = pool_of(model, [*folders.fact, *folders.lora], 2 * setup.batch), _pixels(model, setup)
    mixes = {
        "no adapter": [None] * setup.batch,
        "one adapter": ["0"] * setup.batch,
        "all different": [str(row) for row in range(setup.batch)],
        "TT, LoRA and none": [(str(row), str(row + setup.batch), None)[row % 3] for row in range(setup.batch)],
    }
    counts = {}
    for kind, names in mixes.items():
        with patch.object(type(shrink_kernel), "run") as run, pyfact.use_backend("triton"):
            pool(pixels, adapter_names=names)
        counts[kind] = run.call_count
    print(f"Triton launches: {counts}", flush=True)
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, default=RESULTS, help="the folder for the raw results")
    parser.add_argument("--tiny", action="store_true", help="rehearse with small shapes")
    options = parser.parse_args()
    setup = replace(Setup.usual(), batch=3 if options.tiny else 32, tiny=options.tiny)
    torch.manual_seed(0)
    base = hf.ViTForImageClassification(hf.ViTConfig(num_labels=CLASSES, **(TINY if setup.tiny else VIT_S))).eval()
    model = copy.deepcopy(base).to(setup.device, setup.dtype)
    with tempfile.TemporaryDirectory() as root:
        folders = save_adapters(base, Path(root), setup.batch)
        sizes = (3, 6, 9) if setup.tiny else (32, 1000, 10000)
        held, grown = megabytes(model, folders.fact, setup.device, sizes[1]), growth(model, folders.fact, setup, sizes)
        setups = [each for each in setup.in_each_precision() if each.precision != "autocast"]
        build = functools.partial(mixed_rivals, base, folders)
        mixed = {each.precision: raced(f"mixed batch, {each.precision}", each, build) for each in setups}
        counts = launches(model, folders, setup)
    costs: PoolCosts = {**describe(), "mixed": mixed, "growth": grown, "megabytes": held, "launches": counts}
    options.results.mkdir(parents=True, exist_ok=True)
    (options.results / results_name().replace("speed", "pool", 1)).write_text(json.dumps(costs) + "\n")


if __name__ == "__main__":
    main()
