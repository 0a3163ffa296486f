"""Checks a description against the block's own forward, once for each kind of block.

It runs on a private copy with random weights, on the CPU, so it touches no cache, no random state
and no tensor of the model. Zero or tiny weights in the model would hide a difference, too.
"""

import copy

import torch
from torch import Tensor, nn

from ...compat.transformers import ATTENTION_IMPLEMENTATION
from ...nn.frozen import FrozenWeight, shape_of
from ..discovery.family import Block
from ..discovery.layouts import AroundAttention, OwnAttention
from . import copies
from .copies import NARROW
from .sublayer import Description

Shapes = dict[nn.Module, tuple[int, int]]

_verdicts: dict[tuple[object, ...], str | None] = {}


class _AnyAttention(nn.Module):
    """Stands in for an attention that stays the model's. Each of its arguments shows in its output."""

    def forward(self, hidden_states: Tensor, **others: object) -> tuple[Tensor, None]:
        given = [len(name) * value for name, value in others.items() if isinstance(value, Tensor)]
        return (hidden_states.roll(1, 1) + sum(given)).sin(), None


def _left_out(block: Block) -> set[nn.Module]:
    """The modules that are no part of the comparison."""
    layout = block.family.layout
    if isinstance(layout, OwnAttention):
        host = f"{layout.mlp}."
        paths = {f"{path}.": module for path, module in block.module.named_modules() if path}
        return {module for path, module in paths.items() if not (path.startswith(host) or host.startswith(path))}
    return set(map(block.module.get_submodule, layout.attentions if isinstance(layout, AroundAttention) else ()))


def _replaced(block: Block, weights: list[FrozenWeight]) -> Shapes:
    """The layers for which plain linears stand in, with their shapes."""
    unread = [weight.layer for weight in weights if weight.matrix() is None]
    shapes = {layer: shape_of(layer) for layer in unread if not isinstance(layer, nn.MultiheadAttention)}
    # Such an MLP reads no setting, so a narrow one tells as much, and a large model's takes no gigabytes.
    if block.is_discovered and isinstance(block.family.layout, AroundAttention | OwnAttention):
        for linear in block.linears:
            layer = block.module.get_submodule(linear.path)
            if {"gate", "up"}.intersection(linear.roles):
                shapes[layer] = NARROW * len(linear.roles), shape_of(layer)[1]
            elif "down" in linear.roles:
                shapes[layer] = shape_of(layer)[0], NARROW
    return shapes


def _compare(block: Block, host_path: str, kind: type[Description], weights: list[FrozenWeight]) -> str | None:
    draw = copies.drawing()
    given: dict[nn.Module, nn.Module] = {module: _AnyAttention() for module in _left_out(block)}
    given |= {layer: copies.linear_like(layer, shape, draw) for layer, shape in _replaced(block, weights).items()}
    copied = copies.copy_of(block.module, draw, given)
    for module in copied.modules():
        if hasattr(config := vars(module).get("config"), ATTENTION_IMPLEMENTATION):
            vars(module)["config"] = config = copy.deepcopy(config)
            setattr(config, ATTENTION_IMPLEMENTATION, "eager")
    description, host = kind(block._replace(module=copied)), copied.get_submodule(host_path)
    args, kwargs = description.example(draw)
    call = description.read(args, kwargs)
    if isinstance(call, str):
        return None  # a setting that keeps every call unfused for now, and that says so itself
    for part in (part for sublayer in description.sublayers for part in sublayer.parts):
        if part.is_dropout and block.is_discovered:  # only their masks show where the dropouts stand
            part.start_dropping(0.5)
    fused = copies.fused(description.sublayers, call)
    torch.default_generator.manual_seed(0)
    own = type(host).forward(host, *args, **kwargs)
    return None if copies.agree(own, fused) else "its forward does not compute what its layout describes"


def why_not_described(block: Block, host_path: str, description: Description) -> str | None:
    members = [
        (path, type(module), type(module).forward, *(i for i in vars(module).items() if _is_switch(*i)))
        for path, module in block.module.named_modules()
    ]
    key = block.family.layout, tuple(block.family.linears), tuple(members)
    if key not in _verdicts:
        weights = [weight for sublayer in description.sublayers for weight in sublayer.weights]
        try:
            with copies.apart():
                _verdicts[key] = _compare(block, host_path, type(description), weights)
        except Exception as error:  # whatever a foreign forward raises, it can still run unfused
            _verdicts[key] = f"its layout could not be checked ({type(error).__name__}: {error})"
    return _verdicts[key]


def _is_switch(name: str, value: object) -> bool:
    return isinstance(value, bool | str) and name != "training" and not name.startswith("_")
