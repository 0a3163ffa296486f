"""Stored measurements of the fused GEMM against cuBLAS, per GPU. Nothing here times anything."""

import functools
import itertools
import json
import os
import re
from pathlib import Path
from typing import NamedTuple

import torch

from .launch import planned_rows
from .product import Product
from .tiles import Tiles, power_of_two

COMMITTED = Path(__file__).parent / "tuned"


class Shape(NamedTuple):
    """Rows and ranks are bucketed, so that a new token count needs no new measurement."""

    direction: str
    precision: str
    rows: int
    inner: int
    columns: int
    rank: int

    @staticmethod
    def of(dtype: torch.dtype, rows: int, inner: int, columns: int, rank: int, backward: bool) -> "Shape":
        direction, precision = "backward" if backward else "forward", "fp32" if dtype == torch.float32 else "half"
        return Shape(direction, precision, power_of_two(rows), inner, columns, max(16, power_of_two(rank)))

    @staticmethod
    def of_product(product: Product) -> "Shape":
        inner, outer, backward = product.layout[:3]
        return Shape.of(product.dtype, planned_rows(product.rows), inner.width, outer.width, outer.rank, backward)

    @staticmethod
    def parse(key: str) -> "Shape":
        direction, precision, sizes, rank = key.split()
        rows, inner, columns = map(int, sizes.split("x"))
        return Shape(direction, precision, rows, inner, columns, int(rank.removeprefix("r")))

    def __str__(self) -> str:
        return f"{self.direction} {self.precision} {self.rows}x{self.inner}x{self.columns} r{self.rank}"


Table = dict[Shape, Tiles | None]  # None: cuBLAS won

FARTHEST = 3  # in doublings of the rows, or of the rank
_STEPS = sorted(
    itertools.product(range(-FARTHEST, FARTHEST + 1), repeat=2), key=lambda step: abs(step[0]) + abs(step[1])
)


def user_folder() -> Path:
    return Path(os.environ.get("PYFACT_TUNED") or Path.home() / ".cache" / "pyfact")


@functools.cache
def table_name(device: torch.device) -> str:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "interpreter"
    return re.sub(r"\W+", "-", name).lower() + ".json"


def look_up(table: Table, shape: Shape) -> Tiles | None:
    """The winner at the nearest measured row count and rank. With none in reach, cuBLAS is the safer bet."""
    for rows, rank in _STEPS if table else ():
        near = shape._replace(rows=int(shape.rows * 2.0**rows), rank=int(shape.rank * 2.0**rank))
        if near in table:
            return table[near]
    return None


def read_table(file: Path) -> Table:
    if not file.exists():
        return {}
    try:
        winners = json.loads(file.read_bytes())["winners"]
        return {
            Shape.parse(key): None if value == "cublas" else Tiles(*map(int, value)) for key, value in winners.items()
        }
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{file} is not a tuning table ({error!r}); delete it and run `pyfact tune`") from error


@functools.cache
def stored_table(name: str) -> Table:
    return read_table(COMMITTED / name) | read_table(user_folder() / name)


def write_table(file: Path, table: Table, versions: dict[str, str]) -> None:
    winners = {str(key): tiles or "cublas" for key, tiles in sorted((read_table(file) | table).items())}
    file.parent.mkdir(parents=True, exist_ok=True)
    draft = file.with_suffix(".part")
    draft.write_text(json.dumps({"versions": versions, "winners": winners}, indent=1) + "\n")
    draft.replace(file)
    stored_table.cache_clear()
