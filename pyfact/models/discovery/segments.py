"""A block's linears, cut into the runs of rows that get factors of their own, and the names of those runs."""

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from torch import nn

from ...nn.frozen import shape_of
from .roles import Roles, is_interleaved

_KEY_VALUE_HEADS = ("num_key_value_heads", "num_kv_heads", "n_kv_heads", "kv_heads", "n_kv_head", "kv_n_heads")


class Segment(NamedTuple):
    name: str  # in the stored keys: its role, or its path if that is not known
    roles: Roles  # several, if their rows cannot be told apart
    width: int


class Linear(NamedTuple):
    path: str  # from the block
    name: str  # of the whole
    segments: tuple[Segment, ...]
    is_guessed: bool = False  # its equal parts are an assumption
    parameter: str | None = None  # of a stack of experts, whose module is no linear

    @property
    def roles(self) -> Roles:
        return tuple(role for segment in self.segments for role in segment.roles)

    @property
    def whole(self) -> Segment:
        return Segment(self.name, self.roles, sum(segment.width for segment in self.segments))


def _joined_name(roles: Roles) -> str:
    prefix, words = "cross_" * roles[0].startswith("cross_"), [role.removeprefix("cross_") for role in roles]
    return prefix + ("" if len(words[0]) == 1 else "_").join(words)


def _widths(block: nn.Module, path: str, roles: Mapping[str, Roles]) -> tuple[int, ...] | None:
    """Of a fused linear's parts, where its shape and the output projection's leave no doubt."""
    (rows, columns), count = shape_of(block.get_submodule(path)), len(roles[path])
    if count != 3:
        return None if rows % count else (rows // count,) * count
    parent = path.rpartition(".")[0]
    outputs = [place for place, own in roles.items() if own in (("o",), ("cross_o",))]
    outputs = [place for place in outputs if place.startswith(parent)] or outputs
    query = shape_of(block.get_submodule(outputs[0]))[1] if outputs else columns
    if rows == 3 * query:
        return query, query, query
    attention = block.get_submodule(parent)
    groups = any(hasattr(o, name) for o in (attention, getattr(attention, "config", None)) for name in _KEY_VALUE_HEADS)
    return (query, (rows - query) // 2, (rows - query) // 2) if groups and query < rows < 3 * query else None


def cut_linears(
    block: nn.Module,
    roles: Mapping[str, Roles],
    given_widths: Mapping[str, Mapping[str, int]],
    is_discovered: bool,
) -> tuple[Linear, ...]:
    seen: Counter[str] = Counter()

    def unique(name: str) -> str:
        seen[name] += 1
        return name if seen[name] == 1 else f"{name}_{seen[name]}"

    linears = []
    for path, own in roles.items():
        rows = shape_of(block.get_submodule(path))[0]
        name = unique(_joined_name(own) if own else f"other_{path.replace('.', '_')}")
        widths, is_guessed = tuple(given_widths.get(path, {}).values()) or None, False
        if widths is not None and sum(widths) != rows:
            raise ValueError(f"the widths given for {path} add up to {sum(widths)}, but it has {rows} rows")
        if len(own) > 1 and widths is None and not (is_discovered and is_interleaved(block, path)):
            widths = _widths(block, path, roles)
        if len(own) > 1 and widths is None and not is_discovered and rows % len(own) == 0:
            widths, is_guessed = (rows // len(own),) * len(own), True
        if len(own) < 2 or widths is None:
            linears.append(Linear(path, name, (Segment(name, own, rows),)))
        else:
            segments = tuple(Segment(unique(role), (role,), width) for role, width in zip(own, widths, strict=True))
            linears.append(Linear(path, name, segments, is_guessed))
    return tuple(linears)
