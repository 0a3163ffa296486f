"""Typed reading of an adapter's description."""

import json
from collections.abc import Mapping
from pathlib import Path
from types import UnionType
from typing import TypeVar

MAX_DESCRIPTION_BYTES = 16 * 2**20

Kind = TypeVar("Kind")
Description = Mapping[str, object]


def required(description: Description, name: str, kind: type[Kind], item: type | UnionType = object) -> Kind:
    value = description.get(name)
    entries = value if isinstance(value, list) else value.values() if isinstance(value, dict) else []
    if not isinstance(value, kind) or not all(isinstance(entry, item) for entry in entries):
        raise ValueError(f"its {name!r} is missing or of the wrong type")
    return value


def optional(description: Description, name: str, kind: type[Kind], item: type | UnionType = object) -> Kind | None:
    return None if description.get(name) is None else required(description, name, kind, item)


def read_description(file: Path) -> dict[str, object]:
    if file.stat().st_size > MAX_DESCRIPTION_BYTES:
        raise ValueError(f"it is larger than {MAX_DESCRIPTION_BYTES >> 20} MiB")
    description = json.loads(file.read_bytes())
    if not isinstance(description, dict):
        raise ValueError("it is no JSON object")
    return description
