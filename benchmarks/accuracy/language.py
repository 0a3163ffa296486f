"""Held-out loss on GSM8K: each method's learning rate is found on short runs, and then each trains on the same rows."""

import argparse
import functools
import re
import statistics
import time
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import replace

import peft

import pyfact
from pyfact.config import FacTConfig
from pyfact.train.commands.reading import read_for_training
from pyfact.train.data.chats import Chat
from pyfact.train.data.examples import Splits
from pyfact.train.run.loop import Training
from pyfact.train.run.progress_file import trainable
from pyfact.train.settings import Settings
from pyfact.train.tasks.language import Language
from pyfact.train.tasks.runner import make_accelerator

from .common import Run, RunLog, make_parser

SIZES = {"batch-size": 4, "search-rows": 96, "val-rows": 32, "train-rows": 400, "test-rows": 128}
RATES = (1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2, 0.1, 0.3)
ROUNDS = 5
SPEEDS = "tokens a second"
PEFT = "PEFT's LoRA, rank 8"
BEFORE = "Before training"
# Each one's method and rank, and the rate at which its search begins.
METHODS: dict[str, tuple[str, int | tuple[int, ...], float]] = {
    "TT, rank 8": ("tt", 8, 1e-2),
    "LoRA, rank 8": ("lora-all", 8, 1e-3),
    "TT, rank 22": ("tt", 22, 3e-2),
    "Tucker, rank 32": ("tucker", 32, 3e-2),
    "Tucker, ranks 8, 96, 96": ("tucker", (8, 96, 96), 1e-2),
    "LoRA, rank 1": ("lora-all", 1, 3e-3),
    PEFT: ("lora-all", 8, 1e-3),
    "Matrix-Batch, rank 8": ("matrix_batch", 8, 1e-3),
    "DoRA, rank 8": ("dora", 8, 1e-3),
}
ONLY_SEARCHED = ("Matrix-Batch, rank 8", "DoRA, rank 8")


def _adapt(task: Language, name: str) -> None:
    config = task.adapter_config()
    if name != PEFT:
        pyfact.apply(task.model, config)
        return
    assert isinstance(config, FacTConfig)
    (rank,) = config.ranks
    theirs = peft.LoraConfig(r=rank, lora_alpha=rank * config.multiplier, target_modules="all-linear")
    peft.inject_adapter_in_model(theirs, task.model)


def _training(name: str, settings: Settings, data: Splits[Chat]) -> Training:
    """All take the loop of `finetune`."""
    task = Language(settings, data)
    _adapt(task, name)
    return Training(make_accelerator(), task, settings)


def train(name: str, settings: Settings, data: Splits[Chat]) -> Run:
    training = _training(name, settings, data)
    task = training.task
    if name != BEFORE:
        training.epoch(0, advance=lambda _: None)
    return {
        "loss": task.eval().evaluate(training.runner, data.test).scores["loss"],
        "lr": settings.lr or 0,
        "parameters": sum(parameter.numel() for parameter in trainable(task)),
        "tokens": task.amount(data.train),
    }


def tokens_a_second(rivals: Mapping[str, Settings], data: Splits[Chat]) -> Run:
    """Each round times one step of each rival, in an order that rotates. The first round only warms up."""
    trainings = {
        name: _training(name, settings, replace(data, train=data.train[: settings.batch_size]))
        for name, settings in rivals.items()
    }
    speeds: dict[str, list[float]] = {name: [] for name in trainings}
    order = deque(trainings.items())
    for _ in range(1 + ROUNDS):
        for name, training in order:
            amounts: list[int] = []
            started = time.perf_counter()
            training.epoch(0, advance=amounts.append)
            speeds[name].append(sum(amounts) / (time.perf_counter() - started))
        order.rotate()
    return {name: statistics.median(each[1:]) for name, each in speeds.items()}


def best_rate(log: RunLog, name: str, settings: Settings, data: Splits[Chat]) -> float:
    """Walks along the rates until neither neighbour is better."""

    def loss(index: int) -> float:
        trial = functools.partial(train, name, replace(settings, lr=RATES[index]), data)
        return log.run(f"val/{name}/{RATES[index]:g}", trial)["loss"]

    index = RATES.index(settings.lr or 0)
    while (best := min(range(len(RATES))[max(index - 1, 0) : index + 2], key=loss)) != index:
        index = best
    return RATES[index]


def _splits(options: argparse.Namespace) -> tuple[Splits[Chat], Splits[Chat]]:
    """The search is scored on the last rows of the training file, on which nothing trains."""
    data = read_for_training(str(options.data / "train.jsonl"), str(options.data / "test.jsonl"))
    rows = data.train
    search = replace(data, train=rows[: options.search_rows], test=rows[-options.val_rows :])
    return search, replace(data, train=rows[: options.train_rows], test=data.test[: options.test_rows])


def main(arguments: Sequence[str] | None = None) -> None:
    folder = "a folder with GSM8K's train.jsonl and test.jsonl"
    parser = make_parser(__doc__, "accuracy-language.json", "HuggingFaceTB/SmolLM2-135M", SIZES, data=folder)
    options = parser.parse_args(arguments)
    log = RunLog.for_options(options)
    search, final = _splits(options)
    base = Language.completed(Settings(options.model, epochs=1, batch_size=options.batch_size))
    rivals = {}
    for name, (method, rank, lr) in METHODS.items():
        if not re.search(options.only, name):
            continue
        settings = base.with_values({"method": method, "rank": rank, "lr": lr})
        settings = replace(settings, lr=best_rate(log, name, settings, search))
        if name not in ONLY_SEARCHED:
            rivals[name] = settings
            log.run(f"test/{name}", functools.partial(train, name, settings, final))
    log.run(f"test/{BEFORE}", functools.partial(train, BEFORE, base, final))
    if re.search(options.only, SPEEDS):
        log.run(SPEEDS, functools.partial(tokens_a_second, rivals, final))


if __name__ == "__main__":
    main()
