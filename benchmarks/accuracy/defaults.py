"""TT with the defaults of `finetune`, against the best of the paper's five scales and at other learning rates."""

import functools
import itertools
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from pyfact.train.commands.vtab import SCALES
from pyfact.train.data.examples import Example, Splits
from pyfact.train.data.sources import digits, vtab_lists
from pyfact.train.settings import Settings
from pyfact.train.tasks.classification import Classification

from .common import SMALL_PICTURES, Run, RunLog, fashion_mnist, labelled, make_parser, trial

RATE_FACTORS = {"a third of the rate": 1 / 3, "the default": 1, "ten times the rate": 10}
PAPERS = {"init": "authors", "steady": False, "lr": 1e-3}
BEST_SCALE = "the paper's best scale"


def train(settings: Settings, data: Splits[Example]) -> Run:
    run = trial(settings, data)
    return run if settings.scale is None else run | {"scale": settings.scale}


def compare(log: RunLog, title: str, data: Splits[Example], base: Settings, seeds: int) -> None:
    """The paper's scale is chosen on the test pictures themselves, which favours it."""

    def run(name: str, settings: Settings) -> Run:
        return log.run(f"{title}/{name}/{settings.seed}", functools.partial(train, settings, data))

    rate = Classification.completed(base).lr or 0
    for seed, (name, factor) in itertools.product(range(seeds), RATE_FACTORS.items()):
        run(name, replace(base, lr=factor * rate, seed=seed))
    papers = base.with_values(PAPERS)
    trials = [run(f"scale {scale:g}", replace(papers, scale=scale)) for scale in SCALES]
    best = max(trials, key=lambda each: each["accuracy"])
    log.run(f"{title}/{BEST_SCALE}/0", lambda: best)
    for seed in range(1, seeds):
        run(BEST_SCALE, replace(papers, scale=best["scale"], seed=seed))


def main(arguments: Sequence[str] | None = None) -> None:
    parser = make_parser(__doc__, "accuracy-defaults.json", "facebook/dinov2-small", SMALL_PICTURES)
    parser.add_argument("--vtab", type=Path, help="the folder of a VTAB task, as a third data set")
    options = parser.parse_args(arguments)
    log = RunLog.for_options(options)
    sets = {
        "Fashion-MNIST": labelled(
            fashion_mnist(options.data, "train", options.train_images),
            fashion_mnist(options.data, "t10k", options.test_images),
        ),
        "digits": digits(),
    }
    if options.vtab:
        task = vtab_lists(options.vtab, "train800val200", "test")
        sets[options.vtab.resolve().name] = replace(task, test=task.test[: options.test_images])
    base = Settings(options.model, epochs=options.epochs, image_size=options.image_size)
    for title, data in sets.items():
        if re.search(options.only, title):
            compare(log, title, data, base, options.seeds)


if __name__ == "__main__":
    main()
