"""BLIP on constructed questions about Fashion-MNIST images, alone and in clips with distracting frames.

Every variant trains with the same settings. Much smaller sizes leave them all near chance.
"""

import argparse
import functools
import random
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pyfact
from benchmarks.machine import RESULTS
from pyfact.train.labelled import digits
from pyfact.train.language import DEFAULTS, Questions
from pyfact.train.loop import Runner, fit, make_accelerator
from pyfact.train.rows import Row
from pyfact.train.settings import Settings

from .common import CLASSES, DEBIAN_FOLDER, RunLog, fashion_mnist

BOTTLENECK, LEARNING_RATE, BATCH, FRAMES, FRAME_TEMPERATURE = 64, 1e-3, 8, 3, 0.1
ON_IMAGES = {
    "UniAdapter": pyfact.UniAdapterConfig(BOTTLENECK),
    "Three separate adapters": pyfact.UniAdapterConfig(BOTTLENECK, share=False),
    "UniAdapter without the query residual": pyfact.UniAdapterConfig(BOTTLENECK, query_residual=False),
}
ON_CLIPS = {"With PFA": "cosine", "Without PFA": "uniform"}


def questions(images: Sequence[Any], distractors: Sequence[Any] = ()) -> list[Row]:
    """Three in four ask for the item's name; the rest ask whether it is a named one, half of them rightly."""
    chance, rows = random.Random(0), []
    for index, (image, label) in enumerate(images):
        frames = [image, *(picture for picture, _ in chance.sample(distractors, FRAMES - 1 if distractors else 0))]
        chance.shuffle(frames)
        if index % 4:
            rows.append(Row(tuple(frames), "what item is this?", label))
        else:
            named = label if index % 8 else chance.choice([other for other in CLASSES if other != label])
            rows.append(Row(tuple(frames), f"is this a {named}?", "yes" if named == label else "no"))
    return rows


def measure(
    config: pyfact.UniAdapterConfig | None, settings: Settings, train: list[Row], test: list[Row]
) -> dict[str, Any]:
    accelerator, task = make_accelerator("fp32"), Questions(settings, train, test)
    if config is None:
        return task.to(accelerator.device).eval().evaluate(Runner(accelerator, task, task, BATCH)) | {"parameters": 0}
    pyfact.apply(task.model, config)
    history = fit(accelerator, task, settings, evaluate_each_epoch=False, quiet=True)
    return {
        "accuracy": history[-1]["accuracy"],
        "parameters": sum(p.numel() for p in task.parameters() if p.requires_grad),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=DEBIAN_FOLDER, help="a folder with the four idx.gz files")
    parser.add_argument("--out", type=Path, default=RESULTS / "accuracy-questions.json")
    parser.add_argument("--model", default=DEFAULTS["model"])
    sizes = {
        "image-size": 96,
        "epochs": 1,
        "train-images": 2000,
        "test-images": 500,
        "train-clips": 1200,
        "test-clips": 300,
    }
    for name, default in (sizes | {"seeds": 3}).items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    log = RunLog(options.out, {name: value for name, value in vars(options).items() if name not in ("data", "out")})
    read, handwriting = functools.partial(fashion_mnist, options.data), digits()
    images = questions(read("train", options.train_images)), questions(read("t10k", options.test_images))
    clips = (
        questions(read("train", options.train_clips), handwriting.train),
        questions(read("t10k", options.test_clips), handwriting.test),
    )
    base = Settings(options.model, method="uniadapter", epochs=options.epochs, batch_size=BATCH, lr=LEARNING_RATE)
    base = replace(base, image_size=options.image_size, frames=FRAMES, frame_temperature=FRAME_TEMPERATURE)
    log.run("images/Before training/0", functools.partial(measure, None, base, *images))
    for seed in range(options.seeds):
        for name, config in ON_IMAGES.items():
            log.run(f"images/{name}/{seed}", functools.partial(measure, config, replace(base, seed=seed), *images))
        for name, scores in ON_CLIPS.items():
            settings = replace(base, seed=seed, frame_scores=scores)
            log.run(f"clips/{name}/{seed}", functools.partial(measure, ON_IMAGES["UniAdapter"], settings, *clips))


if __name__ == "__main__":
    main()
