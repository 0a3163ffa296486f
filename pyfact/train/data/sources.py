"""What `--data` names: scikit-learn's digits, a folder, a VTAB-1K task, or a table."""

from collections.abc import Sequence
from pathlib import Path

from PIL import Image

from ..notes import excerpt
from .examples import CLASSES, Example, Splits
from .folder_layouts import read_folder
from .shuffled import divided_by_shuffle
from .tables import Columns, is_table, read_tables
from .text_files import TextFile

_VTAB_PAIRS = (("train800val200", "test"), ("train800", "val200"), ("train800", "test"))


def digits() -> Splits[Example]:
    from sklearn.datasets import load_digits

    data = load_digits()
    images = (Image.fromarray((pixels * 255 / 16).round().astype("uint8")) for pixels in data.images)
    return divided_by_shuffle(Splits(CLASSES, "digits", list(map(Example, images, map(str, data.target)))))


def read_list(path: Path) -> list[Example]:
    """Lines of `path label`. A path may hold spaces; a label is a whole number."""
    file = TextFile(path)
    examples = []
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


def read_source(source: str, choices: Sequence[Columns]) -> Splits:
    """A table is read by the first of `choices` whose columns it fills."""
    path = Path(source).expanduser()
    if source == "digits":
        return digits()
    if is_table(path):
        return read_tables(str(path), {path: "train"}, choices)
    if not path.is_dir():
        raise FileNotFoundError(
            f"the data must be 'digits', a folder, or a table such as a .csv or .jsonl file; there is no folder {path}"
        )
    for train_list, test_list in _VTAB_PAIRS:
        if all((path / f"{name}.txt").is_file() for name in (train_list, test_list)):
            return vtab_lists(path, train_list, test_list)
    return read_folder(path, choices)
