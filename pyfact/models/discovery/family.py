"""How a family of models is described, and how its blocks are found in a model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple

from torch import nn

from ... import checks
from ...config import ROLES
from ...nn.frozen import is_linear, shape_of
from .experts import experts_in
from .fusable import layout_of
from .layouts import AroundAttention, OwnAttention, PreNorm
from .roles import Roles, is_marked_cross, roles_in
from .segments import Linear, cut_linears
from .structure import linears_in, unknown_blocks
from .towers import tower_of
from .twins import is_twin


@dataclass(frozen=True)
class Family:
    """Where the linears of one kind of transformer block are.

    Attributes:
        name: stored with each adapter, and checked when it is loaded.
        block: the block's class, or its dotted name.
        linears: the role of each linear, by its path from the block. A fused linear has a tuple of roles, in the
            order of its rows, or a dict of their widths. The first one's input width is the block size d.
            Cross-attention may be absent.
        tower: the encoder's name in the stored keys.
        towers: another name for blocks that lie inside a module whose class name starts with the key.
        heads: attribute names of the task head, on any module above the blocks.
        embeddings: path of the module that feeds the first block, from any module above the blocks.
        layout: for UniAdapter and block fusion: a `PreNorm`, or "bert" for blocks with a `feed_forward_chunk`.
        readers: for each classifier's dotted class name, how many leading tokens of the last block it reads.
    """

    name: str
    block: type[nn.Module] | str
    linears: Mapping[str, str | tuple[str, ...] | Mapping[str, int]]
    tower: str = "vision"
    towers: Mapping[str, str] = field(default_factory=dict)
    heads: Sequence[str] = ("classifier", "head")
    embeddings: str | None = None
    layout: PreNorm | AroundAttention | OwnAttention | str | None = None
    readers: Mapping[str, int] = field(default_factory=dict)

    def __post_init__(self) -> None:
        roles = [role for path in self.linears for role in self.roles_of(path)]
        if not roles or len(set(roles)) < len(roles):
            raise ValueError(f"linears must name at least one role, and none twice; got {roles}")
        for role in roles:
            checks.check_choice("each role in linears", role, ROLES)
        for tower in (self.tower, *self.towers.values()):
            if not tower.isidentifier() or tower == "head" or hasattr(nn.Module(), tower):
                raise ValueError(f"{tower!r} cannot name a tower: use a plain word such as 'vision' or 'text'")

    def roles_of(self, path: str) -> tuple[str, ...]:
        roles = self.linears[path]
        return (roles,) if isinstance(roles, str) else tuple(roles)

    @property
    def block_name(self) -> str:
        return self.block if isinstance(self.block, str) else class_name(self.block)

    def missing_from(self, block: nn.Module) -> list[str]:
        required = [path for path in self.linears if not self.roles_of(path)[0].startswith("cross_")]
        return [path for path in required if find(block, path) is None]


class Discovered(Family):
    """What was found out about one block. A role may occur twice in it, and a linear may have none."""

    def __post_init__(self) -> None:
        pass


class Block(NamedTuple):
    module: nn.Module
    path: str
    family: Family
    tower: str
    stage: int
    layer: int
    width: int
    ancestors: list[nn.Module]  # from the model down
    linears: tuple[Linear, ...]  # the first gives the width
    experts: tuple[Linear, ...] = ()

    @property
    def first_layer(self) -> nn.Module:
        return self.module.get_submodule(self.linears[0].path)

    @property
    def is_discovered(self) -> bool:
        return isinstance(self.family, Discovered)


LIBRARIES = ("transformers", "timm", "torchvision", "diffusers")

FAMILIES: list[Family] = []
USER_FAMILIES: list[Family] = []


def register_family(family: Family) -> None:
    """Teaches `apply` and `load_adapter` another kind of block. A later family takes precedence over earlier ones."""
    if not isinstance(family, Family):
        raise TypeError(f"register_family takes a pyfact.Family, not {type(family).__name__}")
    USER_FAMILIES.insert(0, family)


def class_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def package_of(module: nn.Module) -> str:
    return type(module).__module__.partition(".")[0]


def is_library_model(module: nn.Module) -> bool:
    """Whether it comes from a library of pretrained models, so that a checkpoint gives its tensors."""
    return any(cls.__module__.partition(".")[0] in LIBRARIES for cls in type(module).__mro__)


def find(module: object, path: str) -> object:
    try:
        return attrgetter(path)(module)
    except AttributeError:
        return None


def module_at(module: nn.Module, path: str) -> nn.Module | None:
    found = find(module, path)
    return found if isinstance(found, nn.Module) else None


def _family_of(module: nn.Module, path: str, by_class: Mapping[str, list[Family]]) -> Family | None:
    candidates = [family for cls in type(module).__mro__ for family in by_class.get(class_name(cls), ())]
    for family in candidates:
        found = [layer for place in family.linears if (layer := module_at(module, place)) is not None]
        if not family.missing_from(module) and (family in USER_FAMILIES or all(map(is_linear, found))):
            return family
    if candidates and candidates[0] in USER_FAMILIES:
        missing = ", ".join(candidates[0].missing_from(module))
        raise ValueError(f"{path} is a {candidates[0].name} block ({type(module).__name__}), but it has no {missing}")
    return None


def _layout_of_twin(
    module: nn.Module, roles: Mapping[str, Roles]
) -> PreNorm | AroundAttention | OwnAttention | str | None:
    for family in FAMILIES:
        own = {path: family.roles_of(path) for path in family.linears}
        same_linears = roles == {path: own[path] for path in own if not own[path][0].startswith("cross_")}
        if same_linears and family.layout != "blip" and is_twin(module, family.block_name):
            return family.layout
    return None


class _Numbering:
    """Numbers the blocks of each tower. A new stage starts wherever the width changes."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.blocks: list[Block] = []
        self.last: dict[str, Block] = {}

    def ancestors(self, path: str) -> list[nn.Module]:
        steps = path.split(".")
        return [self.model.get_submodule(".".join(steps[:depth])) for depth in range(len(steps))]

    def add(self, module: nn.Module, path: str, family: Family, tower: str, roles: Mapping[str, Roles]) -> None:
        if others := [place for place in roles if not is_linear(module.get_submodule(place))]:
            kind = type(module.get_submodule(others[0])).__name__
            raise ValueError(f"{path}.{others[0]} is a {kind}, not an nn.Linear")
        given = {place: widths for place, widths in family.linears.items() if isinstance(widths, Mapping)}
        linears = cut_linears(module, roles, given, isinstance(family, Discovered))
        before, width = self.last.get(tower), shape_of(module.get_submodule(linears[0].path))[1]
        stage, layer = (0, 0) if before is None else (before.stage + (before.width != width), before.layer + 1)
        experts = () if family in USER_FAMILIES else experts_in(module)
        self.last[tower] = Block(
            module, path, family, tower, stage, layer, width, self.ancestors(path), linears, experts
        )
        self.blocks.append(self.last[tower])

    def add_known(self, module: nn.Module, path: str, family: Family) -> None:
        names = [cls.__name__ for ancestor in self.ancestors(path) for cls in type(ancestor).__mro__]
        towers = [tower for prefix, tower in family.towers.items() if any(name.startswith(prefix) for name in names)]
        roles = {place: family.roles_of(place) for place in family.linears if module_at(module, place) is not None}
        if family not in USER_FAMILIES:
            roles |= {place: () for place, _, _ in linears_in(module) if place not in roles}
        self.add(module, path, family, towers[0] if towers else family.tower, roles)

    def add_unknown(self, module: nn.Module, path: str) -> None:
        roles = roles_in(module)
        reads_stream = [place for place, own in roles.items() if {"q", "gate", "up"}.intersection(own)]
        roles = {place: roles[place] for place in (*reads_stream[:1], *roles)}
        named = [own for place, own in roles.items() if not is_marked_cross(module, place)]
        crosses = any(role.startswith("cross_") for own in named for role in own)
        tower = tower_of(path, self.ancestors(path), crosses)
        layout = _layout_of_twin(module, roles) or layout_of(module, roles)
        family = Discovered("transformer", type(module), roles, tower, layout=layout)
        self.add(module, path, family, tower, roles)


def find_blocks(model: nn.Module) -> list[Block]:
    """The blocks of known families come first, so that what the search finds does not renumber them."""
    by_class: dict[str, list[Family]] = {}
    for known in (*USER_FAMILIES, *FAMILIES):
        by_class.setdefault(known.block_name, []).append(known)
    numbering = _Numbering(model)
    for path, module in model.named_modules():
        if family := _family_of(module, path, by_class):
            numbering.add_known(module, path, family)
    described = {block.module for block in numbering.blocks}
    if model not in described:
        for found in unknown_blocks(model, described):
            numbering.add_unknown(found.module, found.path)
    if not numbering.blocks:
        raise ValueError(
            f"{type(model).__name__} is an unknown architecture: it has no transformer blocks (looked for repeated "
            "blocks of linear layers, as in ViT, BERT or Llama; pyfact.register_family describes other kinds)"
        )
    return numbering.blocks
