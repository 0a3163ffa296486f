"""TT at rising learning rates, with the default recipe of `finetune` and with plain AdamW, on Fashion-MNIST."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import replace

import pyfact
from pyfact.train.settings import Settings

from .common import RunLog, fashion_mnist, labelled, make_parser
from .images import SIZES, train

RECIPES = {"plain AdamW": False, "the default recipe": True}  # whether it is steady
RATES = (0.003, 0.01, 0.03)


def main(arguments: Sequence[str] | None = None) -> None:
    options = make_parser(__doc__, "accuracy-recipe.json", "facebook/dinov2-small", SIZES).parse_args(arguments)
    log = RunLog.for_options(options)
    data = labelled(
        fashion_mnist(options.data, "train", options.train_images),
        fashion_mnist(options.data, "t10k", options.test_images),
    )
    base = Settings(
        options.model, "fashion-mnist", epochs=options.epochs, image_size=options.image_size, precision="fp32"
    )
    for seed, lr, (recipe, steady) in itertools.product(range(options.seeds), RATES, RECIPES.items()):
        settings = replace(base, lr=lr, seed=seed, steady=steady)
        log.run(f"{lr:g}/{recipe}/{seed}", functools.partial(train, pyfact.FacTConfig("tt", 8), settings, data))


if __name__ == "__main__":
    main()
