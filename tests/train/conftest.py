"""Tiny models on disk, and data that they can learn."""

import gc
import json
import sys
from fractions import Fraction

import av
import numpy as np
import pytest
import timm
import transformers as hf
from PIL import Image

from pyfact.__main__ import main
from pyfact.train.commands import finetune as finetuning
from pyfact.train.data.digests import Digests, TrainedOn
from pyfact.train.data.holdout import Holdout
from pyfact.train.data.sources import read_source
from pyfact.train.tasks import COLUMNS
from tests import words, zoo

COLOURS = {"red": (220, 30, 30), "green": (30, 200, 40), "blue": (20, 40, 230)}
WORDS = ["[PAD]", "[DEC]", "[SEP]", "[CLS]", "[UNK]", "[MASK]", "what", "colour", "a", "square", "?", *COLOURS]


def swatch(colour, seed=0):
    noise = np.random.default_rng(seed).integers(-20, 20, (20, 24, 3))
    return Image.fromarray((np.array(COLOURS[colour]) + noise).clip(0, 255).astype("uint8"))


def scene(seed=0):
    """A blocky picture that no flip, turn or crop leaves the same."""
    blocks = np.random.default_rng(seed).integers(0, 256, (4, 6, 3), dtype=np.uint8)
    return Image.fromarray(blocks).resize((48, 32), Image.Resampling.NEAREST)


def save(file, image=None, **options):
    file.parent.mkdir(parents=True, exist_ok=True)
    (image or swatch("red")).save(file, **options)
    return file


def write_video(file, images, codec="mpeg4", rate=10, ticks=None, prepare=None, **options):
    with av.open(str(file), "w") as container:
        stream = container.add_stream(codec, rate=rate, options=options)
        stream.width, stream.height = images[0].size
        stream.pix_fmt = "rgb24" if codec == "png" else "yuv420p"
        if prepare:
            prepare(container, stream)
        for tick, image in zip(ticks or range(len(images)), images, strict=True):
            frame = av.VideoFrame.from_image(image)
            frame.pts, frame.time_base = tick, 1 / Fraction(rate)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return file


def metrics_of(folder):
    return json.loads((folder / "metrics.json").read_bytes())


def write_table(file, header, rows):
    file.write_text("\n".join([header, *(",".join(map(str, row)) for row in rows)]) + "\n", "utf-8")
    return file


def chat_tokenizer():
    """w40 to w42 stand for the roles, and w0 for the line break after a message."""
    tokenizer = words.tokenizer()
    tokenizer.add_tokens(["<end>"], special_tokens=True)
    tokenizer.chat_template = (
        "<s> {% for m in messages %}{{ {'user': 'w40', 'assistant': 'w41', 'system': 'w42'}[m.role] }} "
        "{{ m.content }} <end> w0 {% endfor %}{% if add_generation_prompt %}w41{% endif %}"
    )
    return tokenizer


def read(source):
    return read_source(str(source), COLUMNS)


def divided(data):
    return Holdout(Digests(data.all), TrainedOn()).divided(data)


def run_pyfact(*args):
    """A failure raises SystemExit with its message."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", ["pyfact", *map(str, args)])
        try:
            main()
        except SystemExit as stop:
            if stop.code:
                raise


@pytest.fixture(autouse=True)
def _quick_runs(monkeypatch):
    """Drawing and collecting garbage would be most of a tiny run's time. The shared `run` does both."""
    monkeypatch.setattr(finetuning, "plot_curves", lambda *_: None)
    monkeypatch.setattr(finetuning, "plot_confusion", lambda *_: None)
    monkeypatch.setattr(gc, "collect", lambda *_: 0)


@pytest.fixture(scope="session")
def vit(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vit")
    zoo.build("vit").save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def timm_vit(tmp_path_factory):
    """In the layout of timm's repositories on the Hub."""
    folder, sizes = tmp_path_factory.mktemp("timm"), {"img_size": 16, "patch_size": 8, "embed_dim": 24, "depth": 2}
    card = {"input_size": (3, 16, 16), "mean": (0.4,) * 3, "std": (0.2,) * 3, "crop_pct": 0.8}
    model = timm.create_model("vit_tiny_patch16_224", num_classes=3, pretrained_cfg_overlay=card, **sizes)
    timm.models._hub.save_for_hf(zoo.redraw(model), folder, model_args=sizes, safe_serialization=True)
    return folder


@pytest.fixture(scope="session")
def blip(tmp_path_factory):
    folder = tmp_path_factory.mktemp("blip")
    zoo.build("blip_vqa").save_pretrained(folder)
    hf.BertTokenizer(vocab={word: index for index, word in enumerate(WORDS)}).save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    config = hf.LlamaConfig(**zoo.SIZE | zoo.TEXT | {"vocab_size": 52})
    zoo.redraw(hf.LlamaForCausalLM(config)).save_pretrained(folder)
    chat_tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def colours(tmp_path_factory):
    """Eleven images of each of three classes. They are not compressed, so that any zlib gives the same split."""
    folder = tmp_path_factory.mktemp("colours")
    for colour in COLOURS:
        (folder / colour).mkdir()
        for index in range(11):
            swatch(colour, index).save(folder / colour / f"{index}.png", compress_level=0)
    return folder


@pytest.fixture(scope="session")
def run(vit, colours, tmp_path_factory):
    """A finished run, which tests must leave as it is."""
    folder = tmp_path_factory.mktemp("run")
    run_pyfact("finetune", "--model", vit, "--data", colours, "--epochs", 4, "--batch-size", 8, "--out", folder)
    return folder


@pytest.fixture
def command(capsys):
    """Runs `pyfact` in this process and returns what it printed. Its notes are then in `command.notes`."""

    def run(*args):
        capsys.readouterr()
        run_pyfact(*args)
        printed, run.notes = capsys.readouterr()
        return printed

    return run


@pytest.fixture
def finetune(command, vit, tmp_path):
    """A short run on the tiny ViT. Returns its last line and its metrics."""

    def run(data, *options, out=None):
        out = out or tmp_path / "run"
        usual = "--model", vit, "--epochs", 2, "--batch-size", 13, "--lr", 0.02, "--precision", "fp32"
        printed = command("finetune", "--data", data, "--out", out, *usual, *options)
        return printed.splitlines()[-1], metrics_of(out)

    return run
