"""Media that is decoded once: every file is checked before training, and what fits is kept."""

import os
import threading
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from rich.console import Console
from rich.progress import track
from torch import Tensor

from ..data.examples import Example, Media, Row, Splits, media_key
from ..notes import is_main_process, note, printable


class Decoded:
    """Nothing is ever evicted: an epoch reads each file once, so a newcomer would only displace a sure hit."""

    def __init__(self, decode: Callable[[Media], Tensor]) -> None:
        self.decode, self.room, self.overflow = decode, 0, 0
        self._kept: dict[Hashable, Tensor] = {}
        self._lock = threading.Lock()

    def __call__(self, media: Media) -> Tensor:
        kept = self._kept.get(media_key(media))
        return self.decode(media) if kept is None else kept

    def attempt(self, media: Media) -> Tensor | str:
        """The pixels, or why there are none."""
        if isinstance(media, Path) and not os.path.exists(media):
            return f"{str(media)[:1000]} does not exist"
        try:
            return self(media)
        except (ValueError, OSError) as error:
            return printable(error)

    def _check(self, media: Media) -> str | None:
        pixels = self.attempt(media)
        if isinstance(pixels, str):
            return pixels
        with self._lock:
            if pixels.nbytes <= self.room:
                self._kept[media_key(media)], self.room = pixels, self.room - pixels.nbytes
            else:
                self.overflow += pixels.nbytes
        return None

    def faults(self, examples: Sequence[Example | Row], room: int) -> dict[Hashable, str]:
        """Decodes each file, keeps up to `room` bytes, and says what is wrong with the others."""
        firsts = list({media_key(example.media): example for example in reversed(examples)}.values())[::-1]
        self.room, console = room, Console(stderr=True)
        hidden = not (console.is_terminal and is_main_process())
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            results = pool.map(self._check, [example.media for example in firsts])
            found = list(track(results, "reading files", len(firsts), console=console, transient=True, disable=hidden))
        return {
            media_key(example.media): f"{example.place}: {fault}" if example.place else fault
            for example, fault in zip(firsts, found, strict=True)
            if fault
        }


def readable(data: Splits, decoded: Decoded, room: int, skip_bad: bool) -> tuple[Splits, list[str]]:
    """The data without its unreadable files, and what is wrong with each. Without `skip_bad` they are an error."""
    faults = decoded.faults(data.all, room)
    listing = "".join(f"\n  {fault}" for fault in faults.values())
    if faults and not skip_bad:
        raise ValueError(f"{len(faults):,} file(s) cannot be read; mend them, or pass --skip-bad:{listing}")
    if faults:
        note(f"going on without {len(faults):,} file(s):{listing}")
    if decoded.overflow:
        note(
            f"{decoded.overflow / 1e9:.2g} GB of decoded media is past --cache-gb, and is decoded each time it is used"
        )
    kept = data.keeping(lambda example: media_key(example.media) not in faults)
    if data.held_out and not kept.held_out:
        raise ValueError(f"none of the files to evaluate on can be read, in {data.source}")
    return kept, list(faults.values())
