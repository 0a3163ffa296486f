"""A layer's link to its factors, and its call when it runs outside a fused block."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import backends, checks, routes, weights
from ..ambient import Switch
from ..calls import Backend
from ..calls.operands import Band, joined
from ..calls.updates import Update
from ..config import FacTConfig
from ..executor import needs_plain_ops, run
from ..formats import FORMATS, as_pair, block_diagonal
from ..numerics import without_autocast
from ..ops.dense_weight import add_updates
from ..ops.fact import check_layer
from ..ops.factored import Strength, bands_of_each, lone_call
from ..weights import Weight, bitsandbytes, called, int8, torchao
from ..weights.base import Kind, is_plain_tensor
from ..weights.int8 import Int8Weight
from . import int8 as int8_products
from .decoding import KeptCall, backend_at_once
from .devices import brought_to
from .factors import Factors, tensor_of

# Why a layer is called for its product.
OPAQUE = "its class or its forward is not a plain linear's"
TAPPED = "its factors have a hook, as for per-sample gradients"


def shared_factors(config: FacTConfig, block: int, like: Tensor) -> Factors:
    """What all layers of one width share."""
    return Factors(like, **FORMATS[config.format].shared(config.ranks, block))


def slot_factors(
    config: FacTConfig,
    block: int,
    shape: tuple[int, int],
    like: Tensor,
    rank: int | None = None,
    experts: int | None = None,
) -> Factors:
    """What one role of one layer has to itself. `shape` is that of its rows of the weight."""
    own = FORMATS[config.format].own(config.ranks if rank is None else (rank,), block, *shape)
    stack = () if experts is None else (experts,)
    return Factors(like, **{name: factor._replace(shape=(*stack, *factor.shape)) for name, factor in own.items()})


@dataclass(eq=False)
class Binding:
    """It is no module, so the layer does not register the factors a second time.

    `slots` has an entry for each band of the weight's rows, as in a fused qkv; None leaves that band as it is.
    """

    config: FacTConfig
    block: int
    shared: Factors
    slots: list[Factors | None]
    widths: tuple[int, ...]  # of those bands
    switch: Switch = field(default_factory=Switch)
    is_stacked: bool = False  # each slot has its factors once for each expert, along their first axis
    why_called: ClassVar[str | None] = None  # why a fused block leaves the layer to its own call

    def __post_init__(self) -> None:
        self.adapted = [slot for slot in self.slots if slot is not None]
        self.own_bands = tuple(self.bands())
        self.kept_call = KeptCall()

    @property
    def is_tapped(self) -> bool:
        return self.shared.is_tapped or self.adapted[0].is_tapped

    def _roles(self, slots: Sequence[Factors]) -> list[dict[str, Tensor]]:
        shared = self.shared.tensors()
        return [{**shared, **slot.tensors()} for slot in slots]

    def _roles_on(self, slots: Sequence[Factors], device: torch.device | None) -> list[dict[str, Tensor]]:
        """On the device that uses them, which is by default that of the slots."""
        roles = self._roles(slots)
        if device is None:
            device = list(roles[0].values())[-1].device
        for role in roles:
            for name, factor in role.items():
                if factor.device != device:
                    role[name] = brought_to(device, factor)
        return roles

    def updates(self, slots: Sequence[Factors], device: torch.device | None = None) -> list[Update[Tensor]]:
        return FORMATS[self.config.format].updates(self._roles_on(slots, device))

    def pair(self, columns: int, device: torch.device | None = None) -> tuple[Tensor, Tensor]:
        """(B, A), whose product is the scaled update of the whole weight, or of each expert's."""
        roles = self._roles_on(self.adapted, device)
        like = list(roles[0].values())[-1]

        def of_one(own: list[dict[str, Tensor]]) -> tuple[Tensor, Tensor]:
            updates = [FORMATS[self.config.format].updates([role]) for role in own]
            pairs = [
                (like.new_zeros(width, 0), like.new_zeros(0, columns))
                if slot is None
                else as_pair(updates.pop(0), width, columns)
                for slot, width in zip(self.slots, self.widths, strict=True)
            ]
            return self.config.multiplier * block_diagonal([b for b, _ in pairs]), joined([a for _, a in pairs], 0)

        with without_autocast(like.device):
            if not self.is_stacked:
                return of_one(roles)
            axes = [{name: None if name in self.shared.starts else 0 for name in role} for role in roles]
            return torch.vmap(of_one, in_dims=(axes,))(roles)

    def bands(self, first: int = 0) -> list[Band]:
        """The adapted columns. Each slot has its own last partial block, as it would as a linear of its own."""
        widths = self.widths
        if len(widths) == 1 or (None not in self.slots and not any([width % self.block for width in widths])):
            return [Band(first, sum(widths))]
        return [Band(first + sum(widths[:i]), widths[i]) for i, slot in enumerate(self.slots) if slot is not None]

    def strength(self, training: bool) -> Strength:
        return Strength(self.config.multiplier, self.config.dropout if training else 0.0)

    def linear(self, x: Tensor, stored: Tensor, bias: Tensor | None, training: bool) -> Tensor:
        """For a layer that is no more than its product with `stored`, which is [out, in]."""
        if isinstance(stored, Int8Weight):
            return self._int8_linear(x, stored, bias, training)
        if not self.switch.on:
            return F.linear(x, stored, bias)
        if is_plain_tensor(stored) and (y := self._at_once(x, Weight(stored), bias, training)) is not None:
            return y
        weight = self._operand(None, stored, x)
        if not isinstance(weight, str):
            return self._adapted(x, weight, bias, training)
        multiply = torchao.own_product if torchao.holds(stored) else F.linear
        return self._added(multiply(x, stored, bias), x, training, weight)

    def _int8_linear(self, x: Tensor, stored: Int8Weight, bias: Tensor | None, training: bool) -> Tensor:
        if not self.switch.on:
            return int8_products.product(x, stored, bias)
        backend = None if training and self.config.dropout else backend_at_once(x)
        if backend is not None and (y := self._int8_at_once(backend, x, stored, bias)) is not None:
            return y
        if self.is_tapped:
            return self._added(int8_products.product(x, stored, bias), x, training, TAPPED)
        return self._adapted(x, int8.operand(None, stored, None), bias, training)

    def _int8_at_once(self, backend: Backend, x: Tensor, stored: Int8Weight, bias: Tensor | None) -> Tensor | None:
        """Describing the operands takes as long as this product, so the description is kept."""
        if x.shape[-1] != stored.codec.shape[1] or not x.is_floating_point():
            return None
        if torch.is_autocast_enabled("cpu"):
            x = x.to(checks.autocast_dtype(x))
        small = [tensor for owner in (self.shared, *self.adapted) for tensor in owner.tensors().values()]
        small += [] if bias is None else [bias]
        frozen = stored.integers, stored.scales
        key = backend, self.config.multiplier, stored.codec, *map(Tensor.data_ptr, (*small, *frozen))
        if (call := self.kept_call.get(key)) is not None:
            return call(x)
        weight = int8.operand(None, stored, None)
        updates = FORMATS[self.config.format].updates(self._roles(self.adapted))
        shares = bands_of_each(updates, self.own_bands)
        if len(updates) > 1:
            return backend.linear_at_once(x, weight, bias, updates, shares, self.config.multiplier)
        prepared = backend.prepared_at_once(weight, bias, updates[0], shares[0], self.config.multiplier)
        if prepared is None:
            return None
        self.kept_call.keep(key, prepared, small, frozen)
        return prepared.call(x)

    def bitsandbytes_forward(self, layer: nn.Module, x: Tensor) -> Tensor:
        if not self.switch.on:
            return type(layer).forward(layer, x)
        weight = self._operand(layer, tensor_of(layer, "weight"), x, bitsandbytes)
        if not isinstance(weight, str):
            return self._adapted(x, weight, tensor_of(layer, "bias"), layer.training)
        return self._added(type(layer).forward(layer, x), x, layer.training, weight)

    def _operand(
        self, layer: nn.Module | None, stored: Tensor, x: Tensor, kind: Kind | None = None
    ) -> Weight[Tensor] | str:
        if self.is_tapped:
            return TAPPED
        if kind is None and is_plain_tensor(stored):
            return Weight(stored)
        if needs_plain_ops():
            return "it is being exported or transformed"
        return weights.operand(layer, stored, checks.autocast_dtype(x) or x.dtype, x.shape[:-1], kind)

    def _at_once(
        self, x: Tensor, weight: Weight[Tensor] | None, addend: Tensor | None, training: bool
    ) -> Tensor | None:
        """None unless the back end takes this call without a node."""
        backend = None if training and self.config.dropout else backend_at_once(x)
        if backend is None:
            return None
        updates = FORMATS[self.config.format].updates(self._roles(self.adapted))  # no factor is moved to a CPU
        shares = bands_of_each(updates, self.own_bands)
        return backend.linear_at_once(x, weight, addend, updates, shares, self.config.multiplier)

    def _adapted(
        self, x: Tensor, weight: Weight[Tensor], bias: Tensor | None, training: bool, product: Tensor | None = None
    ) -> Tensor:
        """x weight^T + bias, or a called weight's `product`, with the update."""
        frozen = weight.values if product is None else product
        assert frozen is not None
        updates = self.updates(self.adapted, frozen.device)
        dtype = self._checked_dtype(x, weight, bias, updates[0]) if product is None else product.dtype
        backend = backends.choose(f"{self.config.format}_linear", None, x.device, dtype)
        routes.on_backend(self, backend, "linear", weight.codec.name if weight.codec else None)
        strength = self.strength(training)
        call = lone_call(
            x, weight, bias, updates, bands=self.own_bands, strength=strength, dtype=dtype, product=product
        )
        return run(call, backend)[0]

    def _checked_dtype(
        self, x: Tensor, weight: Weight[Tensor], bias: Tensor | None, update: Update[Tensor]
    ) -> torch.dtype:
        factors = {"the update": update.up}
        if weight.codec is None:
            assert weight.values is not None
            return check_layer(x, weight.values, bias, factors, self.config.multiplier, self.config.dropout)
        checks.check_tensors(x=x, bias=bias, **factors)
        checks.check_width(x, weight.shape[1], "weight")
        return checks.autocast_dtype(x) or x.dtype

    def _added(self, y: Tensor, x: Tensor, training: bool, reason: str) -> Tensor:
        """y, which is the frozen layer's fresh output for x, with the update. `reason` is why the layer was called."""
        routes.on_torch(self, reason)
        x = brought_to(y.device, x).to(y.dtype)  # a hook sees the input as it was before accelerate moved it
        if (total := self._at_once(x, None, y, training)) is not None:  # the extension checks the sizes
            return total
        weight = called.weight(sum(self.widths), x.shape[-1])
        if y.shape[:-1] != x.shape[:-1] or y.shape[-1] != weight.shape[0]:
            raise ValueError(f"an adapted linear of {weight.shape[0]} outputs gave {list(y.shape)} for {list(x.shape)}")
        if self.is_tapped and not needs_plain_ops():
            return self._added_sample_by_sample(y, x, weight, self.strength(training))
        return self._adapted(x, weight, None, training, product=y)

    def _added_sample_by_sample(self, y: Tensor, x: Tensor, weight: Weight[Tensor], strength: Strength) -> Tensor:
        shared = {name: brought_to(x.device, factor) for name, factor in self.shared.for_each_sample(x).items()}
        roles = [{**shared, **slot.for_each_sample(x)} for slot in self.adapted]

        def one(y: Tensor, x: Tensor, roles: list[dict[str, Tensor]]) -> Tensor:
            updates = FORMATS[self.config.format].updates(roles)
            call = lone_call(
                x, weight, None, updates, bands=self.own_bands, strength=strength, dtype=y.dtype, product=y
            )
            return run(call, "reference")[0]

        return torch.vmap(one, randomness="different")(y, x, roles)

    def merged(self, weight: Tensor) -> Tensor:
        """The [out, in] weight with its update added, in the weight's dtype."""
        weight = weights.dequantised(None, weight)
        backend = backends.choose(f"{self.config.format}_weight", None, weight.device, weight.dtype)
        bands = [
            band
            if slot is None
            else add_updates(band, self.updates([slot], weight.device), self.config.multiplier, backend)
            for slot, band in zip(self.slots, weight.split(self.widths), strict=True)
        ]
        return joined(bands, 0)

    def conv1d_forward(self, layer: nn.Module, x: Tensor) -> Tensor:
        """GPT-2's Conv1D is a linear whose weight is [in, out]."""
        stored = tensor_of(layer, "weight")
        return self.linear(x, stored if int8.holds(stored) else stored.T, tensor_of(layer, "bias"), layer.training)

    def after_forward(
        self, layer: nn.Module, args: Sequence[Tensor], kwargs: Mapping[str, Tensor], y: Tensor
    ) -> Tensor:
        """A forward hook, for a layer that we cannot see into."""
        if not self.switch.on:
            return y
        return self._added(y, args[0] if args else next(iter(kwargs.values())), layer.training, OPAQUE)
