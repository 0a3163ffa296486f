"""The folder that a run writes to: one run at a time, and none over another."""

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import filelock
import torch

from ...checkpoints.files import replacing
from ...checkpoints.format import DESCRIPTION
from ..data.examples import Splits
from ..media.folders import natural_order
from ..notes import is_main_process, note
from ..settings import Settings
from .progress_file import DamagedProgress, ProgressFile, read_progress

METRICS, CURVES, CONFUSION, PROGRESS, LOCK = "metrics.json", "curves.png", "confusion.png", "progress.pt", ".lock"
# An identity leaves these out while they are unused, so that the first release's runs keep theirs.
_LATER_SETTINGS = ("start", "augment", "balance", "skip_bad", "steady")


def write_json(file: Path, content: object) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    with replacing(file) as draft:
        draft.write_text(json.dumps(content, indent=2) + "\n")


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """The system releases the lock of a process that is killed. A folder made for the lock alone does not stay."""
    nearest = next(path for path in (folder, *folder.parents) if path.exists())
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise PermissionError(f"cannot write to {folder}: {nearest} is not a writable folder")
    if not is_main_process():
        yield
        return
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(folder / LOCK).acquire(blocking=False)
    except filelock.Timeout:
        raise FileExistsError(f"{folder} is in use by another run; wait for it, or choose another --out") from None
    with lock:
        try:
            yield
        finally:
            with suppress(OSError):
                (folder / LOCK).unlink()
                if nearest != folder:
                    folder.rmdir()


def _identity(settings: Settings, data: Splits) -> str:
    chosen = {name: value for name, value in settings.decisive().items() if value or name not in _LATER_SETTINGS}
    listing = [[str(part) for part in example[:-1] if isinstance(part, str | Path | tuple)] for example in data.all]
    validation = [len(data.train), len(data.val)] if data.val else []
    return hashlib.sha256(json.dumps([chosen, listing, *validation]).encode()).hexdigest()


def _as_first_released(settings: Settings, data: Splits) -> tuple[Settings, Splits]:
    """That release had plain AdamW, and no validation data: a table's was test data, and a folder's a stand-in."""
    merged = data.val and data.val[0].place and settings.eval_data is None
    test = sorted(data.val + data.test, key=lambda row: natural_order(row.place)) if merged else data.held_out
    return replace(settings, steady=False), replace(data, val=[], test=test)


class RunFolder:
    def __init__(self, path: Path, overwrite: bool) -> None:
        """Refuses a folder that holds a finished run, before any time is spent."""
        self.path, self.overwrite = path, overwrite
        self._unfinished: dict = {}
        try:
            if (path / PROGRESS).exists():
                self._unfinished = read_progress(path / PROGRESS)
        except DamagedProgress:
            if not overwrite:
                raise
            note(f"{path / PROGRESS} is damaged, so the run starts again")
        if not self._unfinished:
            self._refuse_earlier_run()

    def _refuse_earlier_run(self) -> None:
        earlier = [name for name in (DESCRIPTION, METRICS, CURVES, PROGRESS) if (self.path / name).exists()]
        if earlier and not self.overwrite:
            raise FileExistsError(
                f"{self.path} holds an earlier run ({earlier[0]}); choose another --out, or pass --overwrite"
            )

    def claim(self, settings: Settings, data: Splits) -> tuple[ProgressFile, Settings, Splits]:
        """The progress file, and the settings and data to go on with: a killed run ends by its own recipe."""
        file, unfinished, identity = self.path / PROGRESS, self._unfinished.get("identity"), _identity(settings, data)
        if unfinished == identity:
            return ProgressFile(file, identity, resumes=True), settings, data
        old_settings, old_data = _as_first_released(settings, data)
        if unfinished and unfinished == _identity(old_settings, old_data):
            if settings.precision == "auto" and not torch.cuda.is_available():  # only a GPU took bf16 unasked
                old_settings = replace(old_settings, precision="fp32")
            return ProgressFile(file, unfinished, resumes=True), old_settings, old_data
        self._refuse_earlier_run()
        return ProgressFile(file, identity), settings, data
