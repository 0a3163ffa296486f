import json

import numpy as np
import pytest
from PIL import Image

from pyfact.train.clips import read_frames, stack_clips
from pyfact.train.images import IMAGENET, Preprocess, open_image
from pyfact.train.labelled import digits, load_labelled
from pyfact.train.rows import load_rows, read_rows
from tests.train.conftest import swatch, write_video


def save(file, image=None, **options):
    file.parent.mkdir(parents=True, exist_ok=True)
    (image or swatch("red")).save(file, **options)
    return file


def test_digits_are_split_by_class():
    data = digits()
    assert (len(data.train), len(data.test), data.classes) == (1438, 359, list("0123456789"))
    assert not {id(image) for image, _ in data.train} & {id(image) for image, _ in data.test}


@pytest.mark.parametrize("mode", ["RGB", "L", "P", "RGBA", "LA", "I;16", "CMYK"])
def test_image_modes(mode, tmp_path):
    grey = np.arange(0, 240, 10, dtype="uint8").reshape(4, 6)
    image = Image.fromarray(grey.astype("uint16") * 257) if mode == "I;16" else Image.fromarray(grey).convert(mode)
    opened = open_image(save(tmp_path / ("a.tif" if mode == "CMYK" else "a.png"), image))
    assert np.array_equal(opened, np.stack([grey] * 3, -1))


def test_transparency_and_rotation(tmp_path):
    assert open_image(Image.new("RGBA", (1, 1), (0, 0, 0, 0))).getpixel((0, 0)) == (255, 255, 255)
    exif = Image.Exif()
    exif[0x0112] = 6
    assert open_image(save(tmp_path / "phone.jpg", exif=exif)).size == (20, 24)


@pytest.mark.parametrize("train, test", [("", None), ("train", None), ("train", "test"), ("Train", "val")])
def test_class_folders_as_people_keep_them(train, test, tmp_path):
    for split in filter(lambda name: name is not None, (train, test)):
        for label in ("cre\u0300me bru\u0302le\u0301e", "train"):
            for name in ("a b.JPG", "é.PNG", "more/c.webp"):
                save(tmp_path / split / label / name)
            for stray in ("Thumbs.db", "._a.jpg", "notes.txt"):
                (tmp_path / split / label / stray).write_text("x")
        save(tmp_path / split / ".ipynb_checkpoints" / "a.png")
        (tmp_path / split / "README.md").write_text("x")
    data = load_labelled(str(tmp_path))
    assert data.classes == ["crème brûlée", "train"]
    assert (len(data.train), len(data.test)) == ((6, 6) if test else (4, 2))


@pytest.mark.parametrize(
    "encoding, newline", [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("cp1252", "\r")]
)
def test_vtab_lists(encoding, newline, tmp_path):
    files = [save(tmp_path / "images" / name) for name in ("café 1.png", "b.png")]
    for name in ("train800val200", "test"):
        (tmp_path / f"{name}.txt").write_text("images/café 1.png 10\n\nimages\\b.png\t02 \n", encoding, newline=newline)
    data = load_labelled(str(tmp_path))
    assert data.train == data.test == [(files[0], "10"), (files[1], "2")] and data.classes == ["2", "10"]


@pytest.mark.parametrize(
    "line, message", [("a.png", "line 2: expected a path and"), ("b.png 1", "line 2: 'b.png' does not exist")]
)
def test_a_bad_list_line_is_named(line, message, tmp_path):
    save(tmp_path / "a.png")
    for name in ("train800", "val200"):
        (tmp_path / f"{name}.txt").write_text(f"a.png 0\n{line}\n")
    with pytest.raises(ValueError, match=message):
        load_labelled(str(tmp_path))


CLEAN = 'image,question,answer\na.png,"Café, or tea?",2\na.png,Is it null?,NA\n'
AS_JSON = [
    {"image": "a.png", "question": "Café, or tea?", "answer": 2},
    {"Image": "a.png", "question": "Is it null?", "answer": "NA"},
]


