"""Stored measurements of the fused GEMM against cuBLAS, per GPU. Nothing here times anything."""

import functools
import json
import os
import re
from pathlib import Path

import torch

from .tiles import Tiles, power_of_two

COMMITTED = Path(__file__).parent / "tuned"

Table = dict[str, Tiles | None]  # None: cuBLAS won


def user_folder() -> Path:
    return Path(os.environ.get("PYFACT_TUNED") or Path.home() / ".cache" / "pyfact")


@functools.cache
def table_name(device: torch.device) -> str:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "interpreter"
    return re.sub(r"\W+", "-", name).lower() + ".json"


def shape_key(dtype: torch.dtype, rows: int, inner: int, columns: int, rank: int, backward: bool) -> str:
    """Rows and ranks are bucketed, so that a new token count needs no new measurement."""
    direction, precision = "backward" if backward else "forward", "fp32" if dtype == torch.float32 else "half"
    return f"{direction} {precision} {power_of_two(rows)}x{inner}x{columns} r{max(16, power_of_two(rank))}"


def read_table(file: Path) -> Table:
    if not file.exists():
        return {}
    try:
        winners = json.loads(file.read_bytes())["winners"]
        return {key: None if value == "cublas" else Tiles(*map(int, value)) for key, value in winners.items()}
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{file} is not a tuning table ({error!r}); delete it and run `pyfact tune`") from error


@functools.cache
def stored_table(name: str) -> Table:
    return read_table(COMMITTED / name) | read_table(user_folder() / name)


def write_table(file: Path, table: Table, versions: dict[str, str]) -> None:
    winners = {key: tiles or "cublas" for key, tiles in sorted((read_table(file) | table).items())}
    file.parent.mkdir(parents=True, exist_ok=True)
    draft = file.with_suffix(".part")
    draft.write_text(json.dumps({"versions": versions, "winners": winners}, indent=1) + "\n")
    draft.replace(file)
    stored_table.cache_clear()
