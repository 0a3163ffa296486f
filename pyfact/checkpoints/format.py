"""The adapter folder on disk: `adapter.json`, and the safetensors file that it names."""

import dataclasses
import json
import os
import re
import shutil
import zlib
from pathlib import Path, PurePosixPath

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from .._version import __version__
from ..config import Config
from ..formats import FORMATS
from ..models.methods import METHODS, name_of_method
from ..models.state.fingerprint import Fingerprint
from ..models.state.placement import MOST_ROWS, Placement, TokenTable
from . import migrate
from .fields import MAX_DESCRIPTION_BYTES, Description, optional, read_description, required
from .files import replacing, writing_alone
from .locating import locator
from .stored import AdapterError, Kept, Stored

FORMAT_VERSION = 3
DESCRIPTION = "adapter.json"
SUBFOLDER = "adapter"  # where `save_pretrained` puts it, beside the model's own files
DESCRIPTIONS = (DESCRIPTION, f"{SUBFOLDER}/{DESCRIPTION}")
_TENSOR_FILE = re.compile(r"adapter-[0-9a-f]{8}\.safetensors")
_PLAIN = (
    "architecture",
    "at",
    "families",
    "base_model",
    "labels",
    "problem_type",
    "metadata",
    "depths",
    "frozen",
)


def _checksum(tensors: dict[str, Tensor]) -> str:
    total = 0
    for name in sorted(tensors):
        total = zlib.crc32(tensors[name].reshape(-1).view(torch.uint8).numpy(), zlib.crc32(name.encode(), total))  # type: ignore[arg-type]
    return f"{total:08x}"


def _prefix(index: int) -> str:
    """Of the tensors of a further part."""
    return f"other{index}:"


def _described(stored: Stored) -> dict[str, object]:
    return {
        "method": None if stored.config is None else name_of_method(stored.config),
        "config": None if stored.config is None else dataclasses.asdict(stored.config),
        **{name: getattr(stored, name) for name in _PLAIN},
        "kept": [kept._asdict() for kept in stored.kept],
        "placements": [placement._asdict() for placement in stored.placements],
        "token_tables": [table._asdict() for table in stored.token_tables],
        "fingerprint": None if stored.fingerprint is None else stored.fingerprint.to_text(),
    }


def _as_text(description: dict[str, object]) -> bytes:
    """A line for each field, and for each entry of a list of records."""

    def dumped(value: object) -> str:
        if isinstance(value, list) and value and all(isinstance(entry, dict) for entry in value):
            return "[\n" + ",\n".join(f"    {json.dumps(entry, ensure_ascii=False)}" for entry in value) + "\n  ]"
        return json.dumps(value, ensure_ascii=False)

    lines = ",\n".join(f'  "{name}": {dumped(value)}' for name, value in description.items())
    return f"{{\n{lines}\n}}\n".encode(errors="backslashreplace")


def write(stored: Stored, folder: Path) -> None:
    """The tensors get a new name and the description is replaced last, so the folder always holds a whole adapter."""
    tensors = dict(stored.tensors)
    for index, other in enumerate(stored.others):
        tensors |= {_prefix(index) + name: tensor for name, tensor in other.tensors.items()}
    checksum = _checksum(tensors)
    tensor_file = folder / f"adapter-{checksum}.safetensors"
    heading = {"format": "pyfact", "format_version": FORMAT_VERSION, "written_by": __version__}
    others = [_described(other) for other in stored.others]
    text = _as_text(heading | {"tensors": tensor_file.name} | _described(stored) | {"others": others})
    if len(text) > MAX_DESCRIPTION_BYTES:
        raise ValueError(
            f"not saving: with this metadata, {DESCRIPTION} would be larger than the {MAX_DESCRIPTION_BYTES >> 20} MiB "
            "that a load reads"
        )
    with writing_alone(folder, "adapter*"):
        with replacing(folder / DESCRIPTION) as description_draft:
            description_draft.write_bytes(text)
            with replacing(tensor_file) as draft:
                save_file(tensors, draft, {"crc32": checksum})
                shutil.copymode(description_draft, draft)  # safetensors makes a file that only its owner can read
        for file in folder.iterdir():
            if _TENSOR_FILE.fullmatch(file.name) and file != tensor_file:
                file.unlink(missing_ok=True)


def _pair(entry: Description, name: str) -> tuple[int, int]:
    first, second = required(entry, name, list, int)
    return first, second


