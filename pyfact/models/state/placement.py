"""Where one of an adapter's tensors goes. A saved adapter lists these, so a load need not search as `apply` did."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import nn

from ...compat.modules import child_table
from ..discovery.family import Block, module_at

MOST_ROWS = 2**24  # of a table of which a file holds only some rows, or a pair
_STACKS = (nn.ModuleList, nn.Sequential)


class Placement(NamedTuple):
    """FacT's factors for some rows of a linear or of another weight, or a UniAdapter beside a block."""

    key: str  # what its tensors' names start with
    path: str  # of the weight's module or of the block, from the adapted model
    tower: str  # these three find it again where a library has renamed the path
    layer: int
    role: str
    shape: tuple[int, int]  # [out, in] of the whole linear, or the block's width twice
    rows: tuple[int, int]  # the first, and one past the last
    shared: str = ""  # the key of the factors that it shares with other layers
    block: int = 0  # the size d of the blocks that FacT cuts a weight into
    rank: int | None = None  # if it is not the config's
    parameter: str | None = None  # the weight's name, if an overlay updates it
    experts: int | None = None  # how many matrices of that shape it stacks

    @property
    def height(self) -> int:
        return self.rows[1] - self.rows[0]


class TokenTable(NamedTuple):
    """An embedding or an LM head of which some rows train. Tied ones have one key."""

    key: str
    path: str
    ids: tuple[int, ...]


def _depth(stack: nn.Module) -> int:
    return len(child_table(stack).keys() - {"pyfact"})


def depths_of(blocks: Sequence[Block]) -> dict[str, int]:
    """The length of each list that holds these blocks, by its path."""
    stacks = {block.path.rpartition(".")[0]: block.ancestors[-1] for block in blocks}
    return {path: _depth(stack) for path, stack in stacks.items() if isinstance(stack, _STACKS)}


def check_depths(model: nn.Module, depths: dict[str, int]) -> None:
    """A deeper model has a place for every tensor, and is another model all the same."""
    for path, depth in depths.items():
        stack = module_at(model, path) if path else model
        if isinstance(stack, _STACKS) and _depth(stack) > depth:
            raise ValueError(
                f"it is missing the factors of {f'{path}.{depth}'.lstrip('.')}: it is for {depth} blocks there, and "
                f"this model has {_depth(stack)}"
            )
