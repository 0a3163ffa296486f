"""What a task learns from, in its training, validation and test splits."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field, replace
from typing import Generic, NamedTuple, Protocol, Self, TypeVar

from ..media.references import Media, Picture, media_key

# The kinds that data has by its form alone: class folders, and tables with a column for each class.
CLASSES = "classification"
MULTI_LABEL = "multi-label"
# Those that an adapter has by its model's class alone.
TEXT_CLASSES = "text classification"
TEXT_LABELS = "multi-label text classification"
LANGUAGE = "language modelling"
SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}

Content = Media | str


def content_key(content: Content) -> Hashable:
    return content if isinstance(content, str) else media_key(content)


class Listed(Protocol):
    """What every task's examples tell. Each is a named tuple, whose last field is its place."""

    @property
    def content(self) -> Content:
        """Examples of equal content are on one side of a split."""

    @property
    def prompt(self) -> str:
        """What is asked of the content. Another question about a picture is another example."""

    @property
    def stratum(self) -> Hashable:
        """Both sides of a split get examples of each, such as of each class."""

    @property
    def place(self) -> str:
        """The line that names it."""


Label = str | tuple[str, ...]  # a class, or any number of labels


class Labelled(Listed, Protocol):
    @property
    def label(self) -> Label: ...


def labels_of(example: Labelled) -> tuple[str, ...]:
    return (example.label,) if isinstance(example.label, str) else example.label


class Example(NamedTuple):
    """A picture with its class, or with a tuple of labels."""

    media: Picture
    label: Label
    place: str = ""

    @property
    def content(self) -> Content:
        return self.media

    @property
    def prompt(self) -> str:
        return ""

    @property
    def stratum(self) -> str | None:
        return self.label if isinstance(self.label, str) else None


class LabelledText(NamedTuple):
    content: str
    label: Label
    place: str = ""

    @property
    def prompt(self) -> str:
        return ""

    @property
    def stratum(self) -> str | None:
        return self.label if isinstance(self.label, str) else None


Item = TypeVar("Item", bound=Listed)
Marked = TypeVar("Marked", bound=Labelled)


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


def grouped(items: Iterable[Item], by: Callable[[Item], Hashable]) -> list[list[Item]]:
    groups: dict[Hashable, list[Item]] = {}
    for item in items:
        groups.setdefault(by(item), []).append(item)
    return list(groups.values())