@pytest.mark.parametrize(
    "name, text, encoding",
    [
        ("rows.csv", CLEAN, "utf-8"),
        ("rows.CSV", CLEAN.replace("\n", "\r\n"), "utf-8-sig"),
        ("rows.csv", CLEAN, "cp1252"),
        ("rows.csv", "Questions 2024,,\n,,\n" + CLEAN + ",,\n\n", "utf-8"),
        ("rows.csv", "sep=;\n Image ;QUESTION;Answer;\na.png;Café, or tea?;2;\na.png; Is it null? ;NA;\n", "utf-8"),
        ("rows.tsv", "answer\timage\tquestion\n2\ta.png\tCafé, or tea?\nNA\ta.png\tIs it null?", "utf-16"),
        ("rows.jsonl", "\r\n\r\n".join(json.dumps(row, ensure_ascii=False) for row in AS_JSON), "utf-8-sig"),
    ],
)
def test_tables_as_spreadsheets_save_them(name, text, encoding, tmp_path):
    image = save(tmp_path / "a.png").resolve()
    (tmp_path / name).write_bytes(text.encode(encoding))
    assert [row[:3] for row in read_rows(tmp_path / name)] == [
        (image, "Café, or tea?", "2"),
        (image, "Is it null?", "NA"),
    ]


@pytest.mark.parametrize(
    "name, text, message",
    [
        ("r.csv", CLEAN + "a.png,one, two,x\n", "line 4: more cells"),
        ("r.csv", CLEAN + "a.png\n", "line 4: the question is missing"),
        ("r.csv", CLEAN + "a.png,why?,\n", "line 4: the answer is missing"),
        ("r.csv", CLEAN + 'a.png,why?,"open\na.png,who?,me\n', "line 4: a quote is never closed"),
        ("r.csv", CLEAN + "b.png,why?,so\n", "line 4: 'b.png' does not exist"),
        ("r.csv", "file,text\na.png,x\n", "no header"),
        ("r.csv", "image,caption,split\na.png,x,dev\n", "line 2: split must be"),
        ("r.csv", "image,caption\na.png,x\n", "0 rows to train on"),
        ("r.jsonl", '{"image": "a.png", "caption": "x"}\n{"image"\n', "line 2: not valid JSON"),
        ("r.jsonl", '{"image": "a.png", "caption": ["x"]}', "line 1: caption must be text"),
        ("r.jsonl", "", "has no rows"),
    ],
)
def test_a_bad_row_is_named(name, text, message, tmp_path):
    save(tmp_path / "a.png")
    (tmp_path / name).write_text(text, "utf-8")
    with pytest.raises(ValueError, match=message):
        load_rows(str(tmp_path / name))


@pytest.mark.parametrize("name", ["clip é.mp4", "clip.mkv", "frames"])
def test_frames_are_sampled_evenly(name, tmp_path):
    frames, preprocess = [Image.new("RGB", (32, 16), (10 * i,) * 3) for i in range(20)], Preprocess(8, *IMAGENET)
    if name == "frames":
        for index, frame in enumerate(frames):
            save(tmp_path / name / f"frame{index}.png", frame)
    else:
        write_video(tmp_path / name, frames)
    clip = read_frames(tmp_path / name, 4, preprocess)
    assert [round(frame.getpixel((4, 4))[0] / 10) for frame in clip] == [2, 7, 12, 17]
    pixels, mask = stack_clips([clip, read_frames(tmp_path / name, 30, preprocess)], preprocess)
    assert pixels.shape == (2, 20, 3, 8, 8) and mask.sum(1).tolist() == [4, 20]


def test_a_broken_video_is_named(tmp_path):
    (tmp_path / "broken.mp4").write_text("not a video")
    with pytest.raises(ValueError, match="cannot read the video .*broken.mp4"):
        read_frames(tmp_path / "broken.mp4", 4, Preprocess(8, *IMAGENET))
