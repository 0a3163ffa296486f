"""The share of an epoch of `finetune` that goes to loading, from the second epoch on."""

import json
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TypedDict
from unittest import mock

import transformers as hf

from pyfact.train.commands.finetune import finetune
from pyfact.train.settings import Settings
from pyfact.train.tasks.feed import Batch
from pyfact.train.tasks.runner import Runner

from .media import RATE, save_blip, save_dinov2_small, view, write_video


class Shares(TypedDict):
    cached: float
    uncached: float


def _share(settings: Settings, out: Path) -> tuple[float, list[float]]:
    """The share, and each epoch's loss."""
    waits: list[float] = []
    batches = Runner.batches

    def timed(runner: Runner, *args: object) -> Iterator[Batch]:
        start, waited = time.perf_counter(), 0.0
        for batch in batches(runner, *args):
            waited += time.perf_counter() - start
            yield batch
            start = time.perf_counter()
        if runner.task.training:
            waits.append(waited)

    with mock.patch.object(Runner, "batches", timed):
        finetune(settings, out, overwrite=True, evaluate_each_epoch=False)
    metrics = json.loads((out / "metrics.json").read_bytes())
    seconds = [metrics["train_examples"] / epoch["images_per_second"] for epoch in metrics["history"]]
    assert len(waits) == len(seconds)
    return sum(waits[1:]) / sum(seconds[1:]), [epoch["loss"] for epoch in metrics["history"]]


def shares(settings: Settings, out: Path) -> Shares:
    (cached, losses), (uncached, expected) = (_share(s, out) for s in (settings, replace(settings, cache_gb=0)))
    if losses != expected:
        raise AssertionError(f"the cache changes the losses from {expected} to {losses}")
    return {"cached": round(cached, 4), "uncached": round(uncached, 4)}


def measure(folder: Path) -> dict[str, Shares]:
    for index in range(40):
        file = folder / "photos" / "ab"[index % 2] / f"{index}.jpg"
        file.parent.mkdir(parents=True, exist_ok=True)
        view(9 * index, (3264, 2448)).save(file, quality=90)
    rows = ["video,question,answer"]
    for index in range(5):
        write_video(folder / f"{index}.mp4", range(index, index + 5 * RATE), (1280, 720), "libx264", 2 * RATE)
        rows.append(f"{index}.mp4,what,{'ab'[index % 2]}")
    (folder / "questions.csv").write_text("\n".join(rows))
    photos = Settings(str(save_dinov2_small(folder / "dinov2")), str(folder / "photos"), epochs=2)
    blip = save_blip(folder / "blip", hf.BlipConfig(), ["what", "a", "b"])
    cases = {
        "8 MP photos, DINOv2-small at 224 px": photos,
        "the same at 56 px, with `--augment`": replace(photos, image_size=56, augment=True, epochs=3),
        "720p videos, BLIP at 224 px on 4 frames": Settings(
            str(blip), str(folder / "questions.csv"), epochs=2, frames=4, image_size=224
        ),
    }
    return {name: shares(settings, folder / "run") for name, settings in cases.items()}
