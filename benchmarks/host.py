"""A ViT step on the Triton back end, as far as it shows without a GPU: the host's time, the launches and the bytes."""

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

from .machine import RESULTS, Machine, describe
from .results import FLOOR, OURS
from .tally import idle_kernels, tally

LAUNCH_SECONDS = 14e-6  # charged for Triton's own handling of each launch
TINY = {"hidden_size": 16, "intermediate_size": 64, "num_attention_heads": 1, "image_size": 16}
Step = Callable[[], None]


class Cost(TypedDict):
    milliseconds: float
    time_ratio: float  # the median over the rounds, against the frozen model in the same round
    launches: dict[str, int]  # by kernel or op
    bytes: dict[str, int]


class HostCosts(Machine):
    rivals: dict[str, Cost]


def steps(config: hf.ViTConfig, rank: int, batch: int, dtype: torch.dtype) -> dict[str, Step]:
    """Forward and backward. The frozen model takes the gradient back to its embeddings."""
    pixels, labels = torch.zeros(batch, 3, config.image_size, config.image_size, dtype=dtype), torch.zeros(batch).long()

    def vit() -> hf.ViTForImageClassification:
        return hf.ViTForImageClassification(config).to(dtype).train()

    def step(model: nn.Module) -> Step:
        def run() -> None:
            with pyfact.use_backend("triton"):
                model(pixel_values=pixels, labels=labels).loss.backward()
            for parameter in trained:
                parameter.grad = None

        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        return run

    frozen, plain = vit().requires_grad_(False), vit()
    frozen.vit.embeddings.register_forward_hook(lambda _, args, out: out.requires_grad_())
    linears = [name for name, m in plain.named_modules() if isinstance(m, nn.Linear) and name != "classifier"]
    lora = peft.get_peft_model(plain, peft.LoraConfig(r=rank, target_modules=linears), autocast_adapter_dtype=False)
    adapted = pyfact.apply(vit(), pyfact.FacTConfig(rank=rank, dropout=0.1))
    return {FLOOR: step(frozen), OURS: step(adapted), "peft": step(lora)}


def host_seconds(rounds: int = 101) -> dict[str, list[float]]:
    """On twelve blocks so narrow that their arithmetic is negligible."""
    rivals, launched = steps(hf.ViTConfig(**TINY), 4, 2, torch.float32), []
    seconds: dict[str, list[float]] = {name: [] for name in rivals}
    with idle_kernels(lambda name, _: launched.append(name)):
        for _ in range(2 + rounds):
            for name, step in rivals.items():
                launched.clear()
                start = time.process_time()
                step()
                seconds[name].append(time.process_time() - start + len(launched) * LAUNCH_SECONDS)
    return {name: times[2:] for name, times in seconds.items()}  # the first two plan and record


def measure() -> HostCosts:
    machine = describe()
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # the kernels' outputs stay unwritten
    seconds, rivals = host_seconds(), {}
    for name, step in steps(hf.ViTConfig(), 16, 64, torch.bfloat16).items():
        counted, moved = tally(step), Counter[str]()
        for kind, size in counted:
            moved[kind] += size
        rivals[name] = Cost(
            milliseconds=round(1e3 * statistics.median(seconds[name]), 2),
            time_ratio=round(statistics.median(a / b for a, b in zip(seconds[name], seconds[FLOOR], strict=True)), 3),
            launches=dict(Counter(kind for kind, _ in counted)),
            bytes=dict(moved),
        )
    return {**machine, "threads": 1, "rivals": rivals}


if __name__ == "__main__":
    costs = measure()
    (RESULTS / "host.json").write_text(json.dumps(costs, indent=1) + "\n")
    for name, cost in costs["rivals"].items():
        launches, moved = (sum(cost[what].values()) for what in ("launches", "bytes"))
        print(f"{name}: {cost['milliseconds']} ms ({cost['time_ratio']}), {launches} launches, {moved / 1e9:.1f} GB")
