"""Photos, videos and backbones on disk, made from scikit-learn's sample photo and from random weights."""

import functools
from collections.abc import Iterable
from pathlib import Path

import av
import transformers as hf
from PIL import Image
from sklearn.datasets import load_sample_image

RATE, PERIOD = 30, 157  # frames a second, and until the camera is back
SPECIAL_TOKENS = ["[PAD]", "[DEC]", "[SEP]", "[CLS]", "[UNK]", "[MASK]"]


@functools.cache
def _photo() -> Image.Image:
    return Image.fromarray(load_sample_image("china.jpg"))


def view(step: int, size: tuple[int, int]) -> Image.Image:
    """From a camera that pans back and forth."""
    left, top = 2 * abs(step % PERIOD - PERIOD // 2), abs(step % PERIOD - PERIOD // 2)
    return _photo().resize(size, Image.Resampling.BILINEAR, (left, top, left + 480, top + 300))


def write_video(file: Path, steps: Iterable[int], size: tuple[int, int], codec: str, key_interval: int) -> Path:
    options = {"g": str(key_interval), "preset": "veryfast", "sc_threshold": "0"}
    frame_at = functools.cache(lambda step: av.VideoFrame.from_image(view(step, size)).reformat(format="yuv420p"))
    with av.open(str(file), "w") as container:
        stream = container.add_stream(codec, rate=RATE, options=options, width=size[0], height=size[1])
        for index, step in enumerate(steps):
            frame = frame_at(step % PERIOD)
            frame.pts = index
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return file


def save_dinov2_small(folder: Path) -> Path:
    config = hf.Dinov2Config(hidden_size=384, num_attention_heads=6, image_size=518)
    hf.Dinov2Model(config).save_pretrained(folder)
    hf.ViTImageProcessor().save_pretrained(folder)
    return folder


def save_blip(folder: Path, config: hf.BlipConfig, words: Iterable[str]) -> Path:
    vocabulary = {word: index for index, word in enumerate([*SPECIAL_TOKENS, *words])}
    config.text_config.update({"pad_token_id": 0, "bos_token_id": 1, "sep_token_id": 2})
    config.vision_config.initializer_range = 0.02
    hf.BlipForQuestionAnswering(config).save_pretrained(folder)
    hf.BertTokenizer(vocab=vocabulary).save_pretrained(folder)
    hf.BlipImageProcessor().save_pretrained(folder)
    return folder
