"""A dense mask as ranges of keys, worked out once for all the blocks that one forward pass gives it to."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.utils.weak import WeakTensorKeyDictionary

from ....calls.attention import ranges_of
from ....compat.dispatch import without_modes
from ....compat.torch import version_of


class _Found(NamedTuple):
    ranges: Tensor | None
    state: tuple[int | None, int]  # the mask's version, and the number of queries
    readers: set[int]


_found = WeakTensorKeyDictionary()


def shared_ranges(mask: Tensor, queries: int, reader: object) -> Tensor | None:
    """None if there are none, or if reading the mask's values would stall a GPU or spoil a trace."""
    if torch.compiler.is_compiling() or type(mask) is not Tensor or not mask.is_cpu or get_proxy_mode() is not None:
        return None
    found = _found.get(mask)
    state = version_of(mask), queries
    # A reader that comes again begins a new pass, and not every write to a mask shows in its version.
    if found is None or found.state != state or id(reader) in found.readers:
        with without_modes():  # a checkpoint's two runs must show the same ops
            found = _found[mask] = _Found(ranges_of(mask, queries), state, set())
    found.readers.add(id(reader))
    return found.ranges
