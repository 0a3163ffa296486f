"""A step on the Triton back end, as far as it shows without a GPU: the host's time, the launches and the bytes."""

import argparse
import json
import os
import statistics
import time
from collections import Counter
from collections.abc import Callable
from typing import TypedDict

os.environ["TRITON_INTERPRET"] = "1"

import peft
import torch
import transformers as hf
from torch import nn

import pyfact
from pyfact.models.discovery.family import find_blocks

from . import llamas
from .machine import RESULTS, Machine, describe
from .results import FLOOR, OURS
from .steps import in_int8, twin
from .tally import idle_kernels, tally

LAUNCH_SECONDS = 14e-6  # charged for Triton's own handling of each launch
TINY = {"hidden_size": 16, "intermediate_size": 64, "num_attention_heads": 1, "image_size": 16}
Step = Callable[[], None]


class Time(TypedDict):
    milliseconds: float
    ratio: float  # the median over the rounds, against the frozen model in the same round


class Counts(TypedDict):
    launches: dict[str, int]  # by torch op, or by Triton kernel in backquotes
    bytes: dict[str, int]


class HostTimes(Machine):
    rivals: dict[str, Time]


def _steps(plain: nn.Module, embeddings: str, config: pyfact.FacTConfig, **inputs: object) -> dict[str, Step]:
    """Forward and backward. The frozen model takes the gradient back to its embeddings."""

    def step(model: nn.Module) -> Step:
        def run() -> None:
            with pyfact.use_backend("triton"):
                model(**inputs).loss.backward()
            for parameter in trained:
                parameter.grad = None

        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        return run

    frozen = twin(plain.requires_grad_(False).train())
    frozen.get_submodule(embeddings).register_forward_hook(lambda _, args, out: out.requires_grad_())
    linears = [path.rpartition(".")[2] for path in find_blocks(plain)[0].family.linears]
    lora = peft.LoraConfig(r=config.rank, target_modules=linears)
    return {
        FLOOR: step(frozen),
        OURS: step(pyfact.apply(twin(plain), config)),
        "int8": step(pyfact.apply(in_int8(plain), config)),
        "peft": step(peft.get_peft_model(twin(plain), lora, autocast_adapter_dtype=False)),
    }


def vit_steps(config: hf.ViTConfig, rank: int, batch: int, dtype: torch.dtype) -> dict[str, Step]:
    pixels = torch.zeros(batch, 3, config.image_size, config.image_size, dtype=dtype)
    inputs = {"pixel_values": pixels, "labels": torch.zeros(batch).long()}
    vit = hf.ViTForImageClassification(config).to(dtype)
    return _steps(vit, "vit.embeddings", pyfact.FacTConfig(rank=rank, scale=1.0, dropout=0.1), **inputs)


def smollm2_steps() -> dict[str, Step]:
    """With the loss, on 16 x 512 tokens. Its cache spares transformers a look at the positions' values."""
    ids = torch.zeros(16, 512, dtype=torch.long)
    model = llamas.random_llama(llamas.SMOLLM2_135M, torch.bfloat16)
    return _steps(model, "model.embed_tokens", pyfact.FacTConfig(rank=16, scale=1.0), input_ids=ids, labels=ids)


def host_seconds(rounds: int = 101) -> dict[str, list[float]]:
    """On twelve blocks so narrow that their arithmetic is negligible."""
    rivals, launched = vit_steps(hf.ViTConfig(**TINY), 4, 2, torch.float32), []
    del rivals["int8"]  # padded to a width of 64, and so not as narrow
    seconds: dict[str, list[float]] = {name: [] for name in rivals}
    with idle_kernels(lambda name, _: launched.append(name)):
        for _ in range(2 + rounds):
            for name, step in rivals.items():
                launched.clear()
                start = time.process_time()
                step()
                seconds[name].append(time.process_time() - start + len(launched) * LAUNCH_SECONDS)
    return {name: times[2:] for name, times in seconds.items()}  # the first two plan and record


def measure_times() -> HostTimes:
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # the kernels' outputs stay unwritten
    seconds = host_seconds()
    rivals = {
        name: Time(
            milliseconds=round(1e3 * statistics.median(own), 2),
            ratio=round(statistics.median(a / b for a, b in zip(own, seconds[FLOOR], strict=True)), 3),
        )
        for name, own in seconds.items()
    }
    return {**describe(), "rivals": rivals}


def count(step: Step) -> Counts:
    launches, moved = Counter[str](), Counter[str]()
    for launch in tally(step):
        name = f"`{launch.name}`" if launch.is_triton else launch.name
        launches[name] += 1
        moved[name] += launch.bytes
    return {"launches": dict(launches), "bytes": dict(moved)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--counts-only", action="store_true", help="time nothing; the counts are any machine's")
    if not parser.parse_args().counts_only:
        (RESULTS / "host.json").write_text(json.dumps(measure_times(), indent=1) + "\n")
    models = {"ViT-B": vit_steps(hf.ViTConfig(), 16, 64, torch.bfloat16), "SmolLM2-135M": smollm2_steps()}
    counts = {model: {name: count(step) for name, step in steps.items()} for model, steps in models.items()}
    (RESULTS / "launches.json").write_text(json.dumps(counts, indent=1) + "\n")
    for model, rivals in counts.items():
        for name, own in rivals.items():
            launches, moved = (sum(own[what].values()) for what in ("launches", "bytes"))
            print(f"{model}, {name}: {launches} launches, {moved / 1e9:.1f} GB")


if __name__ == "__main__":
    main()
