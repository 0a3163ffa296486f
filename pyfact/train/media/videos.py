"""Frames of a video file, evenly spaced in time and turned as a player shows them."""

import math
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain, dropwhile, groupby, islice, pairwise
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np
from av.container import InputContainer
from av.stream import Disposition
from PIL import Image, ImageOps
from torch import Tensor

from .images import rgb
from .sampling import evenly, evenly_in_time, moments

_COVERS = Disposition.attached_pic | Disposition.timed_thumbnails | Disposition.still_image
_INDEXED = ("mov", "matroska")  # MP4 and WebM among them: these list their key frames, with true times
_TIMED = ("mpegts", "flv")  # these have true times, and no list

Prepare = Callable[[Image.Image], Tensor]


class _Plan(NamedTuple):
    times: list[int]  # of the wanted frames
    places: set[int]  # of the packets from the key frame before each up to its own


def _picture(frame: av.VideoFrame) -> Image.Image:
    transparent = any(component.is_alpha for component in frame.format.components)
    picture = rgb(Image.fromarray(frame.to_ndarray(format="rgba"))) if transparent else frame.to_image()
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is not None and np.linalg.det(np.frombuffer(bytes(matrix), np.int32).reshape(3, 3)[:2, :2]) < 0:
        return ImageOps.mirror(picture.rotate(180 - frame.rotation, expand=True))
    return picture.rotate(frame.rotation, expand=True)


def _main_stream(container: InputContainer) -> int:
    """FFmpeg's choice, unless that is a single picture: not every cover is marked as one."""
    streams = [stream for stream in container.streams.video if not stream.disposition & _COVERS]
    if not streams:
        raise ValueError("it has no video stream")
    best, packets = container.streams.best("video"), Counter[int]()
    streams.sort(key=lambda stream: stream is not best)
    for packet in container.demux(streams) if streams[1:] else ():
        packets[packet.stream.index] += bool(packet.size)
        if packets[streams[0].index] > 1:
            break
    return max(streams, key=lambda stream: packets[stream.index] > 1).index


