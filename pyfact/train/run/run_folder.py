"""The folder that a run writes to: one run at a time, and none over another."""

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock

from ...checkpoints.files import replacing
from ...checkpoints.format import DESCRIPTION
from ..data.examples import Splits
from ..notes import is_main_process, note
from ..settings import Settings
from .progress_file import DamagedProgress, ProgressFile, read_progress

METRICS = "metrics.json"
CURVES = "curves.png"
CONFUSION = "confusion.png"
PROGRESS = "progress.pt"
LOCK = ".lock"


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
    """An example counts by all that it says, but not by its line."""

    def named(example: tuple) -> list[str]:
        return [str(part) for part in example[:-1] if isinstance(part, str | Path | tuple)]

    listing = [list(map(named, split)) for split in (data.train, data.val, data.test)]
    return hashlib.sha256(json.dumps([settings.decisive(), listing]).encode()).hexdigest()


class RunFolder:
    def __init__(self, path: Path, overwrite: bool) -> None:
        """Refuses a folder that holds a finished run, before any time is spent."""
        self.path = path
        self.overwrite = overwrite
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

    def claim(self, settings: Settings, data: Splits) -> ProgressFile:
        """It resumes only a run of the same settings and data."""
        identity = _identity(settings, data)
        resumes = self._unfinished.get("identity") == identity
        if not resumes:
            self._refuse_earlier_run()
        return ProgressFile(self.path / PROGRESS, identity, resumes=resumes)