def _placement(entry: Description) -> Placement:
    placement = Placement(
        key=required(entry, "key", str),
        path=required(entry, "path", str),
        tower=required(entry, "tower", str),
        layer=required(entry, "layer", int),
        role=required(entry, "role", str),
        shape=_pair(entry, "shape"),
        rows=_pair(entry, "rows"),
        shared=required(entry, "shared", str),
        block=required(entry, "block", int),
        rank=optional(entry, "rank", int),
        parameter=optional(entry, "parameter", str),
        experts=optional(entry, "experts", int),
    )
    is_inside = 0 <= placement.rows[0] < placement.rows[1] <= placement.shape[0]
    has_size = not placement.shared or 1 <= placement.block <= 2**20
    if not (is_inside and has_size and (placement.rank is None or 1 <= placement.rank <= FORMATS["lora"].max_rank)):
        raise ValueError(f"the rows, block or rank of {placement.key} are out of range")
    return placement


def _token_table(entry: Description) -> TokenTable:
    table = TokenTable(
        required(entry, "key", str), required(entry, "path", str), tuple(required(entry, "ids", list, int))
    )
    if not (table.ids and len(set(table.ids)) == len(table.ids) and 0 <= min(table.ids) <= max(table.ids) < MOST_ROWS):
        raise ValueError(f"the ids of {table.key} are out of range, or one is there twice")
    return table


def _kept(entry: Description) -> Kept:
    return Kept(
        name=required(entry, "name", str),
        path=required(entry, "path", str),
        is_head=required(entry, "is_head", bool),
        is_tied=required(entry, "is_tied", bool),
        length=optional(entry, "length", int),
    )


def _config(description: Description) -> Config | None:
    method = optional(description, "method", str)
    if method is None:
        return None
    if method not in METHODS:
        raise ValueError(f"its method {method!r} is unknown")
    return METHODS[method].config_class(**migrate.with_old_defaults(method, required(description, "config", dict)))


def _common(description: Description) -> Stored:
    """What every version says."""
    fingerprint = optional(description, "fingerprint", str)
    return Stored(
        config=_config(description),
        tensors={},
        families=required(description, "families", list, str),
        base_model=optional(description, "base_model", str),
        fingerprint=None if fingerprint is None else Fingerprint.from_text(fingerprint),
        labels=optional(description, "labels", list, str),
        metadata=optional(description, "metadata", dict) or {},
    )


def _part(description: Description) -> Stored:
    return dataclasses.replace(
        _common(description),
        placements=[_placement(entry) for entry in required(description, "placements", list, dict)],
        token_tables=[_token_table(entry) for entry in optional(description, "token_tables", list, dict) or ()],
        kept=[_kept(entry) for entry in required(description, "kept", list, dict)],
        frozen=required(description, "frozen", list, str),
        depths=required(description, "depths", dict, int),
        architecture=optional(description, "architecture", str),
        problem_type=optional(description, "problem_type", str),
        at=required(description, "at", str),
    )


def _parse(description: Description) -> tuple[Stored, str]:
    """And the name of its tensor file."""
    if description.get("format") != "pyfact":
        raise ValueError("it was not written by pyfact")
    version = required(description, "format_version", int)
    if not 1 <= version <= FORMAT_VERSION:
        advice = "; it is newer, so upgrade pyfact" if version > FORMAT_VERSION else ""
        raise ValueError(f"it has format version {version}, and this release reads 1 to {FORMAT_VERSION}{advice}")
    required(description, "method", str)
    name = required(description, "tensors", str)
    if Path(name).name != name:
        raise ValueError(f"its tensors must be in the same folder, not at {name!r}")
    if version < FORMAT_VERSION:
        return migrate.older(_common(description), description), name
    others = [_part(other) for other in required(description, "others", list, dict)]
    return dataclasses.replace(_part(description), others=others), name


def _read_tensors(stored: Stored, file: Path) -> None:
    with safe_open(file, "pt") as opened:
        tensors = {key: opened.get_tensor(key) for key in opened.keys()}  # noqa: SIM118
        checksum = (opened.metadata() or {}).get("crc32")
    stored.damaged = checksum is not None and checksum != _checksum(tensors)
    for index, other in enumerate(stored.others):
        own = [key for key in tensors if key.startswith(_prefix(index))]
        other.tensors = {key.removeprefix(_prefix(index)): tensors.pop(key) for key in own}
    stored.tensors = tensors


def read(source: str | os.PathLike[str]) -> Stored:
    locate, found = locator(source, DESCRIPTIONS)
    missing = None
    while True:  # a save may replace the adapter between its two files
        try:
            stored, name = _parse(read_description(locate(found)))
        except (ValueError, TypeError, RecursionError) as error:
            raise AdapterError(f"cannot read {locate(found)}: {error}") from error
        file = locate(str(PurePosixPath(found).with_name(name)))
        try:
            _read_tensors(stored, file)
            return stored
        except (SafetensorError, OSError, RuntimeError) as error:
            attempt = name, locate(found).stat().st_mtime_ns
            if attempt == missing:
                raise AdapterError(f"cannot read {file}, which is missing or damaged: {error}") from error
            missing = attempt
