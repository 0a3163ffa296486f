"""How a family of models is described, and how its blocks are found in a model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import permutations
from operator import attrgetter
from typing import NamedTuple

from torch import Tensor, nn

from .. import checks
from ..config import ROLES

INLINE_SILU = "silu()"  # as an activation's path: the MLP calls F.silu itself


@dataclass(frozen=True)
class PreNorm:
    """A block that computes h = x + attention(norm1(x)), then h + mlp(norm2(h)). Entries are paths from the block.

    UniAdapter needs the first six. Block fusion also needs `heads`, and a name for each further module.
    """

    norm1: str
    attention: str
    norm2: str
    mlp: str = "mlp"
    after_attention: tuple[str, ...] = ()  # what each branch passes before it joins the stream
    after_mlp: tuple[str, ...] = ()
    heads: str | None = None
    attention_scale: str | None = None
    attention_dropout: str | None = None  # a probability, such as an nn.Dropout's `p`
    activation: str | None = None
    head_norms: tuple[str, ...] = ()  # of q and of k
    inside_attention: tuple[str, ...] = ()  # what the mixed values pass before the output projection
    attention_tail: tuple[str, ...] = ()  # what the attention module applies after that projection
    inside_mlp: tuple[str, ...] = ()  # between the activation and the down-projection
    mlp_tail: tuple[str, ...] = ()
    convention: str = "plain"  # how the block takes a mask: "transformers", "timm", or not at all ("plain", "explicit")
    projection_order: str = "qkv"  # in which the attention calls them, and so draws their dropout masks

    def __post_init__(self) -> None:
        checks.check_choice("convention", self.convention, ("plain", "explicit", "transformers", "timm"))
        checks.check_choice("projection_order", self.projection_order, tuple(map("".join, permutations("qkv"))))


@dataclass(frozen=True)
class OwnAttention:
    """A block whose attention stays the model's, such as a windowed one, and calls our linears. Its MLP is fused."""

    mlp: str
    activation: str
    inside_mlp: tuple[str, ...] = ()
    mlp_tail: tuple[str, ...] = ()


@dataclass(frozen=True)
class Family:
    """Where the linears of one kind of transformer block are.

    Attributes:
        name: stored with each adapter, and checked when it is loaded.
        block: the block's class, or its dotted name.
        linears: the role of each linear, by its path from the block. A fused linear has a tuple of roles, in the
            order of its rows. The first one's input width is the block size d. Cross-attention may be absent.
        tower: the encoder's name in the stored keys.
        towers: another name for blocks that lie inside a module whose class name starts with the key.
        heads: attribute names of the task head, on any module above the blocks.
        embeddings: path of the module that feeds the first block, from any module above the blocks.
        layout: for UniAdapter and block fusion: a `PreNorm`, or "bert" for blocks with a `feed_forward_chunk`.
        readers: for each classifier's dotted class name, how many leading tokens of the last block it reads.
    """

    name: str
    block: type[nn.Module] | str
    linears: Mapping[str, str | tuple[str, ...]]
    tower: str = "vision"
    towers: Mapping[str, str] = field(default_factory=dict)
    heads: Sequence[str] = ("classifier", "head")
    embeddings: str | None = None
    layout: PreNorm | OwnAttention | str | None = None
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


class Block(NamedTuple):
    module: nn.Module
    path: str
    family: Family
    tower: str
    stage: int
    layer: int
    width: int
    ancestors: list[nn.Module]  # from the model down

    @property
    def first_weight(self) -> Tensor:
        return weight_of(self.module.get_submodule(next(iter(self.family.linears))))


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


def find(module: object, path: str) -> object:
    try:
        return attrgetter(path)(module)
    except AttributeError:
        return None


def module_at(module: nn.Module, path: str) -> nn.Module | None:
    found = find(module, path)
    return found if isinstance(found, nn.Module) else None


def _weight_or_none(layer: object) -> Tensor | None:
    weight = layer.in_proj_weight if isinstance(layer, nn.MultiheadAttention) else getattr(layer, "weight", None)
    return weight if isinstance(weight, Tensor) else None


def weight_of(layer: nn.Module) -> Tensor:
    weight = _weight_or_none(layer)
    if weight is None:
        raise ValueError(f"a {type(layer).__name__} has no single weight to adapt")
    return weight


def _family_of(module: nn.Module, path: str, by_class: Mapping[str, list[Family]]) -> Family | None:
    candidates = [family for cls in type(module).__mro__ for family in by_class.get(class_name(cls), ())]
    for family in candidates:
        if not family.missing_from(module):
            return family
    if candidates:
        missing = ", ".join(candidates[0].missing_from(module))
        raise ValueError(f"{path} is a {candidates[0].name} block ({type(module).__name__}), but it has no {missing}")
    return None


def find_blocks(model: nn.Module) -> list[Block]:
    """Every known block, numbered by tower. A new stage starts wherever the width changes."""
    by_class: dict[str, list[Family]] = {}
    for known in (*USER_FAMILIES, *FAMILIES):
        by_class.setdefault(known.block_name, []).append(known)
    modules, blocks = dict(model.named_modules()), []
    last: dict[str, Block] = {}
    for path, module in modules.items():
        family = _family_of(module, path, by_class)
        if family is None:
            continue
        steps = path.split(".")
        ancestors = [modules[".".join(steps[:depth])] for depth in range(len(steps))]
        names = [cls.__name__ for ancestor in ancestors for cls in type(ancestor).__mro__]
        towers = [tower for prefix, tower in family.towers.items() if any(name.startswith(prefix) for name in names)]
        tower, first = towers[0] if towers else family.tower, next(iter(family.linears))
        weight = _weight_or_none(find(module, first))
        if weight is None or weight.dim() != 2:
            raise ValueError(f"{path}.{first} is a {type(find(module, first)).__name__}, not an nn.Linear")
        before, width = last.get(tower), weight.shape[1]
        stage, layer = (0, 0) if before is None else (before.stage + (before.width != width), before.layer + 1)
        last[tower] = Block(module, path, family, tower, stage, layer, width, ancestors)
        blocks.append(last[tower])
    if not blocks:
        looked_for = dict.fromkeys(f"{f.block_name.rpartition('.')[2]} ({f.name})" for f in (*USER_FAMILIES, *FAMILIES))
        raise ValueError(
            f"{type(model).__name__} is an unknown architecture: it has no transformer block that pyfact knows. "
            f"Looked for: {', '.join(looked_for)}. Describe yours with pyfact.register_family."
        )
    return blocks
