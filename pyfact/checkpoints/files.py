"""Writing files so that neither an interruption nor a second writer loses anything."""

import os
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

_DRAFT = re.compile(r"\..+\.[0-9a-f]{8}\.part")
_LOCK = ".pyfact-writing.lock"


def _draft_beside(target: Path) -> Path:
    return target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}.part")


def is_draft(path: Path) -> bool:
    """Whether this is what a writer keeps only while it writes, and a killed one leaves behind."""
    return path.name == _LOCK or _DRAFT.fullmatch(path.name) is not None


@contextmanager
def writing_alone(folder: Path, *drafts: str) -> Iterator[None]:
    """Waits for other writers. The drafts of files whose names match these patterns are then those of dead ones."""
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / _LOCK):
        for stale in [path for name in drafts for path in folder.glob(f".{name}.*.part") if is_draft(path)]:
            if stale.is_dir():
                shutil.rmtree(stale)
            else:
                stale.unlink()
        try:
            yield
        finally:
            with suppress(OSError):  # Windows keeps a file that is open
                (folder / _LOCK).unlink()


@contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """Yields a path to write to, which takes the target's place only once it is whole and on disk."""
    draft = _draft_beside(target)
    try:
        yield draft
        with draft.open("rb+") as written:
            os.fsync(written.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def filling(folder: Path) -> Iterator[Path]:
    """Yields an empty folder, whose files move into `folder` once all are written."""
    with writing_alone(folder, "export"):
        draft = _draft_beside(folder / "export")
        draft.mkdir()
        try:
            yield draft
            for file in sorted(draft.iterdir()):
                file.replace(folder / file.name)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
