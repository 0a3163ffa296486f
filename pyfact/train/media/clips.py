"""Evenly spaced frames from a video, an animation, a folder of frames or a single image."""

from collections.abc import Iterator
from itertools import accumulate
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor

from .folders import images_in, is_image
from .images import open_image, opened, shown
from .preprocessing import Preprocessing
from .references import Media
from .sampling import evenly, evenly_in_time
from .videos import video_frames

_ANIMATED = ("GIF", "PNG", "WEBP", "AVIF")  # the further pictures of a JPEG, TIFF or HEIC are previews and pages
_UNSTATED_MILLISECONDS = 100


def _animation_frames(file: Path, count: int) -> Iterator[Image.Image]:
    with opened(file) as image:
        if image.format not in _ANIMATED or not getattr(image, "is_animated", False):
            yield shown(image)
            return
        first = int(image.info.get("default_image", False))  # what a PNG shows where it cannot be animated
        durations = []
        for index in range(first, image.n_frames):  # type: ignore[attr-defined]
            image.seek(index)
            image.load()
            durations.append(image.info.get("duration") or _UNSTATED_MILLISECONDS)
    *starts, end = accumulate(durations, initial=0)
    with opened(file) as image:
        for index in evenly_in_time(starts, end, count):
            image.seek(first + index)
            yield shown(image)


def read_frames(media: Media, count: int, preprocess: Preprocessing) -> Tensor:
    """[frames, 3, H, W], prepared and not yet normalised. Each frame is shrunk before the next is decoded."""
    if isinstance(media, Path) and is_image(media):
        frames = list(map(preprocess.prepare, _animation_frames(media, count)))
    elif isinstance(media, Path) and not media.is_dir():
        frames = video_frames(media, count, preprocess.prepare)
    else:
        pictures = media if isinstance(media, tuple) else images_in(media) if isinstance(media, Path) else [media]
        frames = [preprocess.prepare(open_image(pictures[index])) for index in evenly(len(pictures), count)]
    if not frames:
        raise ValueError(f"{media} has no frames")
    return torch.stack(frames)


def read_image(media: Media, preprocess: Preprocessing) -> Tensor:
    """[3, H, W], prepared and not yet normalised."""
    assert not isinstance(media, tuple)
    return preprocess.prepare(open_image(media))
