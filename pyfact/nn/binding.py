"""A layer's link to its factors, and the ways to add their update to what the layer gives."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import backends
from ..ambient import Switch
from ..calls.operands import Band, joined
from ..calls.updates import Update
from ..config import FacTConfig
from ..executor import needs_plain_ops
from ..formats import FORMATS
from ..ops.dense_weight import add_updates
from ..ops.fact import check_layer
from ..ops.factored import Strength, bands_of_each, factored_linear, plus_updates
from . import quantised
from .devices import brought_to
from .factors import Factors, tensor_of

if TYPE_CHECKING:
    from ..backends.cpp import Cpp

FEW_ROWS = 32  # up to here, describing a call to the executor takes longer than fusing it saves


def shared_factors(config: FacTConfig, block: int, like: Tensor) -> Factors:
    """What all layers of one width share."""
    return Factors(like, **FORMATS[config.format].shared(config.ranks, block))


def slot_factors(
    config: FacTConfig, block: int, shape: tuple[int, int], like: Tensor, rank: int | None = None
) -> Factors:
    """What one role of one layer has to itself. `shape` is that of its rows of the weight."""
    return Factors(like, **FORMATS[config.format].own(config.ranks if rank is None else (rank,), block, *shape))


def is_inference_on_cpu(x: Tensor) -> bool:
    return not torch.is_grad_enabled() and x.is_cpu and not torch.compiler.is_compiling()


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

    @property
    def adapted(self) -> list[Factors]:
        return [slot for slot in self.slots if slot is not None]

    @property
    def is_tapped(self) -> bool:
        return self.shared.is_tapped or self.adapted[0].is_tapped

    def updates(self, slots: Sequence[Factors], device: torch.device | None = None) -> list[Update[Tensor]]:
        """On the device that uses them, which is by default that of the slots."""
        shared = self.shared.tensors()
        roles = [{**shared, **slot.tensors()} for slot in slots]
        if device is None:
            device = list(roles[0].values())[-1].device
        for role in roles:
            for name, factor in role.items():
                if factor.device != device:
                    role[name] = brought_to(device, factor)
        return FORMATS[self.config.format].updates(roles)

    def bands(self, first: int = 0) -> list[Band]:
        """The adapted columns. Each slot has its own last partial block, as it would as a linear of its own."""
        widths = self.widths
        if len(widths) == 1 or (None not in self.slots and not any([width % self.block for width in widths])):
            return [Band(first, sum(widths))]
        return [Band(first + sum(widths[:i]), widths[i]) for i, slot in enumerate(self.slots) if slot is not None]

    def strength(self, training: bool) -> Strength:
        return Strength(self.config.scale, self.config.dropout if training else 0.0)

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None, training: bool) -> Tensor:
        if not self.switch.on:
            return F.linear(x, weight, bias)
        if quantised.is_torchao(weight):
            return self.added(quantised.torchao_linear(x, weight, bias), x, training)
        if cpp := self._cpp_for_few_rows(x, training):
            return self._few_rows(cpp, x, weight, bias)
        if self.is_tapped:
            return self.added(F.linear(x, weight, bias), x, training)
        config, updates = self.config, self.updates(self.adapted, weight.device)
        dtype = check_layer(x, weight, bias, {"the update": updates[0].up}, config.scale, config.dropout)
        return factored_linear(
            x,
            weight,
            bias,
            updates,
            bands=self.bands(),
            strength=self.strength(training),
            dtype=dtype,
            backend=backends.choose(f"{config.format}_linear", None, x.device, dtype),
        )

    def _cpp_for_few_rows(self, x: Tensor, training: bool) -> "Cpp | None":
        """A decoded token or the like skips the executor, and takes one C++ call."""
        if not is_inference_on_cpu(x) or (training and self.config.dropout) or needs_plain_ops():
            return None
        is_few = x.dim() > 0 and 0 < x.numel() <= FEW_ROWS * x.shape[-1]
        is_cpp = is_few and backends.choose("linear", None, x.device, x.dtype) == "cpp"
        return cast("Cpp", backends.load("cpp")) if is_cpp else None

    def _few_rows(self, cpp: "Cpp", x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        updates, dtype = self.updates(self.adapted), x.dtype
        is_usual = dtype == weight.dtype and x.shape[-1] == weight.shape[1] and not torch.is_autocast_enabled("cpu")
        fits = len(updates) == 1 and updates[0].up.dtype == torch.float32
        if not (is_usual and fits and cpp.own_gemm[dtype] and cpp.own_gemm_on_few_rows):
            return self._plus(F.linear(x, weight, bias), x, updates, self.strength(False), cpp)
        y = x.new_empty((*x.shape[:-1], len(weight)))
        cpp.add_update(y, x.contiguous(), updates[0], self.bands(), self.config.scale, weight, bias)
        return y

    def _plus(
        self, y: Tensor, x: Tensor, updates: Sequence[Update[Tensor]], strength: Strength, cpp: "Cpp | None"
    ) -> Tensor:
        if cpp is None or updates[0].up.dtype != torch.float32 or not y.is_contiguous():
            return plus_updates(y, x, updates, self.bands(), strength)
        for update, share in zip(updates, bands_of_each(updates, self.bands()), strict=True):
            cpp.add_update(y, x.contiguous(), update, share, strength.scale)
        return y

    def added(self, y: Tensor, x: Tensor, training: bool) -> Tensor:
        """y, which is the frozen layer's fresh output for x, with the update."""
        strength = self.strength(training)
        x = brought_to(y.device, x)  # a hook sees the input as it was before accelerate moved it
        if self.is_tapped and not needs_plain_ops():
            return self._added_sample_by_sample(y, x, strength)
        return self._plus(y, x, self.updates(self.adapted, y.device), strength, self._cpp_for_few_rows(x, training))

    def _added_sample_by_sample(self, y: Tensor, x: Tensor, strength: Strength) -> Tensor:
        shared = {name: brought_to(x.device, factor) for name, factor in self.shared.for_each_sample(x).items()}
        roles = [{**shared, **slot.for_each_sample(x)} for slot in self.adapted]

        def one(y: Tensor, x: Tensor, roles: list[dict[str, Tensor]]) -> Tensor:
            return plus_updates(y, x, FORMATS[self.config.format].updates(roles), self.bands(), strength)

        return torch.vmap(one, randomness="different")(y, x, roles)

    def merged(self, weight: Tensor) -> Tensor:
        """The [out, in] weight with its update added, in the weight's dtype."""
        weight = weight.dequantize() if quantised.is_torchao(weight) else weight
        backend = backends.choose(f"{self.config.format}_weight", None, weight.device, weight.dtype)
        bands = [
            band if slot is None else add_updates(band, self.updates([slot], weight.device), self.config.scale, backend)
            for slot, band in zip(self.slots, weight.split(self.widths), strict=True)
        ]
        return joined(bands, 0)

    def conv1d_forward(self, layer: nn.Module, x: Tensor) -> Tensor:
        """GPT-2's Conv1D is a linear whose weight is [in, out]."""
        return self.linear(x, tensor_of(layer, "weight").T, tensor_of(layer, "bias"), layer.training)

    def after_forward(self, layer: nn.Module, args: Sequence[Tensor], kwargs: dict[str, Tensor], y: Tensor) -> Tensor:
        """A forward hook, for a layer that we cannot see into."""
        return self.added(y, args[0] if args else next(iter(kwargs.values())), layer.training) if self.switch.on else y
