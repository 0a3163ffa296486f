"""What a method must say."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from torch import nn

from ...nn.binding import Binding
from ...nn.overlays import Overlay
from ..discovery.family import Block
from ..state.holder import Holder
from ..state.placement import Placement
from .sites import KeyValueSite, Site


class Choice(NamedTuple):
    placements: list[Placement]
    left_out: str | None  # names what the method cannot adapt


class Attachment:
    """Making one gives the holder its tensors and checks everything. Only `attach` changes the model.

    What an adapter does is all in these four, which is what a merge, an export and a pool read.
    """

    def __init__(self) -> None:
        self.bindings: dict[nn.Module, Binding] = {}  # weight updates, by linear
        self.overlays: list[Overlay] = []  # changes of other parameters
        self.sites: dict[nn.Module, Site] = {}  # branches beside a feed-forward layer, by block
        self.key_value_sites: dict[nn.Module, KeyValueSite] = {}  # branches beside a linear

    def attach(self) -> None:
        raise NotImplementedError


class Method(Protocol):
    """Each takes configs of its own class only."""

    @property
    def config_class(self) -> type: ...

    @property
    def why_not_foldable(self) -> str | None:
        """Why the adapter is no sum of weight updates."""

    def choose(self, config: Any, blocks: Sequence[Block]) -> Choice:
        """Where a new adapter goes."""

    def locate(self, model: nn.Module, blocks: Sequence[Block], stored: Sequence[Placement]) -> list[Placement]:
        """The same places, by the paths that they have in this model."""

    def bind(self, model: nn.Module, blocks: Sequence[Block], holder: Holder) -> Attachment:
        """Makes the tensors for the holder's placements."""
