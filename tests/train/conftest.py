"""Tiny models on disk, and data that they can learn."""

import sys

import av
import numpy as np
import pytest
import transformers as hf
from accelerate.state import AcceleratorState
from PIL import Image

from pyfact.__main__ import main
from tests import zoo

COLOURS = {"red": (220, 30, 30), "green": (30, 200, 40), "blue": (20, 40, 230)}
WORDS = ["[PAD]", "[DEC]", "[SEP]", "[CLS]", "[UNK]", "[MASK]", "what", "colour", "a", "square", "?", *COLOURS]


def swatch(colour, seed=0):
    noise = np.random.default_rng(seed).integers(-20, 20, (20, 24, 3))
    return Image.fromarray((np.array(COLOURS[colour]) + noise).clip(0, 255).astype("uint8"))


def write_video(file, images):
    with av.open(str(file), "w") as container:
        stream = container.add_stream("mpeg4", rate=10)
        stream.width, stream.height = images[0].size
        for image in images:
            container.mux(stream.encode(av.VideoFrame.from_image(image)))
        container.mux(stream.encode())


@pytest.fixture(autouse=True)
def _fresh_accelerator():
    """accelerate keeps the first run's precision for the whole process."""
    AcceleratorState._reset_state(reset_partial_state=True)


@pytest.fixture(scope="session")
def vit(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vit")
    zoo.build("vit").save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def blip(tmp_path_factory):
    folder = tmp_path_factory.mktemp("blip")
    zoo.build("blip_vqa").save_pretrained(folder)
    hf.BertTokenizer(vocab={word: index for index, word in enumerate(WORDS)}).save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def colours(tmp_path_factory):
    """Eleven images of each of three classes: 27 to train on, which no batch here divides."""
    folder = tmp_path_factory.mktemp("colours")
    for colour in COLOURS:
        (folder / colour).mkdir()
        for index in range(11):
            swatch(colour, index).save(folder / colour / f"{index}.png")
    return folder


@pytest.fixture
def command(monkeypatch, capsys):
    """Runs `pyfact` in this process and returns what it printed. A failure raises SystemExit with its message."""

    def run(*args):
        monkeypatch.setattr(sys, "argv", ["pyfact", *map(str, args)])
        try:
            main()
        except SystemExit as stop:
            if stop.code:
                raise
        return capsys.readouterr().out

    return run
