"""Which frames a clip gives. Each test frame shows its own number, as eight bars."""

from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image, ImageOps

from pyfact.train.media import videos
from pyfact.train.media.clips import read_frames
from pyfact.train.media.preprocessing import IMAGENET, Preprocess
from tests.train.conftest import save, scene, write_video

PREPROCESS = Preprocess(16, *IMAGENET)
OPEN_GROUPS = {"codec": "libx264", "x264-params": "keyint=12:open-gop=1:scenecut=0"}


def numbered(count):
    bits = np.unpackbits(np.arange(count, dtype="uint8")[:, None, None], axis=2)
    return [Image.fromarray(40 + 160 * row).resize((64, 32), Image.Resampling.NEAREST).convert("RGB") for row in bits]


def numbers_in(file, count=4):
    return np.packbits(read_frames(file, count, PREPROCESS)[:, 0, 8, ::2].numpy() > 120, axis=1)[:, 0].tolist()


def remux(source, target, packets):
    with av.open(str(source)) as whole, av.open(str(target), "w") as copy:
        stream = copy.add_stream_from_template(whole.streams.video[0])
        for packet in [packet for packet in whole.demux() if packet.size][packets]:
            packet.stream = stream
            copy.mux(packet)
    return target


@pytest.mark.parametrize(
    "name, options",
    [
        ("clip é.mp4", OPEN_GROUPS),
        ("clip.mkv", OPEN_GROUPS | {"rate": Fraction(30000, 1001)}),
        ("clip.webm", {"codec": "libvpx", "rate": 60, "g": "20"}),
        ("clip.avi", {"bf": "2"}),
        ("clip.avi", {}),
        ("clip.avi", {"codec": "libx264"}),
        ("clip.mp4", {"codec": "libx265", "x265-params": "keyint=30:log-level=none:pools=none"}),
        ("clip.ts", OPEN_GROUPS),
        ("clip.h264", {"codec": "libx264"}),
    ],
)
@pytest.mark.parametrize("total", [16, 92])
def test_a_steady_video_gives_the_middle_of_each_stretch(name, options, total, tmp_path):
    file = write_video(tmp_path / name, numbered(total), **options)
    assert numbers_in(file) == [total * eighths // 8 for eighths in (1, 3, 5, 7)]
    assert numbers_in(file, 100) == list(range(total))


def test_a_folder_of_frames(tmp_path):
    for index, frame in enumerate(numbered(20)):
        save(tmp_path / f"frame{index}.png", frame)
    assert numbers_in(tmp_path) == [2, 7, 12, 17]


@pytest.mark.parametrize("name, options", [("a.mp4", OPEN_GROUPS), ("a.mkv", OPEN_GROUPS), ("a.avi", {})])
def test_a_long_video_is_not_decoded_whole(name, options, tmp_path, monkeypatch):
    file, decoded, frames = write_video(tmp_path / name, numbered(248), **options), [], videos._Video.frames
    monkeypatch.setattr(videos._Video, "frames", lambda video: (decoded.append(1) or frame for frame in frames(video)))
    assert numbers_in(file) == [31, 93, 155, 217] and len(decoded) < 5 * 14


@pytest.mark.parametrize("name", ["a.ts", "a.flv"])
def test_a_video_without_an_index_is_not_decoded_whole(name, tmp_path, monkeypatch):
    file, sizes, by_plan = write_video(tmp_path / name, numbered(248), **OPEN_GROUPS), [], videos._Video.by_plan
    monkeypatch.delattr(videos._Video, "frames")
    monkeypatch.setattr(videos._Video, "by_plan", lambda *args: sizes.append(len(args[1].places)) or by_plan(*args))
    assert numbers_in(file, 8) == [15, 46, 77, 108, 139, 170, 201, 232] and sizes[0] < 8 * 14


def test_recordings_that_were_joined(tmp_path):
    halves = [write_video(tmp_path / f"{at}.ts", numbered(48)[at : at + 24], "libx264") for at in (0, 24)]
    (tmp_path / "joined.ts").write_bytes(b"".join(half.read_bytes() for half in halves))
    assert numbers_in(tmp_path / "joined.ts") == [6, 18, 30, 42]


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.flv", "a.ts"])
def test_frames_are_spaced_in_time(name, tmp_path):
    file = write_video(tmp_path / name, numbered(14), "libx264", ticks=[*range(10), 10, 20, 30, 39], bf="0")
    assert numbers_in(file) == [5, 10, 11, 12]


@pytest.mark.parametrize("count", [3, 7, 20])
def test_frames_that_are_stored_out_of_order_and_last_long(count, tmp_path):
    ticks = np.cumsum([0, *np.random.default_rng(0).choice([1, 1, 9], 58), 1]).tolist()
    file = write_video(
        tmp_path / "a.mkv", numbered(60), "libx264", ticks=ticks, bf="3", b_strategy="0", sc_threshold="0"
    )
    wanted = [(2 * index + 1) * (ticks[-1] + 1) // (2 * count) for index in range(count)]
    assert numbers_in(file, count) == (np.searchsorted(ticks, wanted, "right") - 1).tolist()


@pytest.mark.parametrize("suffix, options", [("webp", {"lossless": True}), ("png", {}), ("gif", {})])
def test_animations_are_spaced_in_time(suffix, options, tmp_path):
    first, *rest = numbered(13)
    options |= {"save_all": True, "append_images": rest, "duration": [20] * 10 + [200] * 3}
    assert numbers_in(save(tmp_path / f"a.{suffix}", first, **options)) == [5, 10, 11, 12]


def test_the_still_of_an_animated_png_is_no_frame(tmp_path):
    first, *rest = numbered(4)
    assert numbers_in(save(tmp_path / "a.png", first, save_all=True, append_images=rest, default_image=True)) == [
        1,
        2,
        3,
    ]


@pytest.mark.parametrize("name", ["cut.mkv", "cut.mp4", "cut.avi", "cut.ts"])
def test_a_video_cut_between_key_frames(name, tmp_path):
    whole = write_video(tmp_path / "whole.avi", numbered(24), g="8", sc_threshold="1000000000")
    assert numbers_in(remux(whole, tmp_path / name, slice(2, None))) == [10, 14, 18, 22]


@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
@pytest.mark.parametrize("mirrored", [False, True])
def test_a_video_is_turned_and_mirrored_as_a_player_shows_it(degrees, mirrored, tmp_path):
    file = write_video(
        tmp_path / "a.mov", [scene()], "png", prepare=lambda _, stream: stream.set_display_rotation(degrees, mirrored)
    )
    turned = scene().rotate(degrees, expand=True)
    assert read_frames(file, 1, PREPROCESS)[0].equal(
        PREPROCESS.prepare(ImageOps.mirror(turned) if mirrored else turned)
    )


@pytest.mark.parametrize("name", ["a.mov", "a.mkv"])
def test_a_cover_picture_is_not_the_video(name, tmp_path):
    with av.open(str(tmp_path / name), "w") as container:
        streams = [container.add_stream(codec, rate=10, width=64, height=32) for codec in ("mjpeg", "mpeg4")]
        streams[0].pix_fmt = "yuvj420p"
        for stream, frames in zip(streams, (numbered(100)[99:], numbered(8)), strict=True):
            for frame in (*map(av.VideoFrame.from_image, frames), None):
                container.mux(stream.encode(frame))
    assert numbers_in(tmp_path / name) == [1, 3, 5, 7]


def test_a_title_that_is_not_utf_8(tmp_path):
    file = write_video(tmp_path / "a.mov", numbered(4), prepare=lambda file, _: file.metadata.update(title="cafXX"))
    file.write_bytes(file.read_bytes().replace(b"cafXX", b"caf\xe9 "))
    assert numbers_in(file) == [0, 1, 2, 3]


def test_a_broken_video_is_named(tmp_path):
    (tmp_path / "broken.mp4").write_text("not a video")
    with pytest.raises(ValueError, match="cannot read the video .*broken.mp4"):
        numbers_in(tmp_path / "broken.mp4")
