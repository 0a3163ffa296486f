"""Private copies of a model's modules, with random weights and on the CPU, on which a probe runs the model's code."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn

from ...compat.dispatch import without_modes
from ...compat.modules import CALL, COMPILED_CALL, buffer_table, child_table, parameter_table
from ...nn.fact import FacTAttention, FacTLinear, FacTReadLinear
from .run import BlockRun
from .sublayer import BlockCall, Sublayer

TOLERANCE = 1e-4
NARROW = 48

Draw = Callable[..., Tensor]  # takes a shape


@contextlib.contextmanager
def apart() -> Iterator[None]:
    """From the caller's random state, gradients, device, autocast and dispatch modes."""
    uncast = torch.autocast("cpu", enabled=False)
    with without_modes(), torch.no_grad(), torch.device("cpu"), uncast, torch.random.fork_rng([]):
        yield


def drawing() -> Draw:
    generator = torch.Generator().manual_seed(0)
    return lambda *shape: torch.empty(shape, dtype=torch.float32).uniform_(-1.7, 1.7, generator=generator)


def linear_like(layer: nn.Module, shape: tuple[int, int], draw: Draw) -> nn.Module:
    """A plain linear of this shape, whatever the layer's class and storage."""
    clone = nn.Module().eval()
    clone.weight = nn.Parameter(draw(*shape) / shape[1] ** 0.5)
    clone.register_parameter("bias", None if getattr(layer, "bias", None) is None else nn.Parameter(draw(shape[0])))
    vars(clone).update(out_features=shape[0], in_features=shape[1])
    clone.__class__ = nn.Linear
    return clone


def copy_of(module: nn.Module, draw: Draw, given: Mapping[nn.Module, nn.Module]) -> nn.Module:
    """It has no hooks and no adapter, and shares the module's settings. `given` stand in for some of its members."""
    if module in given:
        return given[module]
    clone = nn.Module().eval()
    settings = {name: value for name, value in vars(module).items() if name not in vars(clone)}
    for ours in ("forward", "feed_forward_chunk", "ff_chunk", "binding", COMPILED_CALL, CALL):
        settings.pop(ours, None)
    vars(clone).update(settings)
    for name, like in (parameter_table(module) | buffer_table(module)).items():
        tensor = None if like is None else draw(*like.shape) / (like.shape[-1] if like.dim() > 1 else 1) ** 0.5
        clone.register_buffer(name, tensor.abs() if tensor is not None and name in buffer_table(module) else tensor)
    for name, child in child_table(module).items():
        child_table(clone)[name] = None if child is None else copy_of(child, draw, given)
    plain: dict[type, type] = {FacTLinear: nn.Linear, FacTReadLinear: nn.Linear, FacTAttention: nn.MultiheadAttention}
    sharded = hasattr(module, "unshard")
    clone.__class__ = type(module).__bases__[-1] if sharded else plain.get(type(module), type(module))
    return clone


def fused(sublayers: Sequence[Sublayer], call: BlockCall) -> Tensor:
    """What the sublayers describe, from seed 0."""
    torch.default_generator.manual_seed(0)
    run = BlockRun("reference", torch.float32, torch.device("cpu"))
    run.is_explained = False  # these are not the model's modules
    return run(sublayers, call)


def agree(own: object, described: Tensor) -> bool:
    if not isinstance(own, Tensor) or own.shape != described.shape:
        return False
    return bool((own - described).norm() <= TOLERANCE * own.norm())
