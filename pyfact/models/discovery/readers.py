"""Modules that compute with a linear's `.weight` and may never call it, such as BEiT's attention in timm."""

from collections.abc import Iterable
from typing import NamedTuple

from torch import nn

from ...nn.frozen import PLAIN_ATTENTIONS
from .source import ANY_CHILD, weights_read_by


class Reading(NamedTuple):
    readers: list[nn.Module]  # the block, too: it may call a reader's method directly
    is_named: bool  # the code names this very layer, and not just some module's weight


def readings_in(block: nn.Module, paths: Iterable[str]) -> dict[str, Reading]:
    """For those of a block's linears whose weight a module above them may read."""
    found = {}
    for path in paths:
        steps = path.split(".")
        above = [block.get_submodule(".".join(steps[:depth])) for depth in range(len(steps))]
        names = {module: weights_read_by(type(module)) for module in above}  # type: ignore[arg-type]
        readers = [module for module, read in names.items() if steps[-1] in read or ANY_CHILD in read]
        if readers:
            # An adapted nn.MultiheadAttention says by itself when it reads.
            hooked = [module for module in readers if type(module) not in PLAIN_ATTENTIONS]
            is_named = any(steps[-1] in read for read in names.values())
            found[path] = Reading(list(dict.fromkeys([block, *hooked])) if hooked else [], is_named)
    return found
