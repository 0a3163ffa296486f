"""Media that is decoded once: every file is checked before training, and what fits is kept."""

import os
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path

import numpy as np
from torch import Tensor

from ..notes import printable
from ..threads import in_threads
from .references import Media, media_key


class Decoded:
    """Nothing is ever evicted: an epoch reads each file once, so a newcomer would only displace a sure hit."""

    def __init__(self, decode: Callable[[Media], Tensor]) -> None:
        self.decode = decode
        self.overflow = 0  # the bytes that found no room
        self._kept: dict[Hashable, np.ndarray] = {}

    def __getstate__(self) -> dict[str, object]:
        """A loader's worker is handed the kept pixels batch by batch, and needs no copy of them all."""
        return vars(self) | {"_kept": {}}

    def kept(self, media: Media) -> np.ndarray | None:
        """An array: a tensor that goes to a worker would stay in shared memory, and hold a file open."""
        return self._kept.get(media_key(media))

    def attempt(self, media: Media) -> Tensor | str:
        """The pixels, or why there are none."""
        if isinstance(media, Path) and not os.path.exists(media):
            return f"{str(media)[:1000]} does not exist"
        try:
            return self.decode(media)
        except (ValueError, OSError) as error:
            return printable(error)

    def faults(self, media: Sequence[Media], room: int) -> list[str | None]:
        """Decodes each, keeps up to `room` bytes, and says what is wrong with those that cannot be read."""
        faults: list[str | None] = []
        for one, pixels in zip(media, in_threads(self.attempt, media, "reading files"), strict=True):
            faults.append(pixels if isinstance(pixels, str) else None)
            if isinstance(pixels, str):
                continue
            if pixels.nbytes <= room:
                self._kept[media_key(one)] = pixels.numpy()
                room -= pixels.nbytes
            else:
                self.overflow += pixels.nbytes
        return faults
