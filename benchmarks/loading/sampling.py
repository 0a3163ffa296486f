"""The time to sample eight frames from a video of 100 s, over that from one of 10 s."""

import statistics
import time
from pathlib import Path
from typing import TypedDict

import av
import torch

from pyfact.train.media.clips import read_frames
from pyfact.train.media.preprocessing import IMAGENET, Preprocess
from pyfact.train.media.sampling import evenly

from .media import RATE, write_video

FRAMES, SECONDS, ROUNDS = 8, (10, 100), 5
PREPROCESS = Preprocess(224, *IMAGENET)
CASES = {  # the suffix, the codec, and the frames from one key frame to the next
    "H.264 in MP4, a key frame every second": ("mp4", "libx264", RATE),
    "the same, every 2 s": ("mp4", "libx264", 2 * RATE),
    "the same, every 8.3 s": ("mp4", "libx264", 250),
    "MPEG-4 in AVI, every 0.4 s": ("avi", "mpeg4", 12),
    "H.264 in MPEG-TS, every second": ("ts", "libx264", RATE),
    "MPEG-2 in an MPG file, every 0.5 s": ("mpg", "mpeg2video", 15),
}


class Sampling(TypedDict):
    milliseconds: list[float]  # for each length
    ratio: float  # the median over the rounds


def check(file: Path, total: int) -> None:
    """Against decoding all of it."""
    wanted = evenly(total, FRAMES)
    with av.open(str(file)) as container:
        frames = enumerate(container.decode(video=0))
        expected = torch.stack([PREPROCESS.prepare(frame.to_image()) for index, frame in frames if index in wanted])
    if not read_frames(file, FRAMES, PREPROCESS).equal(expected):
        raise AssertionError(f"{file} does not give the frames {wanted}")


def _seconds(file: Path) -> float:
    start = time.perf_counter()
    read_frames(file, FRAMES, PREPROCESS)
    return time.perf_counter() - start


def _sampling(folder: Path, suffix: str, codec: str, key_interval: int) -> Sampling:
    files = []
    for length in SECONDS:
        files.append(write_video(folder / f"{length}.{suffix}", range(length * RATE), (640, 360), codec, key_interval))
        check(files[-1], length * RATE)
    rounds = [list(map(_seconds, files)) for _ in range(ROUNDS)]
    return {
        "milliseconds": [round(1e3 * statistics.median(times), 1) for times in zip(*rounds, strict=True)],
        "ratio": round(statistics.median(long / short for short, long in rounds), 2),
    }


def measure(folder: Path) -> dict[str, Sampling]:
    return {name: _sampling(folder, *case) for name, case in CASES.items()}