class _Video:
    """One stream of an open file."""

    def __init__(self, container: InputContainer, index: int) -> None:
        self.container = container
        self.stream = next(stream for stream in container.streams.video if stream.index == index)
        self.moment = -math.inf  # the earliest whose frame is still wanted

    def packets(self) -> Iterator[av.Packet]:
        """From the next key frame on: what comes before it cannot be decoded."""
        return dropwhile(lambda packet: not packet.is_keyframe, self.container.demux(self.stream))

    def frames(self) -> Iterator[av.VideoFrame]:
        latest = -math.inf  # of the frames so far that start by the moment
        for packet in self.packets():
            # A frame that is replaced before the moment is only needed if others are predicted from it.
            start = math.inf if packet.pts is None else packet.pts
            self.stream.codec_context.skip_frame = "NONREF" if start < latest else "DEFAULT"
            latest = max(latest, start) if start <= self.moment else latest
            try:
                yield from packet.decode()
            except av.InvalidDataError:
                if not packet.is_corrupt:  # the half packet that ends an interrupted recording
                    raise

    def _is_indexed(self) -> bool:
        """AVI lists its key frames too, but has no times for frames that are stored out of order."""
        name = self.container.format.name
        return name.startswith(_INDEXED) or (name == "avi" and not self.stream.codec_context.has_b_frames)

    def _end(self) -> int | None:
        """From the last packets, since headers often lie."""
        self.container.seek(2**53, stream=self.stream)
        last = [packet for packet in self.container.demux(self.stream) if packet.size and not packet.is_discard]
        return max((packet.pts + (packet.duration or 0) for packet in last if packet.pts is not None), default=None)

    def _key_frame_before(self, time: float) -> int:
        return self.stream.index_entries.search_timestamp(int(time))

    def _frames_from(self, moment: float) -> Iterator[av.VideoFrame]:
        self.container.seek(int(moment), stream=self.stream)
        frames = self.frames()
        key = next(frames, None)
        if key is not None and (key.pts or 0) <= moment:
            return chain([key], frames)
        # In an open group of pictures, the frames just before a key frame need the group before it too.
        self.container.seek(self.stream.index_entries[self._key_frame_before(moment)].timestamp - 1, stream=self.stream)
        return self.frames()

    def by_seeking(self, count: int, prepare: Prepare) -> list[Tensor] | None:
        """Decodes only from the key frame before each moment. None if the file's index does not lead there."""
        rate, unit = self.stream.guessed_rate, self.stream.time_base
        if not (self._is_indexed() and rate and unit):
            return None
        first = [frame.pts for frame in islice(self.frames(), count + 1)]
        if len(first) <= count or first[0] is None or (end := self._end()) is None or end <= first[0]:
            return None
        chosen, frames, showing, coming = [], self.frames(), None, None
        for moment in moments(first[0], end, float(1 / (rate * unit)), count):
            self.moment = moment
            if showing is None or self._key_frame_before(moment) > self._key_frame_before(showing.pts or 0):
                frames = self._frames_from(moment)
                showing, coming = None, next(frames, None)
            while coming is not None and coming.pts is not None and coming.pts <= moment:
                showing, coming = coming, next(frames, None)
            if showing is None or (coming is not None and coming.pts is None):
                return None
            chosen.append(prepare(_picture(showing)))
        return chosen

    def plan(self, count: int) -> _Plan | None:
        """From the packets' times, without decoding. None if they start anew, as in joined recordings."""
        if self.container.format.name not in _TIMED:
            return None
        packets = [(packet.pts, packet.is_keyframe, packet.duration) for packet in self.packets() if packet.size]
        place_of = {time: place for place, (time, *_) in enumerate(packets) if time is not None}
        keys = [time for time, place in place_of.items() if packets[place][1]]
        if len(place_of) < len(packets) or not keys or keys != sorted(keys):
            return None
        starts = sorted(time for time in place_of if time >= keys[0])
        if len(starts) <= count:
            return None
        end = starts[-1] + (packets[place_of[starts[-1]]][2] or starts[-1] - starts[-2])
        times = [starts[index] for index in evenly_in_time(starts, end, count)]
        stretches = (range(place_of[keys[bisect_right(keys, time) - 1]], place_of[time] + 1) for time in times)
        return _Plan(times, set(chain.from_iterable(stretches)))

    def by_plan(self, plan: _Plan, prepare: Prepare) -> list[Tensor] | None:
        decoder, chosen = self.stream.codec_context, dict[int | None, Tensor]()
        numbered = enumerate(islice((packet for packet in self.packets() if packet.size), max(plan.places) + 1))
        for is_needed, stretch in groupby(numbered, lambda pair: pair[0] in plan.places):
            if is_needed:
                frames = chain.from_iterable(map(decoder.decode, chain((packet for _, packet in stretch), [None])))
                chosen |= {frame.pts: prepare(_picture(frame)) for frame in frames if frame.pts in plan.times}
                decoder.flush_buffers()
        return [chosen[time] for time in plan.times] if chosen.keys() == set(plan.times) else None

    def indices(self, count: int) -> list[int]:
        """Decodes everything, to learn which frames there are. Without usable times they are spaced by number."""
        timing = [(frame.pts, frame.duration) for frame in self.frames()]
        starts = [start for start, _ in timing if start is not None]
        if len(starts) < max(2, len(timing)) or any(later <= earlier for earlier, later in pairwise(starts)):
            return evenly(len(timing), count)
        return evenly_in_time(starts, starts[-1] + (timing[-1][1] or starts[-1] - starts[-2]), count)

    def at(self, indices: list[int], prepare: Prepare) -> list[Tensor]:
        frames = islice(self.frames(), max(indices, default=-1) + 1)
        chosen = {index: prepare(_picture(frame)) for index, frame in enumerate(frames) if index in indices}
        return [chosen[index] for index in indices]


@contextmanager
def _opened(file: Path) -> Iterator[InputContainer]:
    with file.open("rb") as source, av.open(source, "r", metadata_errors="replace") as container:
        yield container


def video_frames(file: Path, count: int, prepare: Prepare) -> list[Tensor]:
    try:
        with _opened(file) as container:
            main = _main_stream(container)
        with _opened(file) as container, suppress(av.FFmpegError, OSError, IndexError):  # a true fault recurs below
            video = _Video(container, main)
            if frames := video.by_seeking(count, prepare):
                return frames
            if plan := video.plan(count):
                with _opened(file) as again:
                    if frames := _Video(again, main).by_plan(plan, prepare):
                        return frames
        with _opened(file) as counted, _opened(file) as container:
            return _Video(container, main).at(_Video(counted, main).indices(count), prepare)
    except (av.FFmpegError, OSError, ValueError) as error:
        raise ValueError(f"cannot read the video {file}: {error}") from error
