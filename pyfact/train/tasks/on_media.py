"""What the tasks on pictures and clips share."""

from collections.abc import Callable, Sequence
from typing import ClassVar, Protocol, Self, TypeVar

import numpy as np
import torch
from torch import Tensor

from ..data.examples import Listed, Splits
from ..media.decoded import Decoded
from ..media.preprocessing import Preprocessing
from ..media.references import Media, media_key
from ..notes import note
from .feed import Feed
from .task import Task


class WithMedia(Listed, Protocol):
    @property
    def media(self) -> Media: ...


Shown = TypeVar("Shown", bound=WithMedia)


class MediaFeed(Feed[Shown]):
    def __init__(self, preprocess: Preprocessing, decode: Callable[[Media], Tensor]) -> None:
        self.preprocess = preprocess
        self.decoded = Decoded(decode)

    def readable(self, data: Splits[Shown], room: int, skip_bad: bool) -> tuple[Splits[Shown], list[str]]:
        firsts: dict[object, Shown] = {}
        for example in data.all:
            firsts.setdefault(media_key(example.media), example)
        found = self.decoded.faults([example.media for example in firsts.values()], room)
        faults = {
            key: f"{example.place}: {fault}" if example.place else fault
            for (key, example), fault in zip(firsts.items(), found, strict=True)
            if fault
        }
        listing = "".join(f"\n  {fault}" for fault in faults.values())
        if faults and not skip_bad:
            raise ValueError(f"{len(faults):,} file(s) cannot be read; mend them, or pass --skip-bad:{listing}")
        if faults:
            note(f"going on without {len(faults):,} file(s):{listing}")
        if overflow := self.decoded.overflow:
            note(f"{overflow / 1e9:.2g} GB of decoded media is past --cache-gb, and is decoded each time it is used")
        kept = data.keeping(lambda example: media_key(example.media) not in faults)
        if data.held_out and not kept.held_out:
            raise ValueError(f"none of the files to evaluate on can be read, in {data.source}")
        return kept, list(faults.values())

    def reuse(self, other: Self) -> None:
        self.decoded = other.decoded

    def fetch(self, example: Shown) -> np.ndarray | None:
        return self.decoded.kept(example.media)

    def pixels(self, examples: Sequence[Shown], fetched: Sequence[object]) -> list[Tensor]:
        """Prepared, and not yet normalised."""
        return [
            torch.from_numpy(kept) if isinstance(kept, np.ndarray) else self.decoded.decode(example.media)
            for example, kept in zip(examples, fetched, strict=True)
        ]


class MediaTask(Task[Shown]):
    switches: ClassVar[tuple[str, ...]] = ("image_size", "drop_path", "cuda_graph")
    unit = "images"

    feed: MediaFeed[Shown]

    @property
    def preprocess(self) -> Preprocessing:
        return self.feed.preprocess

    def blank_pixels(self, count: int) -> Tensor:
        return torch.zeros(count, 3, self.preprocess.size, self.preprocess.size)

    def describe_input(self) -> str:
        return f"at {self.preprocess.size} px"

    def record(self) -> dict[str, object]:
        return {"preprocess": self.preprocess.record()}
