"""Evenly spaced frames from a video file, a folder of frames or a single image."""

from collections.abc import Sequence
from pathlib import Path

import av
import torch
from PIL import Image
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from .images import EXTENSIONS, Picture, Preprocess, images_in

Media = Path | tuple[Picture, ...]


def evenly(total: int, count: int) -> list[int]:
    """The middle of each of `count` equal stretches; every index if there are fewer."""
    count = min(count, total)
    return [(2 * i + 1) * total // (2 * count) for i in range(count)]


def _decode(file: Path, count: int, preprocess: Preprocess) -> list[Image.Image]:
    """Packets are counted first, since headers often lie. Only the chosen frames are kept, already shrunk."""
    with file.open("rb") as source, av.open(source, "r") as container:
        if not container.streams.video:
            raise ValueError("it has no video stream")
        packets = container.demux(container.streams.video[0])
        wanted = set(evenly(sum(packet.size > 0 and not packet.is_discard for packet in packets), count))
    frames = []
    with file.open("rb") as source, av.open(source, "r") as container:
        for index, frame in enumerate(container.decode(video=0)):
            if index in wanted:
                frames.append(preprocess.resize(frame.to_image().rotate(frame.rotation, expand=True)))
                if len(frames) == len(wanted):
                    break
    return frames


def read_frames(media: Media, count: int, preprocess: Preprocess) -> list[Image.Image]:
    if isinstance(media, Path) and not media.is_dir() and media.suffix.lower() not in EXTENSIONS - {".gif"}:
        try:
            frames = _decode(media, count, preprocess)
        except (av.FFmpegError, OSError, ValueError) as error:
            raise ValueError(f"cannot read the video {media}: {error}") from error
    else:
        pictures = media if isinstance(media, tuple) else images_in(media) if media.is_dir() else [media]
        frames = [preprocess.resize(pictures[index]) for index in evenly(len(pictures), count)]
    if not frames:
        raise ValueError(f"{media} has no frames")
    return frames


def stack_clips(clips: Sequence[Sequence[Image.Image]], preprocess: Preprocess) -> tuple[Tensor, Tensor]:
    """[batch, frames, 3, H, W], and the mask of real frames."""
    pixels = pad_sequence([torch.stack([preprocess(frame) for frame in clip]) for clip in clips], batch_first=True)
    return pixels, torch.arange(pixels.shape[1]) < torch.tensor([len(clip) for clip in clips])[:, None]
