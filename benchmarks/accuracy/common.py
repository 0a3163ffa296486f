"""Fashion-MNIST, a classifier's training, and a log of finished runs from which an experiment resumes."""

import argparse
import gzip
import json
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Self

import numpy as np
from PIL import Image

import pyfact
from benchmarks.machine import RESULTS, Machine, describe
from pyfact.train.data.examples import CLASSES as CLASSIFICATION
from pyfact.train.data.examples import Example, Splits
from pyfact.train.run.loop import fit
from pyfact.train.run.run_folder import write_json
from pyfact.train.settings import Settings
from pyfact.train.tasks.classification import Classification
from pyfact.train.tasks.runner import make_accelerator

DEBIAN_FOLDER = Path("/usr/share/datasets/fashion-mnist")
CLASSES = ["shirt", "pants", "sweater", "dress", "coat", "sandal", "blouse", "sneaker", "bag", "boot"]
SMALL_PICTURES = {"image-size": 42, "epochs": 3, "train-images": 1000, "test-images": 2000, "seeds": 3}

Run = dict[str, float]  # its accuracy, its number of parameters, and whatever else the experiment notes


class Runs(Machine):
    protocol: Mapping[str, object]
    runs: dict[str, Run]


def fashion_mnist(folder: Path, split: str, count: int) -> list[Example]:
    """The first images of "train" or "t10k". The data is Zalando Research's, under the MIT licence."""
    files = [folder / f"{split}-{kind}-ubyte.gz" for kind in ("images-idx3", "labels-idx1")]
    if not all(file.is_file() for file in files):
        raise SystemExit(
            f"{files[0]} or its labels are missing: install Debian's dataset-fashion-mnist, or pass --data"
        )
    images = np.frombuffer(gzip.decompress(files[0].read_bytes()), np.uint8, offset=16).reshape(-1, 28, 28)
    labels = np.frombuffer(gzip.decompress(files[1].read_bytes()), np.uint8, offset=8)
    return [
        Example(Image.fromarray(image), CLASSES[label]) for image, label in zip(images[:count], labels, strict=False)
    ]


def labelled(train: list[Example], test: list[Example]) -> Splits[Example]:
    return Splits(CLASSIFICATION, "Fashion-MNIST", train, test=test)


def train_classifier(settings: Settings, data: Splits[Example]) -> tuple[Classification, Run]:
    """As `finetune` does, without its files. The last epoch is scored, in the precision that it trained in."""
    settings = Classification.completed(settings)
    task = Classification(settings, data)
    pyfact.apply(task.model, task.adapter_config())
    last = fit(make_accelerator(), task, settings, scored_epochs=[settings.epochs], quiet=True)[-1]
    return task, {"accuracy": last["accuracy"], "loss": last["loss"]}


def trial(settings: Settings, data: Splits[Example]) -> Run:
    """In a search, a run that diverges scores nothing."""
    try:
        return train_classifier(settings, data)[1]
    except FloatingPointError:
        return {"accuracy": 0.0}


def make_parser(
    description: str | None, results: str, model: str, sizes: Mapping[str, int], data: str | None = None
) -> argparse.ArgumentParser:
    """`data` describes the folder that must be given; without it the data is Fashion-MNIST."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    if data is None:
        parser.add_argument("--data", type=Path, default=DEBIAN_FOLDER, help="a folder with the four idx.gz files")
    else:
        parser.add_argument("data", type=Path, help=data)
    parser.add_argument("--only", default="", help="a regular expression for the names of the runs to make")
    parser.add_argument("--out", type=Path, default=RESULTS / results, help="holds the finished runs")
    parser.add_argument("--model", default=model, help="a Hub id or a folder")
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=name.replace("-", " "))
    return parser


class RunLog:
    """The file is read afresh at each step, so that several processes can fill it with different runs."""

    def __init__(self, file: Path, protocol: Mapping[str, object]) -> None:
        self.file, self.protocol = file, protocol
        self.read()

    @classmethod
    def for_options(cls, options: argparse.Namespace) -> Self:
        """Folders are no part of the protocol."""
        values = {name: value for name, value in vars(options).items() if isinstance(value, int | str)}
        return cls(options.out, {name: value for name, value in values.items() if name != "only"})

    def read(self) -> Runs:
        if not self.file.exists():
            return {**describe(), "protocol": self.protocol, "runs": {}}
        content = json.loads(self.file.read_bytes())
        if content["protocol"] != self.protocol:
            raise SystemExit(f"{self.file} holds runs of another protocol; pass another --out")
        return content

    def run(self, name: str, measure: Callable[[], Run]) -> Run:
        if finished := self.read()["runs"].get(name):
            return finished
        start = time.process_time()
        result = measure() | {"cpu_seconds": round(time.process_time() - start)}
        content = self.read()
        content["runs"][name] = result
        write_json(self.file, content)
        print(name, result, flush=True)
        return result
