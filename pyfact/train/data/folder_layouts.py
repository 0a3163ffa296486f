"""A folder of examples: class folders, or files beside a table, either alone or in a folder for each split."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from ..media.folders import images_in, is_image, is_visible
from ..notes import note, some
from .examples import CLASSES, MULTI_LABEL, SPLIT_NAMES, Example, Splits
from .tables import ONE_HOT_NAME, Columns, NoTask, is_table, read_tables
from .text_files import composed

_ADVICE = "give a folder with one sub-folder per class, or with a table such as metadata.csv beside the files"


def _entries(folder: Path) -> list[Path]:
    return sorted(filter(is_visible, folder.iterdir()))


def _subfolders(folder: Path) -> list[Path]:
    return [entry for entry in _entries(folder) if entry.is_dir()]


def _has_usual_name(table: Path) -> bool:
    return table.stem.lower() == "metadata" or table.name == ONE_HOT_NAME


def _tables_in(folder: Path) -> list[Path]:
    """Those that may list its examples. Beside class folders, only one of a usual name does."""
    tables = [entry for entry in _entries(folder) if is_table(entry) and entry.suffix.lower() not in (".txt", ".json")]
    usual = list(filter(_has_usual_name, tables))
    return usual if usual or len(_subfolders(folder)) > 1 else tables


def _split_folders(folder: Path) -> dict[Path, str]:
    """Each with its split. A class may be called train too, so the name alone does not make one."""
    subfolders = _subfolders(folder)
    splits = {entry: SPLIT_NAMES[entry.name.lower()] for entry in subfolders if entry.name.lower() in SPLIT_NAMES}
    trains = [entry for entry, split in splits.items() if split == "train"]
    stand_alone = bool(splits) and len(splits) == len(subfolders)
    come_together = bool(trains) and len(splits) > len(trains)
    hold_examples = any(len(_subfolders(entry)) > 1 or any(map(_has_usual_name, _tables_in(entry))) for entry in trains)
    if not (stand_alone or come_together or hold_examples):
        return {folder: "train"}
    if others := [entry.name for entry in subfolders if entry not in splits]:
        note(f"{folder}: passed over folders that are not train, val or test: {some(others)}")
    return splits


def _class_folders(folder: Path) -> list[Example]:
    if loose := [entry.name for entry in _entries(folder) if is_image(entry)]:
        note(f"{folder}: passed over images that are in no class folder: {some(loose)}")
    found = {entry.name: images_in(entry) for entry in _subfolders(folder)}
    if empty := [name for name, files in found.items() if not files]:
        note(f"{folder}: passed over folders without images: {some(empty)}")
    return [Example(file, composed(name)) for name, files in found.items() for file in files]


def _from_class_folders(folder: Path, splits: Mapping[Path, str]) -> Splits[Example]:
    data: Splits[Example] = Splits(CLASSES, str(folder))
    for entry, split in splits.items():
        getattr(data, split).extend(_class_folders(entry))
    if not data.all:
        where = "" if folder in splits else f", in any of {some([entry.name for entry in splits])}"
        raise ValueError(f"{folder} has no images in class folders{where}; {_ADVICE}")
    return data


def _from_tables(folder: Path, splits: Mapping[Path, str], choices: Sequence[Columns]) -> Splits:
    tables: dict[Path, str] = {}
    for entry, split in splits.items():
        found = _tables_in(entry)
        if found[1:] and entry == folder and all(table.stem.lower() in SPLIT_NAMES for table in found):
            return read_tables(str(folder), {table: SPLIT_NAMES[table.stem.lower()] for table in found}, choices)
        if found[1:]:
            names = some([table.name for table in found])
            raise ValueError(f"{entry} has several tables ({names}); give one as --data, or let it alone be metadata.*")
        if not found and _subfolders(entry):
            raise NoTask(f"{entry} has no table, as the other splits have")
        tables |= dict.fromkeys(found, split)
    return read_tables(str(folder), tables, choices)


def _note_unlisted(data: Splits, splits: Mapping[Path, str]) -> None:
    listed = {example.content for example in data.all}
    for entry in splits:
        files = {Path(os.path.realpath(file)): file.name for file in images_in(entry)}
        if unlisted := [name for file, name in files.items() if file not in listed and file.parent not in listed]:
            note(f"{entry}: passed over images that no table lists: {some(unlisted)}")


def _from_tables_if_any(folder: Path, splits: Mapping[Path, str], choices: Sequence[Columns]) -> Splits | None:
    if not any(map(_tables_in, splits)):
        return None
    if all(len(_subfolders(entry)) < 2 for entry in splits):
        return _from_tables(folder, splits, choices)
    with suppress(NoTask):  # beside what may be class folders, a table counts only if it has the labels
        data = _from_tables(folder, splits, choices)
        if data.kind in (CLASSES, MULTI_LABEL):
            return data
    note(f"{folder}: its sub-folders are taken for the classes; to read a table in it instead, give that as --data")
    return None


def read_folder(folder: Path, choices: Sequence[Columns]) -> Splits:
    splits = _split_folders(folder)
    data = _from_tables_if_any(folder, splits, choices)
    if data is None:
        return _from_class_folders(folder, splits)
    _note_unlisted(data, splits)
    return data
