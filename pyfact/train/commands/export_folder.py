"""The folder that an export writes to. It replaces an earlier export, and leaves every other file alone."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ...checkpoints.files import filling
from ..run.run_folder import LOCK, locked

MANIFEST = ".pyfact-export.json"
_LORA_CONFIG, _LORA_TENSORS, _WEIGHTS = "adapter_config.json", "adapter_model.safetensors", "model.safetensors"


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
    if not (folder / MANIFEST).exists():
        # The first release kept no list. Its LoRA config is known by the lack of a key that PEFT always writes.
        config = _object_in(folder / _LORA_CONFIG)
        return {_LORA_CONFIG, _LORA_TENSORS} if "peft_version" in config and "task_type" not in config else set()
    listed = _object_in(folder / MANIFEST)
    return {file.name for file in folder.iterdir() if file.name in listed and listed[file.name] == _digest(file)}


@contextmanager
def exporting(folder: Path, overwrite: bool) -> Iterator[Path]:
    """Yields an empty folder to write to. Nothing in `folder` changes until all of it is written."""
    with locked(folder):
        if not overwrite and any(entry.name != LOCK for entry in folder.iterdir()):
            raise FileExistsError(f"{folder} is not empty; choose another --out, or pass --overwrite")
        with filling(folder) as draft:
            yield draft
            written = {file.name: _digest(file) for file in sorted(draft.iterdir())}
            (draft / MANIFEST).write_text(json.dumps(written, indent=2) + "\n")
            stale = _exported_before(folder).difference(written)
            staying = {entry.name for entry in folder.iterdir()}.difference(stale, written)
            for new, old in ((_WEIGHTS, _LORA_CONFIG), (_LORA_CONFIG, _WEIGHTS)):
                if new in written and old in staying:
                    raise FileExistsError(
                        f"{folder} holds {old}, which transformers would load together with this export, and no list "
                        "shows that pyfact wrote it; remove it, or choose another --out"
                    )
            for name in stale:
                (folder / name).unlink(missing_ok=True)
