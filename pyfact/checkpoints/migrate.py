"""Format versions 1 and 2, which do not say where their tensors go. Only this file knows how those releases chose.

Version 1 adapted the linears that a known family names, and cut fused ones into equal parts. Version 2 searched as
`apply` does today, which `tests/checkpoints/test_pinned_keys.py` pins; its files record that as "rules".
"""

import dataclasses
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import nn

from ..compat.modules import child_table, parameter_table
from ..config import Config
from ..formats import FORMATS
from ..models.discovery.family import Block, is_library_model, module_at
from ..models.discovery.roles import is_marked_cross
from ..models.discovery.segments import Linear, Segment
from ..models.lifecycle import blocks_beside_head
from ..models.methods import method_of
from ..models.methods.fact_choice import placement_outside, placements_of
from ..models.state import heads as head_tools
from ..models.state.fingerprint import QUANTISED_TOLERANCE
from ..models.state.head_search import find_heads
from ..models.state.placement import Placement, depths_of
from ..models.state.tensors import joined, own_modules
from ..nn.frozen import is_linear, stored_weight, weight_of
from ..weights import bits_of
from .fields import Description, optional, required
from .stored import Kept, Stored


def _in_equal_parts(linear: Linear) -> Linear:
    roles = linear.roles
    rows = linear.whole.width
    if len(roles) < 2 or rows % len(roles):
        return linear
    return Linear(linear.path, linear.name, tuple(Segment(role, (role,), rows // len(roles)) for role in roles))


def _as_version_1_saw(blocks: Sequence[Block]) -> list[Block]:
    known = [block for block in blocks if not block.is_discovered]
    if not known:
        raise ValueError("it is for a known family of blocks, and this model has none")
    return [b._replace(linears=tuple(_in_equal_parts(own) for own in b.linears if own.roles)) for b in known]


def _as_self_attention(linear: Linear) -> Linear:
    """Version 2 took a UNet's cross-attention for a second self-attention."""
    segments = [
        Segment(own.name.removeprefix("cross_"), tuple(role.removeprefix("cross_") for role in own.roles), own.width)
        for own in linear.segments
    ]
    return Linear(linear.path, linear.name.removeprefix("cross_"), tuple(segments))


def _as_version_2_saw(block: Block, keys: set[str]) -> Block:
    """A linear that the file names by its path had no role then, and took no role's number from a later one."""
    seen: Counter[str] = Counter()

    def numbered(name: str) -> str:
        stem, _, number = name.rpartition("_")
        stem = stem if number.isdigit() and not name.startswith("other_") else name
        seen[stem] += 1
        return stem if seen[stem] == 1 else f"{stem}_{seen[stem]}"

    linears = []
    for linear in block.linears:
        if is_marked_cross(block.module, linear.path):
            linear = _as_self_attention(linear)
        by_path = f"other_{linear.path.replace('.', '_')}"
        if f"{block.tower}.layer{block.layer}.{by_path}" in keys:
            linear = Linear(linear.path, by_path, (Segment(by_path, (), linear.whole.width),))
        name = numbered(linear.name)
        is_cut = len(linear.segments) > 1
        segments = tuple(own._replace(name=numbered(own.name) if is_cut else name) for own in linear.segments)
        linears.append(Linear(linear.path, name, segments))
    return block._replace(linears=tuple(linears))


def _fits_sample(sample: Sequence[float], blocks: Sequence[Block]) -> bool:
    """Version 1 has 16 weights in place of a fingerprint."""
    layers = blocks[0].first_layer, blocks[-1].first_layer
    if any(stored_weight(layer).is_meta for layer in layers):
        return True
    theirs = torch.tensor(sample)
    ours = torch.cat([weight_of(layer)[0, :8].float().cpu() for layer in layers])
    bits = bits_of(stored_weight(layers[0]))
    tolerance = 0.01 if bits is None else QUANTISED_TOLERANCE[bits]  # bf16 rounds by up to 0.4%
    return theirs.shape == ours.shape and bool((theirs - ours).norm() <= tolerance * theirs.norm())


@dataclass
class Unplaced(Stored):
    """With the defaults, it is read as version 1 is. So are the authors' checkpoints."""

    rules: int = 1
    extras: Sequence[str] = ()  # paths of further tensors that trained or changed
    ranks: Mapping[str, int] | None = None  # of an adapter that came from PEFT, by key
    unties: bool = False
    base_sample: Sequence[float] | None = None

    def _holds(self, name: str) -> bool:
        return any(f"{key}.".startswith(f"head.{name}.") for key in self.tensors)

    def _from_peft(self, model: nn.Module, blocks: Sequence[Block], ranks: Mapping[str, int]) -> list[Placement]:
        offered = [next(placements_of(block, own, [own.whole])) for block in blocks for own in block.linears]
        for path in [key.removeprefix("outside.") for key in ranks if key.startswith("outside.")]:
            if (layer := module_at(model, path)) is not None and is_linear(layer):
                offered.append(placement_outside(path, layer))
        return [placement._replace(rank=ranks[placement.key]) for placement in offered if placement.key in ranks]

    def _chosen(self, config: Config, blocks: Sequence[Block], keys: set[str]) -> list[Placement]:
        """What is found only today stays as it is. A block of a kind that the file adapts elsewhere must be in it."""
        placements = method_of(config).choose(config, blocks).placements
        held = [own for own in placements if any(f"{key}.".startswith(f"{own.key}.") for key in keys)]
        kinds = {(block.tower, block.layer): type(block.module) for block in blocks}
        adapted = {(kinds[own.tower, own.layer], own.role) for own in held}
        return [own for own in placements if (kinds[own.tower, own.layer], own.role) in adapted] or placements

    def _heads(self, model: nn.Module, blocks: Sequence[Block], config: Config) -> dict[str, str]:
        """A head is stored under its attribute's name, or under its path if an earlier head has that name."""
        if config.head is not None:
            return find_heads(model, blocks, config.head)
        searched = list(find_heads(model, blocks).values())
        heads = {path: path for path in searched if "." in path and self._holds(path)}
        claimed = tuple(f"head.{name}." for name in (*heads, *self.extras))
        rest = [key for key in self.tensors if key.startswith("head.") and not f"{key}.".startswith(claimed)]
        anywhere = [
            joined(path, name) for path, m in own_modules(model) for name in (*child_table(m), *parameter_table(m))
        ]
        for name in dict.fromkeys(key.split(".")[1] for key in rest):
            paths = [p for p in (*searched, *anywhere) if p.rpartition(".")[2] == name and p not in heads.values()]
            heads |= {name: paths[0]} if paths else {}
        if self.rules > 1 and not heads and searched and is_library_model(model):
            return find_heads(model, blocks)  # it was saved from a model without a head, which a load then says
        order = {path: index for index, path in enumerate(searched)}
        return dict(sorted(heads.items(), key=lambda head: order.get(head[1], len(order))))

    def for_model(self, model: nn.Module, blocks: Sequence[Block], check_base: bool) -> Stored:
        config = self.config
        assert config is not None
        keys = {name.rpartition(".")[0] for name in self.tensors}
        blocks = [block._replace(experts=()) for block in blocks]  # neither version adapted them
        blocks = _as_version_1_saw(blocks) if self.rules == 1 else [_as_version_2_saw(block, keys) for block in blocks]
        if check_base and self.base_sample is not None and not _fits_sample(self.base_sample, blocks):
            raise ValueError(
                f"this backbone's weights differ from those of {self.base_model or 'the one'} that it was trained on; "
                "check_base=False loads it all the same"
            )
        seen = list(blocks)
        blocks = blocks_beside_head(seen, config)
        if self.ranks is None:
            placements = self._chosen(config, blocks, keys)
        else:
            placements = self._from_peft(model, blocks, self.ranks)
        is_tied = not self.unties
        heads = self._heads(model, blocks, config)
        kept = [Kept(name, path, is_head=True, is_tied=is_tied) for name, path in heads.items()]
        kept += [
            Kept(path, path, is_tied=is_tied) for path in self.extras if head_tools.head_at(model, path) is not None
        ]
        common = {field.name: getattr(self, field.name) for field in dataclasses.fields(Stored)}
        return dataclasses.replace(
            Stored(**common),
            placements=placements,
            kept=kept,
            depths=depths_of(blocks),
            architecture=type(model).__name__,
            holds_all=False,
            blocks_as_seen=seen,
        )


def with_old_defaults(method: str, fields: Description) -> Description:
    """A config from before a field existed means what all adapters did then, whatever that field's default is now."""
    return {"init": "xavier", **fields} if method == "fact" else fields


def older(common: Stored, description: Description) -> Unplaced:
    unplaced = Unplaced(**vars(common), base_sample=optional(description, "base_sample", list, int | float))
    if description["format_version"] == 2:
        coverage = required(description, "coverage", dict)
        unplaced.rules = required(coverage, "rules", int)
        unplaced.extras = required(coverage, "extras", list, str)
        unplaced.ranks = optional(coverage, "ranks", dict, int)
        unplaced.unties = required(coverage, "unties", bool)
    if unplaced.rules not in (1, 2):
        raise ValueError(f"it was placed by rules {unplaced.rules}, which this release does not know")
    if not all(1 <= rank <= FORMATS["lora"].max_rank for rank in (unplaced.ranks or {}).values()):
        raise ValueError(f"each of its ranks must be from 1 to {FORMATS['lora'].max_rank:,}")
    return unplaced
