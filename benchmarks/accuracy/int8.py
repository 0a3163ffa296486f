"""TT with the default recipe of `finetune` on Fashion-MNIST, in bf16 and on a backbone in int8."""

import functools
import itertools
import re
import tempfile
from collections.abc import Sequence
from dataclasses import replace

import pyfact
from pyfact.train.data.examples import Example, Splits
from pyfact.train.settings import Settings
from pyfact.train.tasks.classification import Classification

from .common import SMALL_PICTURES, Run, RunLog, fashion_mnist, labelled, make_parser, train_classifier

PRECISIONS = ("bf16", "int8")


def train(settings: Settings, data: Splits[Example]) -> Run:
    """`accuracy` is on the backbone that it trained on, and `on_plain` on one in fp32, as `predict` loads it."""
    task, run = train_classifier(settings, data)
    plain = Classification(settings, data)
    with tempfile.TemporaryDirectory() as folder:
        pyfact.save_adapter(task.model, folder)
        pyfact.load_adapter(plain.model, folder)
    on_plain = plain.eval().scored(data.test, settings.batch_size).scores["accuracy"]
    return run | {"on_plain": on_plain}


def main(arguments: Sequence[str] | None = None) -> None:
    parser = make_parser(__doc__, "accuracy-int8.json", "facebook/dinov2-small", SMALL_PICTURES)
    options = parser.parse_args(arguments)
    log = RunLog.for_options(options)
    data = labelled(
        fashion_mnist(options.data, "train", options.train_images),
        fashion_mnist(options.data, "t10k", options.test_images),
    )
    base = Settings(options.model, "fashion-mnist", epochs=options.epochs, image_size=options.image_size)
    for seed, precision in itertools.product(range(options.seeds), PRECISIONS):
        if re.search(options.only, name := f"{precision}/{seed}"):
            log.run(name, functools.partial(train, replace(base, seed=seed, precision=precision), data))


if __name__ == "__main__":
    main()
