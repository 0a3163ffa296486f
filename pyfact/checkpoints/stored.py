"""An adapter apart from any model."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from torch import Tensor, nn

from ..config import Config
from ..models.discovery.family import Block
from ..models.state.fingerprint import Fingerprint
from ..models.state.placement import Placement, TokenTable


class AdapterError(ValueError):
    """An adapter or checkpoint that cannot be used. The model has not been changed."""


class Kept(NamedTuple):
    """A module or tensor of the model itself that the adapter holds, as `head.{name}`."""

    name: str
    path: str
    is_head: bool = False  # it trains, and may count classes
    is_tied: bool = False  # what the model ties to it follows; otherwise that keeps the backbone's values
    length: int | None = None  # of the whole table, if only the rows listed in `rows.{name}` are held


@dataclass
class Stored:
    config: Config | None  # None for the part that holds what lies outside all the adapted modules
    tensors: dict[str, Tensor]
    placements: list[Placement] = field(default_factory=list)
    token_tables: list[TokenTable] = field(default_factory=list)
    kept: list[Kept] = field(default_factory=list)
    frozen: list[str] = field(default_factory=list)  # the tensors that did not train when it was saved
    depths: dict[str, int] = field(default_factory=dict)
    families: list[str] = field(default_factory=list)
    architecture: str | None = None  # the class of the adapted module
    base_model: str | None = None
    fingerprint: Fingerprint | None = None
    holds_all: bool = True  # whatever the checkpoint cannot give back, so that any other difference is a fault
    blocks_as_seen: Sequence[Block] | None = None  # if the fingerprint names roles as an older release did
    labels: list[str] | None = None
    problem_type: str | None = None
    metadata: dict[str, object] = field(default_factory=dict)
    at: str = ""  # the path of the adapted module in the model that was saved
    others: list["Stored"] = field(default_factory=list)  # the further parts of that model
    damaged: bool = False  # reported after the names and shapes, whose faults say more

    def for_model(self, model: nn.Module, blocks: Sequence[Block], check_base: bool) -> "Stored":
        return self


class Readable(Protocol):
    """What a folder or a file gave. Only a model tells where the tensors of some kinds go."""

    def for_model(self, model: nn.Module, blocks: Sequence[Block], check_base: bool) -> Stored: ...


def base_name(model: nn.Module) -> str | None:
    for module in model.modules():
        timm_card = getattr(module, "pretrained_cfg", None) or {}
        if name := getattr(module, "name_or_path", None) or timm_card.get("hf_hub_id"):
            return str(name)
    return None
