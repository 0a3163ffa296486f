"""The folder that an export writes to. It replaces an earlier export, and leaves every other file alone."""

import hashlib
import json
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from ...checkpoints.files import filling, is_draft
from ..run.run_folder import LOCK, locked

MANIFEST = ".pyfact-export.json"
LORA_CONFIG = "adapter_config.json"
WEIGHTS = "model.safetensors"


def _digest(file: Path) -> str:
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()


def _object_in(file: Path) -> dict:
    try:
        return dict(json.loads(file.read_bytes()))
    except (FileNotFoundError, ValueError, TypeError):
        return {}


def _exported_before(folder: Path) -> set[str]:
    """The files that are still as an export left them."""
    listed = _object_in(folder / MANIFEST)
    return {file.name for file in folder.iterdir() if file.name in listed and listed[file.name] == _digest(file)}


def _is_occupied(folder: Path) -> bool:
    """By anything but what a killed export left. Its list is the first file to arrive."""
    names = {entry.name for entry in folder.iterdir() if entry.name != LOCK and not is_draft(entry)}
    was_cut_short = any(map(is_draft, folder.iterdir())) and not names >= _object_in(folder / MANIFEST).keys()
    return bool(names - {MANIFEST} - _exported_before(folder) if was_cut_short else names)


def _check_company(folder: Path, written: Collection[str], staying: Collection[str]) -> None:
    for new, old in ((WEIGHTS, LORA_CONFIG), (LORA_CONFIG, WEIGHTS)):
        if new in written and old in staying:
            raise FileExistsError(
                f"{folder} holds {old}, which transformers would load together with this export, and no list shows "
                "that pyfact wrote it; remove it, or choose another --out"
            )


@contextmanager
def exporting(folder: Path, overwrite: bool) -> Iterator[Path]:
    """Yields an empty folder to write to. Nothing in `folder` changes until all of it is written."""
    with locked(folder):
        if not overwrite and _is_occupied(folder):
            raise FileExistsError(f"{folder} is not empty; choose another --out, or pass --overwrite")
        with filling(folder) as draft:
            yield draft
            written = {file.name: _digest(file) for file in sorted(draft.iterdir())}
            (draft / MANIFEST).write_text(json.dumps(written, indent=2) + "\n")
            for name in written:  # safetensors writes files that only their owner can read
                shutil.copymode(draft / MANIFEST, draft / name)
            stale = _exported_before(folder).difference(written)
            _check_company(folder, written, {entry.name for entry in folder.iterdir()}.difference(stale, written))
            for name in stale:
                (folder / name).unlink(missing_ok=True)
