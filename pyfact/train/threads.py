"""Work on many files or rows, side by side and with its progress shown."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch
from rich.console import Console
from rich.progress import track

from .notes import is_main_process

_AHEAD = 256  # the most results that wait to be taken

Given = TypeVar("Given")
Result = TypeVar("Result")


def tracked(results: Iterable[Result], count: int, title: str) -> Iterable[Result]:
    """With a title, a terminal shows the progress."""
    console = Console(stderr=True)
    is_shown = bool(title) and console.is_terminal and is_main_process()
    return track(results, title, count, console=console, transient=True) if is_shown else results


def in_threads(work: Callable[[Given], Result], items: Sequence[Given], title: str = "") -> Iterator[Result]:
    """The results, in order."""
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        starts = range(0, len(items), _AHEAD)
        results = (result for start in starts for result in pool.map(work, items[start : start + _AHEAD]))
        yield from tracked(results, len(items), title)
