"""What `--data` names: scikit-learn's digits, a folder of class folders, a VTAB-1K task, or a table."""

from dataclasses import replace
from pathlib import Path

from PIL import Image

from ..media.folders import images_in, is_image, is_visible
from ..notes import excerpt, note, some
from .examples import CLASSES, MULTI_LABEL, SPLIT_NAMES, Example, Splits
from .tables import is_table, read_table
from .text_files import TextFile, composed

_VTAB_PAIRS = (("train800val200", "test"), ("train800", "val200"), ("train800", "test"))


def digits() -> Splits[Example]:
    from sklearn.datasets import load_digits

    data = load_digits()
    images = (Image.fromarray((pixels * 255 / 16).round().astype("uint8")) for pixels in data.images)
    return Splits(CLASSES, "digits", list(map(Example, images, map(str, data.target)))).divided()


def read_list(path: Path) -> list[Example]:
    """Lines of `path label`. A path may hold spaces; a label is a whole number."""
    file, examples = TextFile(path), []
    for number, line in enumerate(map(str.strip, file.lines), 1):
        if not line or line.startswith("#"):
            continue
        *name, label = line.rsplit(None, 1)
        if not (name and label.isdecimal()):
            raise ValueError(f"{file.place(number)}: expected a path and a whole-number label, got {excerpt(line)}")
        picture = file.locate(file.checked(name[0].strip('"'), number))
        examples.append(Example(picture, str(int(label)), file.place(number)))
    if not examples:
        raise ValueError(f"{path} lists no images")
    return examples


def vtab_lists(folder: Path, train: str, test: str) -> Splits[Example]:
    lists = [read_list(folder / f"{name}.txt") for name in (train, test)]
    return Splits(CLASSES, str(folder), train=lists[0], test=lists[1], numbered=True)


def _subfolders(folder: Path) -> list[Path]:
    return sorted(entry for entry in folder.iterdir() if entry.is_dir() and is_visible(entry))


def _class_folders(folder: Path) -> list[Example]:
    if loose := sorted(entry.name for entry in folder.iterdir() if is_visible(entry) and is_image(entry)):
        note(f"{folder}: passed over images that are in no class folder: {some(loose)}")
    found = {entry.name: images_in(entry) for entry in _subfolders(folder)}
    if empty := [name for name, files in found.items() if not files]:
        note(f"{folder}: passed over folders without images: {some(empty)}")
    return [Example(file, composed(name)) for name, files in found.items() for file in files]


def _read_folder(folder: Path) -> Splits[Example]:
    for train_list, test_list in _VTAB_PAIRS:
        if all((folder / f"{name}.txt").is_file() for name in (train_list, test_list)):
            return vtab_lists(folder, train_list, test_list)
    data: Splits[Example] = Splits(CLASSES, str(folder))
    splits = {entry: SPLIT_NAMES.get(entry.name.lower()) for entry in _subfolders(folder)}
    # A class may be called "train" too: a split is one that holds several classes itself, or has only splits beside it.
    several = any(split == "train" and len(_subfolders(entry)) > 1 for entry, split in splits.items())
    if not (several or (all(splits.values()) and any(map(_subfolders, splits)))):
        data.train = _class_folders(folder)
    else:
        if others := [entry.name for entry, split in splits.items() if not split]:
            note(f"{folder}: passed over folders that are not train, val or test: {some(others)}")
        for entry, split in splits.items():
            if split:
                getattr(data, split).extend(_class_folders(entry))
    if not data.all:
        raise ValueError(f"{folder} has no images in class folders; give a folder with one sub-folder per class")
    return data


def read_source(source: str) -> Splits:
    path = Path(source).expanduser()
    if source == "digits":
        return digits()
    if is_table(path):
        return read_table(path)
    if not path.is_dir():
        raise FileNotFoundError(
            f"the data must be 'digits', a folder, or a .csv, .tsv or .jsonl file; there is no folder {path}"
        )
    return _read_folder(path)


def read_for_scoring(source: str, kind: str) -> Splits:
    data = read_source(source)
    if data.kind != kind and (data.kind, kind) != (CLASSES, MULTI_LABEL):
        raise ValueError(f"{source} is data for {data.kind}, and this task is {kind}")
    if data.held_out and len(data.held_out) < len(data.all):
        split = "test" if data.test else "val"
        note(f"{source}: only its {split} split is scored, {len(data.held_out):,} of {len(data.all):,} examples")
    return data


def read_for_training(source: str, eval_source: str | None) -> Splits:
    data = read_source(source)
    return (
        data if eval_source is None else replace(data, test=read_for_scoring(eval_source, data.kind).for_scoring().test)
    )
