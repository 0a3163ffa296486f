"""What a task learns from, and its division into training, validation and test data."""

import random
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Generic, NamedTuple, Self, TypeVar

from PIL import Image

CLASSES, MULTI_LABEL, QUESTIONS, RETRIEVAL = "classification", "multi-label", "questions", "retrieval"
TEXT_KINDS = (QUESTIONS, RETRIEVAL)
SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
HELD_OUT = 0.2

Picture = Path | Image.Image
Media = Picture | tuple[Picture, ...]


class Example(NamedTuple):
    media: Picture
    label: str | tuple[str, ...]  # a tuple in a multi-label task
    place: str = ""  # the line that names it

    @property
    def labels(self) -> tuple[str, ...]:
        return (self.label,) if isinstance(self.label, str) else self.label


class Row(NamedTuple):
    media: Media
    text: str
    answer: str | None = None  # None makes the text a caption
    place: str = ""


Item = TypeVar("Item", Example, Row)


def media_key(media: Media) -> Hashable:
    """Images in memory cannot be hashed."""
    return media if isinstance(media, Path) else id(media)


@dataclass
class Splits(Generic[Item]):
    """`val` chooses the best epoch, and `test` is only ever scored. Data that is not divided is all in `train`."""

    kind: str
    source: str
    train: list[Item] = field(default_factory=list)
    val: list[Item] = field(default_factory=list)
    test: list[Item] = field(default_factory=list)
    numbered: bool = False  # VTAB's classes are numbers, and a task may lack one among its training images

    @property
    def all(self) -> list[Item]:
        return self.train + self.val + self.test

    @property
    def held_out(self) -> list[Item]:
        """What the final score is taken on."""
        return self.test or self.val

    def for_scoring(self) -> Self:
        """Only what is held out, or everything if nothing is, as test data."""
        return replace(self, train=[], val=[], test=self.held_out or self.train)

    def keeping(self, wanted: Callable[[Item], bool]) -> Self:
        train, val, test = (list(filter(wanted, part)) for part in (self.train, self.val, self.test))
        return replace(self, train=train, val=val, test=test)

    def divided(self) -> Self:
        """With a fifth as test data, unless something is held out already. It is the same for every seed."""
        data = self
        if self.train and not self.held_out:
            train, test = _hold_out_by_class(self.train) if self.kind == CLASSES else _hold_out_media(self.train)
            data = replace(self, train=train, test=test)
        if not (data.train and data.held_out):
            raise ValueError(
                f"{self.source} leaves {len(data.train)} examples to train on and {len(data.held_out)} to evaluate "
                "on; both are needed"
            )
        return data


def _grouped(items: Iterable[Item], by: Callable[[Item], Hashable]) -> list[list[Item]]:
    groups: dict[Hashable, list[Item]] = {}
    for item in items:
        groups.setdefault(by(item), []).append(item)
    return list(groups.values())


def _hold_out_by_class(items: list[Item]) -> tuple[list[Item], list[Item]]:
    """Rows that repeat a file stay together."""
    train: list[Item] = []
    test: list[Item] = []
    for members in _grouped(items, lambda item: item[1]):
        files = _grouped(members, lambda item: media_key(item.media))
        random.Random(0).shuffle(files)
        count = max(1, round(HELD_OUT * len(files))) if len(files) > 1 else 0
        train += (item for file in files[count:] for item in file)
        test += (item for file in files[:count] for item in file)
    return train, test


def _hold_out_media(items: list[Item]) -> tuple[list[Item], list[Item]]:
    media = list(dict.fromkeys(item.media for item in items))
    held = set(random.Random(0).sample(media, max(1, round(HELD_OUT * len(media)))))
    return [item for item in items if item.media not in held], [item for item in items if item.media in held]
