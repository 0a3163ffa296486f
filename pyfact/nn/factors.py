"""The modules that own trainable tensors. A shared tensor is registered once; layers refer to its owner."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import backends
from ..backends.calls import Band, Update
from ..config import FacTConfig
from ..formats import FORMATS
from ..formats.base import Grid
from ..numerics import sum_dtype
from ..ops.dense_weight import add_updates
from ..ops.fact import check_layer
from ..ops.factored import Strength, factored_linear


def tensor_of(module: nn.Module, name: str) -> Tensor:
    """`getattr`, without the failed look-up that `nn.Module` makes before it finds a parameter."""
    found = module._parameters.get(name)
    return getattr(module, name) if found is None else found


class Factors(nn.Module):
    """Named tensors, each given as (shape, start). They stay unwritten until `reset_parameters` or a load.

    A start of "zeros" or "ones" fills; a number is the bound of a uniform draw.
    """

    def __init__(self, like: Tensor, **tensors: tuple[Sequence[int], float | str]) -> None:
        super().__init__()
        self.starts = {name: start for name, (_, start) in tensors.items()}
        for name, (shape, _) in tensors.items():
            # An update is too small for half precision to accumulate, so factors are at least fp32.
            empty = torch.empty(tuple(shape), device=like.device, dtype=sum_dtype(like.dtype))
            self.register_parameter(name, nn.Parameter(empty))

    def __getitem__(self, name: str) -> Tensor:
        return tensor_of(self, name)

    def tensors(self) -> dict[str, Tensor]:
        return {name: tensor_of(self, name) for name in self.starts}

    def reset_parameters(self) -> None:
        for name, start in self.starts.items():
            if isinstance(start, str):
                nn.init.constant_(self[name], {"zeros": 0, "ones": 1}[start])
            else:
                nn.init.uniform_(self[name], -start, start)

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={list(self[name].shape)}" for name in self.starts)


def initialize(module: nn.Module) -> None:
    for owner in module.modules():
        if isinstance(owner, Factors):
            owner.reset_parameters()


def shared_factors(config: FacTConfig, block: int, like: Tensor) -> Factors:
    """What all layers of one width share."""
    return Factors(like, **FORMATS[config.format].shared(config.ranks, block))


def slot_factors(config: FacTConfig, block: int, out_features: int, like: Tensor) -> Factors:
    """What one role of one layer has to itself; `like` is its weight."""
    return Factors(like, **FORMATS[config.format].own(config.ranks, block, Grid.of(out_features, like.shape[1], block)))


@dataclass
class Switch:
    """Shared by all the layers of one adapter."""

    on: bool = True


@dataclass(eq=False)
class Binding:
    """A layer's link to its factors. It is no module, so the layer does not register them a second time.

    `slots` has an entry for each equal band of the weight's rows, as in a fused qkv; None leaves that band as it is.
    """

    config: FacTConfig
    block: int
    shared: Factors
    slots: list[Factors | None]
    switch: Switch = field(default_factory=Switch)

    @property
    def adapted(self) -> list[Factors]:
        return [slot for slot in self.slots if slot is not None]

    def factors(self, slots: Sequence[Factors]) -> dict[str, Tensor]:
        """The shared factors, and those of these slots joined."""
        factors = self.shared.tensors()
        for name in slots[0].starts:
            factors[name] = slots[0][name] if len(slots) == 1 else torch.cat([slot[name] for slot in slots])
        return factors

    def updates(self, slots: Sequence[Factors]) -> list[Update[Tensor]]:
        shared = self.shared.tensors()
        return FORMATS[self.config.format].updates([{**shared, **slot.tensors()} for slot in slots])

    def bands(self, out_features: int, first: int = 0) -> list[Band]:
        """The adapted columns. Each slot has its own last partial block, as it would as a linear of its own."""
        width = out_features // len(self.slots)
        if width % self.block == 0 and None not in self.slots:
            return [Band(first, out_features)]
        return [Band(first + index * width, width) for index, slot in enumerate(self.slots) if slot is not None]

    def strength(self, training: bool) -> Strength:
        return Strength(self.config.scale, self.config.dropout if training else 0.0)

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None, training: bool) -> Tensor:
        if not self.switch.on:
            return F.linear(x, weight, bias)
        config, factors = self.config, self.factors(self.adapted)
        dtype = check_layer(x, weight, bias, factors, config.scale, config.dropout)
        return factored_linear(
            x,
            weight,
            bias,
            FORMATS[config.format].updates([factors]),
            bands=self.bands(weight.shape[0]),
            strength=self.strength(training),
            dtype=dtype,
            backend=backends.choose(f"{config.format}_linear", None, x.device, dtype),
        )

    def merged(self, weight: Tensor) -> Tensor:
        """The weight with its update added, in the weight's dtype."""
        backend = backends.choose(f"{self.config.format}_weight", None, weight.device, weight.dtype)
        bands = [
            band if slot is None else add_updates(band, self.updates([slot]), self.config.scale, backend)
            for slot, band in zip(self.slots, weight.chunk(len(self.slots)), strict=True)
        ]
        return bands[0] if len(bands) == 1 else torch.cat(bands)
