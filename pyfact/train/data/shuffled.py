"""A fifth held out by a seeded shuffle. One more example changes all of it, so it suits only data that never grows.

The digits are split so, and so was the data of every adapter that has no record of what it trained on.
"""

import random
from dataclasses import replace

from ..media.references import media_key
from .examples import CLASSES, Splits, grouped
from .holdout import HELD_OUT


def _by_class(data: Splits) -> Splits:
    train, test = [], []
    for members in grouped(data.train, lambda example: example.stratum):
        files = grouped(members, lambda example: media_key(example.content))
        random.Random(0).shuffle(files)
        count = max(1, round(HELD_OUT * len(files))) if len(files) > 1 else 0
        train += [example for file in files[count:] for example in file]
        test += [example for file in files[:count] for example in file]
    return replace(data, train=train, test=test)


def _by_file(data: Splits) -> Splits:
    files = list(dict.fromkeys(example.content for example in data.train))
    held = set(random.Random(0).sample(files, max(1, round(HELD_OUT * len(files)))))
    train = [example for example in data.train if example.content not in held]
    test = [example for example in data.train if example.content in held]
    return replace(data, train=train, test=test)


def divided_by_shuffle(data: Splits) -> Splits:
    return _by_class(data) if data.kind == CLASSES else _by_file(data)
