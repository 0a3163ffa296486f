"""The modules that own trainable tensors. A shared tensor is registered once; layers refer to its owner."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import ops, reference
from ..config import FacTConfig
from ..kernels.calls import ceil_div, sum_dtype
from ..ops.fact import matrix_batch_update
from ..ops.factored import Update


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
        return getattr(self, name)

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


def _xavier(fan_in: int, fan_out: int) -> float:
    return math.sqrt(6 / (fan_in + fan_out))


def shared_factors(config: FacTConfig, block: int, like: Tensor) -> Factors:
    """What all layers of one width share."""
    if config.format == "matrix_batch":
        return Factors(like)
    r1, r2 = config.ranks[-2:]
    core = {"core": (config.ranks, _xavier(r1, r2))} if config.format == "tucker" else {}
    return Factors(like, u=((block, r1), _xavier(block, r1)), v=((block, r2), "zeros"), **core)


def slot_factors(config: FacTConfig, block: int, out_features: int, like: Tensor) -> Factors:
    """What one role of one layer has to itself; `like` is its weight."""
    slices, first = (ceil_div(out_features, block), ceil_div(like.shape[1], block)), config.ranks[0]
    if config.format == "tt":
        return Factors(like, core=((*slices, *config.ranks), _xavier(*config.ranks)))
    if config.format == "tucker":
        return Factors(like, p=((*slices, first), _xavier(first, first)))
    return Factors(like, u=((*slices, block, first), _xavier(block, first)), v=((*slices, block, first), "zeros"))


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

    def factors(self, slots: Sequence[Factors | None]) -> tuple[Tensor, ...]:
        """The factors of these bands, in the order that the format's op takes them."""

        def stacked(name: str) -> Tensor:
            if len(slots) == 1 and slots[0] is not None:
                return slots[0][name]
            like = [slot[name] for slot in slots if slot is not None][0]
            return torch.cat([torch.zeros_like(like) if slot is None else slot[name] for slot in slots])

        if self.config.format == "tt":
            return self.shared["u"], stacked("core"), self.shared["v"]
        if self.config.format == "tucker":
            return self.shared["u"], self.shared["core"], self.shared["v"], stacked("p")
        return stacked("u"), stacked("v")

    def update(self, slots: Sequence[Factors | None]) -> Update:
        factors = self.factors(slots)
        if self.config.format == "matrix_batch":
            return matrix_batch_update(*factors)
        core = factors[1] if self.config.format == "tt" else reference.tucker_core(factors[1], factors[3])
        return Update(factors[0], core, factors[2])

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None, training: bool) -> Tensor:
        if not self.switch.on:
            return F.linear(x, weight, bias)
        parts = len(self.slots)
        if parts == 1 or weight.shape[0] // parts % self.block == 0:
            return self._bands(self.slots, x, weight, bias, training)
        # Each band has its own last partial block, as it would as a linear of its own.
        biases = [None] * parts if bias is None else bias.chunk(parts)
        bands = zip(self.slots, weight.chunk(parts), biases, strict=True)
        return torch.cat(
            [F.linear(x, w, b) if slot is None else self._bands([slot], x, w, b, training) for slot, w, b in bands], -1
        )

    def _bands(
        self, slots: Sequence[Factors | None], x: Tensor, weight: Tensor, bias: Tensor | None, training: bool
    ) -> Tensor:
        config, op = self.config, getattr(ops, f"{self.config.format}_linear")
        return op(x, weight, bias, *self.factors(slots), scale=config.scale, dropout=config.dropout, training=training)

    def merged(self, weight: Tensor) -> Tensor:
        """The weight with its update added, in the weight's dtype."""
        bands, scale = [], self.config.scale
        for slot, band in zip(self.slots, weight.chunk(len(self.slots)), strict=True):
            if slot is not None:
                factors = [factor.to(sum_dtype(weight.dtype)) for factor in self.factors([slot])]
                if self.config.format == "matrix_batch":
                    band = reference.add_blocks(band, factors[1], factors[0], scale)
                else:
                    band = getattr(ops, f"{self.config.format}_weight")(band, *factors, scale=scale)
            bands.append(band)
        return torch.cat(bands)
