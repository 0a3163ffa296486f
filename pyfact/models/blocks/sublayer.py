"""A block as a list of sublayers, and one call of it in terms that do not depend on its library."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor, nn

from ...nn.frozen import FrozenWeight
from ..discovery.family import Block, package_of
from .parts import Part

Arguments = tuple[tuple[object, ...], dict[str, object]]


class Unfusable(Exception):
    """A block holds something that its description leaves out."""


@dataclass(eq=False)
class Attention:
    projections: tuple[FrozenWeight, ...]  # q, k and v, or one that gives all three
    head_norms: tuple[Part, ...] = ()  # of each head's q and k
    cross: bool = False
    draw_order: tuple[int, ...] = ()  # of the projections' dropout masks, if not as they stand

    @property
    def width(self) -> int:
        """Of all heads together."""
        layer = self.projections[0].layer
        return getattr(layer, "embed_dim", None) or vars(layer)["out_features"] * len(self.projections) // 3


@dataclass(eq=False)
class Mlp:
    projections: tuple[FrozenWeight, ...]  # if gated, the gate's columns come first
    activation: Part
    gated: bool = False


@dataclass(eq=False)
class Sublayer:
    """y = norm_after(x + after(output(between(mixer(norm_before(x))))))

    A mixer that is a module is one that we cannot see into. It has its own output projection.
    """

    mixer: Attention | Mlp | nn.Module
    output: FrozenWeight | None
    norm_before: Part | None = None
    between: tuple[Part, ...] = ()
    after: tuple[Part, ...] = ()
    norm_after: Part | None = None
    has_residual: bool = True
    opened: "Sublayer | None" = None  # with the insides of its attention, for calls in which the model's need not run

    @property
    def weights(self) -> list[FrozenWeight]:
        inner = self.mixer.projections if isinstance(self.mixer, Attention | Mlp) else ()
        return [*inner, *([self.output] if self.output else [])]

    @property
    def parts(self) -> list[Part]:
        mixer = self.mixer
        inner = (
            mixer.head_norms if isinstance(mixer, Attention) else [mixer.activation] if isinstance(mixer, Mlp) else []
        )
        return [part for part in (self.norm_before, *inner, *self.between, *self.after, self.norm_after) if part]


class Attending(NamedTuple):
    """How an attention mixes its tokens on this call."""

    heads: int
    scale: float | None
    dropout: float
    mask: Tensor | None = None
    causal: bool = False
    explicit: bool = False  # the model multiplies the scores out, so its attention has second derivatives
    key_heads: int | None = None  # of k and of v, if they may be fewer
    head_width: int | None = None  # if the projections' widths do not tell it
    cap: float | None = None
    ranges: Tensor | None = None  # of keys, in the place of a mask
    cos: Tensor | None = None
    sin: Tensor | None = None
    interleaved: bool = False
    store: Callable[..., Tensor] | None = None  # puts k and v, from the attention's sources, into an empty cache


class ModelAttention(Protocol):
    """The model's own attention, from its input and the attended states to the mixed values."""

    reason: str  # why it runs

    def __call__(self, hidden: Tensor, states: Tensor | None) -> Tensor: ...


class BlockCall(NamedTuple):
    hidden: Tensor
    attending: Attending | ModelAttention | None = None
    states: Tensor | None = None  # without them, a cross-attention sublayer is left out
    cross_attending: Attending | ModelAttention | None = None
    rates: tuple[float, ...] = ()  # of the dropouts that are no modules, which a snapshot cannot see


class Description(Protocol):
    """One kind of block. Making one raises `Unfusable` if the block does not fit."""

    def __init__(self, block: Block) -> None: ...

    @property
    def sublayers(self) -> Sequence[Sublayer]: ...

    @property
    def unnamed_dropouts(self) -> Sequence[Part]:
        """The description has no place for them, so they must be idle."""

    def read(self, args: Sequence[object], kwargs: Mapping[str, object]) -> BlockCall | str:
        """The call that the block's forward got, or why that must run itself."""

    def example(self, draw: Callable[..., Tensor]) -> Arguments:
        """Arguments for the block's forward that reach every sublayer. `draw` takes a shape."""


class Setting:
    """An attribute that is read on each call, so that a later change of it counts."""

    def __init__(self, block: nn.Module, path: str) -> None:
        owner, _, self.name = path.rpartition(".")
        self.owner = block.get_submodule(owner)

    def exists(self) -> bool:
        return hasattr(self.owner, self.name)

    def number(self) -> float:
        return getattr(self.owner, self.name)


def weights_for(block: Block, *roles: str) -> tuple[FrozenWeight, ...]:
    paths = [linear.path for role in roles for linear in block.linears if role in linear.roles]
    return tuple(FrozenWeight(block.module.get_submodule(path)) for path in dict.fromkeys(paths))


def leftovers(container: nn.Module, named: Iterable[nn.Module], package: str) -> list[nn.Module]:
    """The modules in a container that are neither named, nor plain holders of others."""
    named = list(named)
    if any(container is module for module in named) or type(container) is nn.Identity:
        return []
    children = list(container.children())
    if not children or package_of(container) != package or list(container.parameters(recurse=False)):
        return [container]
    return [module for child in children for module in leftovers(child, named, package)]


def modules_of(sublayer: Sublayer) -> list[nn.Module]:
    return [*(weight.layer for weight in sublayer.weights), *(part.module for part in sublayer.parts)]


def is_given(value: object) -> bool:
    return value is not None and value is not False


def by_name(args: Sequence[object], kwargs: Mapping[str, object], names: Sequence[str]) -> dict[str, object]:
    """The arguments that were given a value, under their names."""
    given = {names[index] if index < len(names) else f"number {index + 1}": arg for index, arg in enumerate(args)}
    return {name: value for name, value in {**given, **kwargs}.items() if is_given(value)}


def why_not_mask(mask: object, hidden: Tensor, keys: int, heads: int, explicit: bool) -> str | None:
    if mask is None:
        return None
    if not isinstance(mask, Tensor) or not 2 <= mask.dim() <= 4 or mask.shape[-1] != keys:
        return "its attention mask is not a tensor with an entry for each key"
    for size, full in zip(mask.shape[::-1][1:], (hidden.shape[1], heads, hidden.shape[0]), strict=False):
        if size != full and size != 1:
            return "its attention mask does not fit the tokens"
    if not (mask.is_floating_point() or (mask.dtype == torch.bool and not explicit)):
        return f"its attention mask is of {mask.dtype}"
    return "its attention mask needs a gradient" if mask.requires_grad and torch.is_grad_enabled() else None
