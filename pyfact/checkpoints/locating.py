"""Finding an adapter's files, in a folder or on the Hub."""

import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from .stored import AdapterError


def locator(source: str | os.PathLike[str], descriptions: Sequence[str]) -> tuple[Callable[[str], Path], str]:
    """What finds an adapter's files, in a folder or else on the Hugging Face Hub, and the first description it has."""
    folder = Path(source).expanduser()
    if folder.is_dir():
        for name in descriptions:
            if (folder / name).is_file():
                return folder.joinpath, name
        is_peft = (folder / "adapter_config.json").exists()
        hint = "; it holds a PEFT adapter, which pyfact.load_adapter loads" if is_peft else ""
        raise AdapterError(f"{folder} is not a pyfact adapter: it has no {descriptions[0]}{hint}")
    if folder.exists():
        raise AdapterError(
            f"{folder} is a file; give the adapter's folder, or use import_checkpoint for the authors' files"
        )
    if not (isinstance(source, str) and re.fullmatch(r"\w[\w.-]*/[\w.-]+", source)) or folder.parent.is_dir():
        raise FileNotFoundError(f"there is no adapter folder {folder}")

    def download(name: str) -> Path:
        try:
            from huggingface_hub import hf_hub_download

            return Path(hf_hub_download(source, name))
        except Exception as error:  # the client's errors share no base class
            raise FileNotFoundError(f"{source} is no folder, and the Hub did not give its {name}: {error}") from error

    failures = []
    for name in descriptions:
        try:
            download(name)
            return download, name
        except FileNotFoundError as error:
            failures.append(error)
    raise failures[0]
