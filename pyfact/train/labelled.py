"""Labelled images: scikit-learn's digits, folders of class folders, and VTAB-1K lists."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from PIL import Image

from .images import Picture, images_in, is_visible, natural_order
from .text_files import composed, locate, read_text

HELD_OUT = 0.2

Example = tuple[Picture, str]


@dataclass
class Labelled:
    train: list[Example]
    test: list[Example]
    classes: list[str]


def _labelled(train: list[Example], test: list[Example], source: object) -> Labelled:
    classes = sorted({label for _, label in train}, key=natural_order)
    if len(classes) < 2:
        raise ValueError(
            f"{source} has images of {len(classes)} class(es); give a folder with one sub-folder per class"
        )
    if not test:
        raise ValueError(f"{source} has no images to evaluate on")
    return Labelled(train, test, classes)


def hold_out(examples: Sequence[Example]) -> tuple[list[Example], list[Example]]:
    """A fifth of each class, the same for every seed."""
    by_class: dict[str, list[Example]] = {}
    for example in examples:
        by_class.setdefault(example[1], []).append(example)
    train, test = [], []
    for group in by_class.values():
        random.Random(0).shuffle(group)
        count = max(1, round(HELD_OUT * len(group))) if len(group) > 1 else 0
        train += group[count:]
        test += group[:count]
    return train, test


def digits() -> Labelled:
    from sklearn.datasets import load_digits

    data = load_digits()
    images = (Image.fromarray((pixels * 255 / 16).round().astype("uint8")) for pixels in data.images)
    return _labelled(*hold_out(list(zip(images, map(str, data.target), strict=True))), "digits")


def _class_folders(folder: Path) -> list[Example]:
    classes = sorted(entry for entry in folder.iterdir() if entry.is_dir() and is_visible(entry))
    return [(file, composed(entry.name)) for entry in classes for file in images_in(entry)]


def read_list(file: Path) -> list[Example]:
    """Lines of `path label`. A path may hold spaces; a label is a whole number."""
    examples: list[Example] = []
    for number, line in enumerate(read_text(file).split("\n"), 1):
        if not line.strip() or line.lstrip().startswith("#"):
            continue
        *name, label = line.strip().rsplit(None, 1)
        if not (name and label.isdecimal()):
            raise ValueError(
                f"{file}, line {number}: expected a path and a whole-number label, got {line.strip()[:200]!r}"
            )
        examples.append((locate(name[0].strip('"'), file, number), str(int(label))))
    return examples


def vtab_lists(folder: Path, train: str, test: str) -> Labelled:
    """A task may lack a class among its training images, so the classes are those of both lists."""
    data = _labelled(read_list(folder / f"{train}.txt"), read_list(folder / f"{test}.txt"), folder)
    data.classes = sorted({label for _, label in data.train + data.test}, key=natural_order)
    return data


def load_labelled(source: str, eval_source: str | None = None) -> Labelled:
    if source == "digits" and eval_source is None:
        return digits()
    folder = Path(source).expanduser()
    if not folder.is_dir():
        raise FileNotFoundError(
            f"the data must be 'digits', a folder, or a .csv or .jsonl file; there is no folder {folder}"
        )
    for train_list, test_list in (("train800val200", "test"), ("train800", "val200"), ("train800", "test")):
        if eval_source is None and all((folder / f"{name}.txt").is_file() for name in (train_list, test_list)):
            return vtab_lists(folder, train_list, test_list)
    splits = {entry.name.lower(): entry for entry in folder.iterdir() if entry.is_dir()}
    # A class may be called "train" too: a split is one that holds several classes itself.
    train = _class_folders(splits["train"]) if "train" in splits else []
    train = train if len({label for _, label in train}) > 1 else []
    names = [name for name in ("test", "val", "valid", "validation") if train and name in splits]
    tests = (
        [_class_folders(Path(eval_source).expanduser())] if eval_source else [_class_folders(splits[n]) for n in names]
    )
    train = train or _class_folders(folder)
    if not tests:
        return _labelled(*hold_out(train), folder)
    data = _labelled(train, next((test for test in tests if test), []), folder)
    if unknown := sorted({label for _, label in data.test} - set(data.classes)):
        raise ValueError(f"the evaluation images have classes that the training images lack: {', '.join(unknown)}")
    return data
