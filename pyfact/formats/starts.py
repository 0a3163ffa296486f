"""The starts that TT and Tucker have besides Xavier's. `v` is zero in all, so the model starts unchanged."""

import math
from collections.abc import Sequence

INITS = ("xavier", "authors")
FORMATS_WITH_INITS = ("tt", "tucker")


def authors_bound(name: str, shape: Sequence[int], slices: int) -> float:
    """Their code leaves `u` and TT's cores to `nn.Linear`, and draws Tucker's `core` and `p`, each whole, by Xavier."""
    match name, shape:
        case "u", (block, _):
            return block**-0.5
        case "core", (_, columns, r1, _):
            return (columns * r1) ** -0.5
        case "core", (r0, r1, r2):
            return math.sqrt(6 / (r0 * (r1 + r2)))
    return math.sqrt(6 / (shape[-1] + slices))
