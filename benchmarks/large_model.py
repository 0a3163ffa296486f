"""Trains a model of Llama 2 7B's shape on the CPU, ours in int8 and PEFT's in NF4, for their memory and their speed.

The weights are random. Each rival loads its checkpoint with `from_pretrained` in a fresh process, and takes steps of
LoRA with AdamW on one batch. It needs Linux, and 18 GB on a disk.
"""

import argparse
import concurrent.futures
import json
import multiprocessing
import re
import statistics
import tempfile
import threading
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TypeVar

import safetensors.torch
import torch
import transformers as hf
from torch import Tensor, nn

import pyfact
from pyfact import processor

from . import llamas
from .machine import RESULTS, Machine, describe, results_name
from .results import OURS

RANK = 16
SHARD_BYTES = 5e9
INDEX = "model.safetensors.index.json"
Returned = TypeVar("Returned")


class Run(Machine):
    layers: int
    tokens: int
    load_seconds: float
    step_seconds: list[float]
    losses: list[float]
    loaded_bytes: int  # resident, once it is loaded, quantised and adapted
    peak_bytes: int  # resident, with the pages of mapped files
    peak_anonymous_bytes: int  # sampled


def tokens_a_second(run: Run) -> float:
    """The first step also faults its memory in, so it counts only if it is alone."""
    return run["tokens"] / statistics.median(run["step_seconds"][1:] or run["step_seconds"])


def _write_checkpoint(folder: Path, config: hf.LlamaConfig, tensors: Iterable[tuple[str, Tensor]]) -> None:
    """It holds one shard at a time. The index comes last, and so marks a whole checkpoint."""
    config.save_pretrained(folder)
    shard: dict[str, Tensor] = {}
    places: dict[str, str] = {}

    def flush() -> None:
        file = f"model-{len(set(places.values())) + 1:05}.safetensors"
        safetensors.torch.save_file(shard, folder / file, {"format": "pt"})
        places.update(dict.fromkeys(shard, file))
        shard.clear()

    for name, tensor in tensors:
        if sum(held.nbytes for held in shard.values()) > SHARD_BYTES:
            flush()
        shard[name] = tensor
    flush()
    (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": places}))


def write_in_bf16(folder: Path, sizes: dict[str, int]) -> None:
    config = hf.LlamaConfig(**sizes, dtype=torch.bfloat16)
    shapes = llamas.shapes_of(config).items()
    _write_checkpoint(folder, config, ((name, llamas.random_weight(shape, torch.bfloat16)) for name, shape in shapes))


def write_in_nf4(folder: Path, sizes: dict[str, int]) -> None:
    """One block, repeated: on a CPU, bitsandbytes would take minutes to quantise them all while loading."""
    nf4 = hf.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=_product_dtype())
    with tempfile.TemporaryDirectory(dir=folder.parent) as short:
        write_in_bf16(Path(short), sizes | {"num_hidden_layers": 1})
        model = hf.AutoModelForCausalLM.from_pretrained(short, quantization_config=nf4, device_map="cpu")
    model.config.num_hidden_layers = layers = sizes["num_hidden_layers"]
    tensors = (
        (name.replace(".layers.0.", f".layers.{layer}."), tensor.clone())
        for name, tensor in model.state_dict().items()
        for layer in range(layers if ".layers.0." in name else 1)
    )
    _write_checkpoint(folder, model.config, tensors)


def _product_dtype() -> torch.dtype:
    return torch.bfloat16 if processor.is_native(torch.bfloat16) else torch.float32


def load_ours(folder: Path) -> nn.Module:
    model = pyfact.quantize(hf.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16))
    return pyfact.apply(model, pyfact.FacTConfig("lora", RANK))


def load_peft(folder: Path) -> nn.Module:
    import peft

    model = hf.AutoModelForCausalLM.from_pretrained(folder, dtype=_product_dtype(), device_map="cpu")
    config = peft.LoraConfig(r=RANK, target_modules="all-linear")
    model = peft.get_peft_model(model, config, autocast_adapter_dtype=False)
    for parameter in model.parameters():
        if parameter.is_floating_point():  # the factors come in fp32 and the head in bf16, and either may be slow
            parameter.data = parameter.data.to(_product_dtype())
    return model


RIVALS = {OURS: ("bf16", write_in_bf16, load_ours), "peft-nf4": ("nf4", write_in_nf4, load_peft)}


def _memory(field: str) -> int:
    return 1024 * int(re.findall(rf"^{field}:\s*(\d+)", Path("/proc/self/status").read_text(), re.MULTILINE)[0])


def train(load: Callable[[Path], nn.Module], folder: Path, tokens: int, steps: int) -> Run:
    anonymous = [0]

    def watch() -> None:
        while True:
            anonymous[0] = max(anonymous[0], _memory("RssAnon"))
            time.sleep(0.02)

    threading.Thread(target=watch, daemon=True).start()
    torch.manual_seed(0)
    start = time.perf_counter()
    model = load(folder).train()
    load_seconds = time.perf_counter() - start
    loaded_bytes = _memory("VmRSS")
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-4, fused=True)
    ids = torch.randint(model.config.vocab_size, (1, tokens))
    seconds, losses = [], []
    for _ in range(steps):
        start = time.perf_counter()
        loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        seconds.append(round(time.perf_counter() - start, 3))
        losses.append(round(loss.item(), 4))
    if not losses[-1] < losses[0]:
        raise AssertionError(f"the loss on one batch did not fall: {losses}")
    return Run(
        **describe(),
        layers=model.config.num_hidden_layers,
        tokens=tokens,
        load_seconds=round(load_seconds, 1),
        step_seconds=seconds,
        losses=losses,
        loaded_bytes=loaded_bytes,
        peak_bytes=_memory("VmHWM"),
        peak_anonymous_bytes=anonymous[0],
    )


def _in_a_fresh_process(function: Callable[..., Returned], *args: object) -> Returned:
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *args).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path("runs/large-model"), help="keeps the checkpoints")
    parser.add_argument("--results", type=Path, default=RESULTS, help="the folder for the raw results")
    parser.add_argument("--rivals", nargs="+", choices=list(RIVALS), default=list(RIVALS))
    parser.add_argument("--layers", type=int, default=llamas.LLAMA2_7B["num_hidden_layers"])
    parser.add_argument("--tokens", type=int, default=512)
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--write-only", action="store_true", help="write the checkpoints, and train nothing")
    options = parser.parse_args()
    if options.steps < 2:
        parser.error("it takes two steps to see the loss fall")
    file = options.results / results_name().replace("speed", "large", 1)
    for name in options.rivals:
        storage, write, load = RIVALS[name]
        folder = options.folder / f"{storage}-{options.layers}-layers"
        if not (folder / INDEX).exists():
            folder.mkdir(parents=True, exist_ok=True)
            _in_a_fresh_process(write, folder, llamas.LLAMA2_7B | {"num_hidden_layers": options.layers})
        if options.write_only:
            continue
        run = _in_a_fresh_process(train, load, folder, options.tokens, options.steps)
        earlier = json.loads(file.read_bytes()) if file.exists() else {}
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(earlier | {name: run}, indent=1) + "\n")
        peaks = f"{run['peak_bytes'] / 1e9:.2f} GB at most, {run['peak_anonymous_bytes'] / 1e9:.2f} GB anonymous"
        print(f"{name}: {tokens_a_second(run):.1f} tokens a second; {peaks}", flush=True)


if __name__ == "__main__":
    main()
