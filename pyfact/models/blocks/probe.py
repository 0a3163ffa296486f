"""Checks a description against the block's own forward, once for each kind of block.

It runs on a private copy with random weights, on the CPU, so it touches no cache, no random state
and no tensor of the model. Zero or tiny weights in the model would hide a difference, too.
"""

import copy
from collections.abc import Callable

import torch
from torch import Tensor, nn

from ...compat.modules import CALL, COMPILED_CALL, buffer_table, child_table, parameter_table
from ...compat.transformers import ATTENTION_IMPLEMENTATION
from ...nn.fact import FacTAttention, FacTLinear, FacTReadLinear
from ...nn.frozen import FrozenWeight, shape_of
from ..discovery.family import Block
from ..discovery.layouts import Decoder, OwnAttention
from .run import BlockRun
from .sublayer import Description

TOLERANCE = 1e-4
NARROW = 48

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
    return {block.module.get_submodule(layout.attention)} if isinstance(layout, Decoder) else set()


def _replaced(block: Block, weights: list[FrozenWeight]) -> Shapes:
    """The layers for which plain linears stand in, with their shapes."""
    shapes = {weight.layer: shape_of(weight.layer) for weight in weights if weight.matrix() is None}
    # Such an MLP reads no setting, so a narrow one tells as much, and a large model's takes no gigabytes.
    if block.is_discovered and isinstance(block.family.layout, Decoder | OwnAttention):
        for linear in block.linears:
            layer = block.module.get_submodule(linear.path)
            if {"gate", "up"}.intersection(linear.roles):
                shapes[layer] = NARROW * len(linear.roles), shape_of(layer)[1]
            elif "down" in linear.roles:
                shapes[layer] = shape_of(layer)[0], NARROW
    return shapes


def _stand_in(module: nn.Module, draw: Callable[..., Tensor], replaced: Shapes, left_out: set[nn.Module]) -> nn.Module:
    if module in left_out:
        return _AnyAttention()
    clone = nn.Module().eval()
    settings = {name: value for name, value in vars(module).items() if name not in vars(clone)}
    for ours in ("forward", "feed_forward_chunk", "binding", COMPILED_CALL, CALL):
        settings.pop(ours, None)
    if hasattr(settings.get("config"), ATTENTION_IMPLEMENTATION):
        settings["config"] = copy.deepcopy(settings["config"])
        setattr(settings["config"], ATTENTION_IMPLEMENTATION, "eager")
    if module in replaced:
        clone.weight = nn.Parameter(draw(*replaced[module]) / replaced[module][1] ** 0.5)
        clone.register_parameter("bias", None)
        vars(clone).update(out_features=replaced[module][0], in_features=replaced[module][1])
        clone.__class__ = nn.Linear
        return clone
    vars(clone).update(settings)
    for name, like in (parameter_table(module) | buffer_table(module)).items():
        tensor = None if like is None else draw(*like.shape) / (like.shape[-1] if like.dim() > 1 else 1) ** 0.5
        clone.register_buffer(name, tensor.abs() if tensor is not None and name in buffer_table(module) else tensor)
    for name, child in child_table(module).items():
        child_table(clone)[name] = None if child is None else _stand_in(child, draw, replaced, left_out)
    plain: dict[type, type] = {FacTLinear: nn.Linear, FacTReadLinear: nn.Linear, FacTAttention: nn.MultiheadAttention}
    sharded = hasattr(module, "unshard")
    clone.__class__ = type(module).__bases__[-1] if sharded else plain.get(type(module), type(module))
    return clone


def _compare(block: Block, host_path: str, kind: type[Description], weights: list[FrozenWeight]) -> str | None:
    generator = torch.Generator().manual_seed(0)

    def draw(*shape: int) -> Tensor:
        return torch.empty(shape, dtype=torch.float32).uniform_(-1.7, 1.7, generator=generator)

    copied = _stand_in(block.module, draw, _replaced(block, weights), _left_out(block))
    description, host = kind(block._replace(module=copied)), copied.get_submodule(host_path)
    args, kwargs = description.example(draw)
    call = description.read(args, kwargs)
    if isinstance(call, str):
        return None  # a setting that keeps every call unfused for now, and that says so itself
    for part in (part for sublayer in description.sublayers for part in sublayer.parts):
        if part.is_dropout and block.is_discovered:  # only their masks show where the dropouts stand
            vars(part.module).update(p=0.5, training=True)
    torch.default_generator.manual_seed(0)
    run = BlockRun("reference", torch.float32, torch.device("cpu"))
    run.is_explained = False  # these are not the model's modules
    fused = run(description.sublayers, call)
    torch.default_generator.manual_seed(0)
    own = type(host).forward(host, *args, **kwargs)
    if not isinstance(own, Tensor) or own.shape != fused.shape or not (own - fused).norm() <= TOLERANCE * own.norm():
        return "its forward does not compute what its layout describes"
    return None


def why_not_described(block: Block, host_path: str, description: Description) -> str | None:
    members = [
        (path, type(module), type(module).forward, *(i for i in vars(module).items() if _is_switch(*i)))
        for path, module in block.module.named_modules()
    ]
    key = block.family.layout, tuple(block.family.linears), tuple(members)
    if key not in _verdicts:
        weights = [weight for sublayer in description.sublayers for weight in sublayer.weights]
        try:
            with torch.no_grad(), torch.device("cpu"), torch.autocast("cpu", enabled=False), torch.random.fork_rng([]):
                _verdicts[key] = _compare(block, host_path, type(description), weights)
        except Exception as error:  # whatever a foreign forward raises, it can still run unfused
            _verdicts[key] = f"its layout could not be checked ({type(error).__name__}: {error})"
    return _verdicts[key]


def _is_switch(name: str, value: object) -> bool:
    return isinstance(value, bool | str) and name != "training" and not name.startswith("_")
