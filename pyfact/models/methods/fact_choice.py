"""Which rows of which linears and experts a FacT config asks for."""

import re
from collections.abc import Iterator, Mapping, Sequence

from torch import nn

from ...config import FacTConfig
from ...formats import FORMATS
from ...nn.frozen import shape_of
from ...nn.overlays import Matrices, matrices_in
from ..discovery.family import USER_FAMILIES, Block
from ..discovery.readers import readings_in
from ..discovery.segments import Linear, Segment
from ..state.placement import Placement
from ..state.tensors import is_within, joined
from .adaptable import lookalikes_in, why_no_overlay, why_not_adaptable
from .base import Choice


def _check_all_found(field: str, asked: Sequence[str] | None, found: set[str]) -> None:
    if missing := [name for name in asked or () if name not in found]:
        raise ValueError(f"{field} names {', '.join(missing)}, but this model has only {', '.join(sorted(found))}")


def listed(reasons: Mapping[str, str]) -> str:
    """Equal layers of many blocks are named once."""
    groups: dict[tuple[str, str], list[str]] = {}
    for path, reason in reasons.items():
        groups.setdefault((re.sub(r"\d+(?=\.)", "", path), reason), []).append(path)
    return "; ".join(
        f"{paths[0]}{f' and {len(paths) - 1} like it' if len(paths) > 1 else ''} ({reason})"
        for (_, reason), paths in groups.items()
    )


def matrices_of(module: nn.Module, parameter: str | None) -> Matrices:
    if parameter is None:
        return Matrices(None, shape_of(module), False)
    return matrices_in(module, module.get_parameter(parameter).shape)


def placements_of(block: Block, linear: Linear, segments: Sequence[Segment]) -> Iterator[Placement]:
    """One for each of these runs of rows, which together are the linear's."""
    first = 0
    matrices = matrices_of(block.module.get_submodule(linear.path), linear.parameter)
    for segment in segments:
        yield Placement(
            key=f"{block.tower}.layer{block.layer}.{segment.name}",
            path=f"{block.path}.{linear.path}",
            tower=block.tower,
            layer=block.layer,
            role=segment.name,
            shape=matrices.shape,
            rows=(first, first + segment.width),
            shared=f"{block.tower}.stage{block.stage}",
            block=block.width,
            parameter=linear.parameter,
            experts=matrices.experts,
        )
        first += segment.width


def placement_outside(path: str, layer: nn.Module, parameter: str | None = None) -> Placement:
    """For a PEFT adapter's pair on a weight that no block lists."""
    matrices = matrices_of(layer, parameter)
    rows, columns = matrices.shape
    return Placement(
        key=joined("outside", path, parameter or ""),
        path=path,
        tower="outside",
        layer=0,
        role=path,
        shape=(rows, columns),
        rows=(0, rows),
        shared="outside_shared",
        block=columns if parameter is None else 1,
        parameter=parameter,
        experts=matrices.experts,
    )


def _segments(config: FacTConfig, block: Block, linear: Linear) -> Sequence[Segment]:
    is_whole = config.roles is None or set(linear.roles) <= set(config.roles)
    return [linear.whole] if is_whole and not FORMATS[config.format].cuts_fused_linears else linear.segments


def _is_chosen(config: FacTConfig, path: str, segment: Segment) -> bool:
    if config.roles is None:
        return True
    asked = [role in config.roles for role in segment.roles]
    if any(asked) and not all(asked):
        raise ValueError(
            f"{path} holds {', '.join(segment.roles)} in rows that cannot be told apart: name all of them in roles, "
            "or none"
        )
    return any(asked)


def _check_not_guessed(config: FacTConfig, block: Block, linear: Linear) -> None:
    if linear.is_guessed and set() < set(linear.roles) & set(config.roles or ()) < set(linear.roles):
        raise ValueError(
            f"the parts of {type(block.module).__name__}.{linear.path} may not be equal, so roles cannot choose among "
            "them: give its Family a dict of the roles' widths"
        )


def choose(config: FacTConfig, blocks: Sequence[Block]) -> Choice:
    _check_all_found("towers", config.towers, {block.tower for block in blocks})
    blocks = [block for block in blocks if config.towers is None or block.tower in config.towers]
    roles = {role for block in blocks for linear in (*block.linears, *block.experts) for role in linear.roles}
    _check_all_found("roles", config.roles, roles)
    placements: list[Placement] = []
    left_out: dict[str, str] = {}
    taken: set[tuple[nn.Module, str | None]] = set()
    for block in blocks:
        readings = readings_in(block.module, [linear.path for linear in block.linears])
        for linear in (*block.linears, *block.experts):
            _check_not_guessed(config, block, linear)
            layer = block.module.get_submodule(linear.path)
            segments = _segments(config, block, linear)
            offered = zip(placements_of(block, linear, segments), segments, strict=True)
            path = joined(block.path, linear.path, linear.parameter or "")
            chosen = [placement for placement, segment in offered if _is_chosen(config, path, segment)]
            trains_whole = linear.parameter and any(is_within(path, head) for head in config.head or ())
            if not chosen or trains_whole or (layer, linear.parameter) in taken:
                continue
            if linear.parameter is None:
                reason = why_not_adaptable(layer, readings.get(linear.path))
            else:
                reason = why_no_overlay(layer, linear.parameter)
            if reason:
                left_out[path] = reason
                continue
            placements += chosen
            taken.add((layer, linear.parameter))
        if config.roles is None and block.family not in USER_FAMILIES:
            stacks = {f"{stack.path}.{stack.parameter}" for stack in block.experts}
            others = {path: what for path, what in lookalikes_in(block.module).items() if path not in stacks}
            left_out |= {f"{block.path}.{path}": what for path, what in others.items()}
    message = f"FacT cannot adapt {listed(left_out)}" if left_out else None
    if not placements:
        raise ValueError(message)
    return Choice(placements, message)
