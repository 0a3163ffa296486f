"""The adapter folder on disk: `adapter.json`, and the safetensors file that it names."""

import dataclasses
import json
import os
import re
import shutil
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import UnionType
from typing import TypeVar

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from .._version import __version__
from ..config import Config, FacTConfig, UniAdapterConfig
from ..formats import FORMATS
from ..models.family import FIRST_RULES, RULES
from ..models.fingerprint import Fingerprint
from ..models.holder import Coverage
from .files import replacing, writing_alone

FORMAT_VERSION = 2
DESCRIPTION = "adapter.json"
MAX_DESCRIPTION_BYTES = 16 * 2**20
METHODS: dict[str, Callable[..., Config]] = {"fact": FacTConfig, "uniadapter": UniAdapterConfig}
_TENSOR_FILE = re.compile(r"adapter-[0-9a-f]{8}\.safetensors")

Kind = TypeVar("Kind")


class AdapterError(ValueError):
    """An adapter or checkpoint that cannot be used. The model has not been changed."""


@dataclass
class Stored:
    """An adapter apart from any model."""

    config: Config
    tensors: dict[str, Tensor]
    coverage: Coverage = Coverage(FIRST_RULES)
    families: list[str] | None = None
    base_model: str | None = None
    fingerprint: Fingerprint | None = None
    base_sample: list[float] | None = None  # what version 1 has in its place
    labels: list[str] | None = None
    metadata: dict[str, object] = field(default_factory=dict)
    damaged: bool = False  # reported after the names and shapes, whose faults say more


def _checksum(tensors: dict[str, Tensor]) -> str:
    total = 0
    for name in sorted(tensors):
        total = zlib.crc32(tensors[name].reshape(-1).view(torch.uint8).numpy(), zlib.crc32(name.encode(), total))  # type: ignore[arg-type]
    return f"{total:08x}"


def write(stored: Stored, folder: Path) -> None:
    """The tensors get a new name and the description is replaced last, so the folder always holds a whole adapter."""
    checksum = _checksum(stored.tensors)
    tensor_file = folder / f"adapter-{checksum}.safetensors"
    description = {
        "format": "pyfact",
        "format_version": FORMAT_VERSION,
        "written_by": __version__,
        "method": next(name for name, cls in METHODS.items() if type(stored.config) is cls),
        "config": dataclasses.asdict(stored.config),
        "tensors": tensor_file.name,
        **{name: getattr(stored, name) for name in ("families", "base_model", "labels", "metadata")},
        "coverage": dataclasses.asdict(stored.coverage),
        "fingerprint": None if stored.fingerprint is None else stored.fingerprint.to_text(),
    }
    text = json.dumps(description, indent=2, ensure_ascii=False).encode(errors="backslashreplace") + b"\n"
    with writing_alone(folder, "adapter*"):
        with replacing(folder / DESCRIPTION) as description_draft:
            description_draft.write_bytes(text)
            with replacing(tensor_file) as draft:
                save_file(stored.tensors, draft, {"crc32": checksum})
                shutil.copymode(description_draft, draft)  # safetensors makes a file that only its owner can read
        for file in folder.iterdir():
            if _TENSOR_FILE.fullmatch(file.name) and file != tensor_file:
                file.unlink(missing_ok=True)


def locator(source: str | os.PathLike[str], descriptions: Sequence[str]) -> tuple[Callable[[str], Path], str]:
    """What finds an adapter's files, in a folder or else on the Hugging Face Hub, and the first description it has."""
    folder = Path(source).expanduser()
    if folder.is_dir():
        for name in descriptions:
            if (folder / name).is_file():
                return folder.joinpath, name
        is_peft = (folder / "adapter_config.json").exists()
        hint = "; it holds a PEFT adapter, which pyfact.load_adapter loads" if is_peft else ""
        raise AdapterError(f"{folder} is not a pyfact adapter: it has no {DESCRIPTION}{hint}")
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


def _field(description: Mapping[str, object], name: str, kind: type[Kind], item: type | UnionType = object) -> Kind:
    value = description.get(name)
    entries = value if isinstance(value, list) else []
    if not isinstance(value, kind) or not all(isinstance(entry, item) for entry in entries):
        raise ValueError(f"its {name!r} is missing or of the wrong type")
    return value


def _optional(
    description: Mapping[str, object], name: str, kind: type[Kind], item: type | UnionType = object
) -> Kind | None:
    return None if description.get(name) is None else _field(description, name, kind, item)


def read_description(file: Path) -> dict[str, object]:
    if file.stat().st_size > MAX_DESCRIPTION_BYTES:
        raise ValueError(f"it is larger than {MAX_DESCRIPTION_BYTES >> 20} MiB")
    description = json.loads(file.read_bytes())
    if not isinstance(description, dict):
        raise ValueError("it is no JSON object")
    return description


def _coverage(given: Mapping[str, object]) -> Coverage:
    rules, ranks = _field(given, "rules", int), _optional(given, "ranks", dict)
    if not FIRST_RULES <= rules <= RULES:
        raise ValueError(f"it was placed by rules {rules}, which this release does not know")
    if not all(isinstance(rank, int) and 1 <= rank <= FORMATS["lora"].max_rank for rank in (ranks or {}).values()):
        raise ValueError(f"each of its ranks must be from 1 to {FORMATS['lora'].max_rank:,}")
    return Coverage(rules, tuple(_field(given, "extras", list, str)), ranks, _field(given, "unties", bool))


def _parse(description: Mapping[str, object]) -> tuple[Stored, str]:
    if description.get("format") != "pyfact":
        raise ValueError("it was not written by pyfact")
    version = _field(description, "format_version", int)
    if not 1 <= version <= FORMAT_VERSION:
        advice = "; it is newer, so upgrade pyfact" if version > FORMAT_VERSION else ""
        raise ValueError(f"it has format version {version}, and this release reads 1 to {FORMAT_VERSION}{advice}")
    fingerprint = _optional(description, "fingerprint", str)
    method, name = _field(description, "method", str), _field(description, "tensors", str)
    if method not in METHODS:
        raise ValueError(f"its method {method!r} is unknown")
    if Path(name).name != name:
        raise ValueError(f"its tensors must be in the same folder, not at {name!r}")
    return Stored(
        METHODS[method](**_field(description, "config", dict)),
        {},
        Coverage(FIRST_RULES) if version == 1 else _coverage(_field(description, "coverage", dict)),
        _field(description, "families", list, str),
        _optional(description, "base_model", str),
        None if fingerprint is None else Fingerprint.from_text(fingerprint),
        _optional(description, "base_sample", list, int | float),
        _optional(description, "labels", list, str),
        _optional(description, "metadata", dict) or {},
    ), name


def read(source: str | os.PathLike[str]) -> Stored:
    locate, _ = locator(source, [DESCRIPTION])
    file = locate(DESCRIPTION)
    try:
        stored, name = _parse(read_description(file))
    except (ValueError, TypeError, RecursionError) as error:
        raise AdapterError(f"cannot read {file}: {error}") from error
    file = locate(name)
    try:
        with safe_open(file, "pt") as opened:
            stored.tensors = {key: opened.get_tensor(key) for key in opened.keys()}  # noqa: SIM118
            checksum = (opened.metadata() or {}).get("crc32")
    except (SafetensorError, OSError) as error:
        raise AdapterError(f"cannot read {file}, which is missing or damaged: {error}") from error
    stored.damaged = checksum is not None and checksum != _checksum(stored.tensors)
    return stored
