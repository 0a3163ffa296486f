"""Fashion-MNIST, and a log of finished runs from which an experiment resumes."""

import gzip
import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from benchmarks.machine import describe
from pyfact.train.finetune import write_json

DEBIAN_FOLDER = Path("/usr/share/datasets/fashion-mnist")
CLASSES = ["shirt", "pants", "sweater", "dress", "coat", "sandal", "blouse", "sneaker", "bag", "boot"]


def fashion_mnist(folder: Path, split: str, count: int) -> list[tuple[Image.Image, str]]:
    """The first images of "train" or "t10k". The data is Zalando Research's, under the MIT licence."""
    files = [folder / f"{split}-{kind}-ubyte.gz" for kind in ("images-idx3", "labels-idx1")]
    if not all(file.is_file() for file in files):
        raise SystemExit(
            f"{files[0]} or its labels are missing: install Debian's dataset-fashion-mnist, or pass --data"
        )
    images = np.frombuffer(gzip.decompress(files[0].read_bytes()), np.uint8, offset=16).reshape(-1, 28, 28)
    labels = np.frombuffer(gzip.decompress(files[1].read_bytes()), np.uint8, offset=8)
    return [(Image.fromarray(image), CLASSES[label]) for image, label in zip(images[:count], labels, strict=False)]


class RunLog:
    def __init__(self, file: Path, protocol: dict[str, Any]) -> None:
        self.file = file
        self.content = (
            json.loads(file.read_bytes()) if file.exists() else {**describe(), "protocol": protocol, "runs": {}}
        )
        if self.content["protocol"] != protocol:
            raise SystemExit(f"{file} holds runs of another protocol; pass another --out")

    def run(self, name: str, measure: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        if name not in self.content["runs"]:
            start = time.process_time()
            self.content["runs"][name] = measure() | {"cpu_seconds": round(time.process_time() - start)}
            write_json(self.file, self.content)
            print(name, self.content["runs"][name], flush=True)
        return self.content["runs"][name]
