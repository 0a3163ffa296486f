"""An adapter's change to a parameter that is no adapted linear's: experts, a router, a convolution or a table.

The module's own code runs. Meanwhile the parameter's name gives the changed tensor, since an instance's attribute is
found before its parameter.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from .. import routes
from ..ambient import Switch
from ..compat.modules import Convolution, parameter_table
from ..compat.transformers import multiplies_with_torch
from ..executor import needs_plain_ops
from ..numerics import round_at_random, sum_dtype
from .binding import Binding
from .dora import DoraBinding
from .factors import Factors
from .overlaid import Changed, LowRankSum, Overlaid, WithRows

_RANK_UNIT = 8  # a grouped product takes rows of a multiple of 16 bytes


class Matrices(NamedTuple):
    """What a parameter holds."""

    experts: int | None  # how many, if it is a stack
    shape: tuple[int, int]  # [out, in] of each
    is_transposed: bool  # it is stored as [in, out]


def is_look_up(module: nn.Module) -> bool:
    """Whether an embedding gives its table's rows, at most scaled, as Gemma's does."""
    is_known = type(module) is nn.Embedding or (isinstance(module, nn.Embedding) and hasattr(module, "embed_scale"))
    return is_known and module.max_norm is None


def _has_transposed_experts(module: nn.Module) -> bool:
    """Most of transformers' say so. Llama 4's show it by the width that lies between their two stacks."""
    first, second = map(parameter_table(module).get, ("gate_up_proj", "down_proj"))
    if hasattr(module, "is_transposed") or first is None or second is None:
        return bool(getattr(module, "is_transposed", False))
    return first.shape[1:] == (second.shape[2], 2 * second.shape[1])


def matrices_in(module: nn.Module, shape: Sequence[int]) -> Matrices:
    """For a parameter of this shape. A linear has an overlay only as the head that is tied to an embedding."""
    if isinstance(module, Convolution):
        return Matrices(None, (shape[0], math.prod(shape[1:])), False)
    is_stack = len(shape) == 3
    is_transposed = _has_transposed_experts(module) if is_stack else isinstance(module, nn.Embedding | nn.Linear)
    rows, columns = shape[-2:]
    return Matrices(
        shape[0] if is_stack else None, (columns, rows) if is_transposed else (rows, columns), is_transposed
    )


def _is_traced() -> bool:
    return torch.compiler.is_compiling() or needs_plain_ops()


@dataclass(eq=False)
class Overlay:
    module: nn.Module
    name: str
    switch: Switch

    def __post_init__(self) -> None:
        self.lent: list[Tensor] = []  # one for each call that is under way
        self.beneath: Tensor | None = None  # the rounded copy of a parameter that trains in fp32

    @property
    def stored(self) -> Tensor:
        stored = parameter_table(self.module)[self.name]
        assert stored is not None
        return stored

    @property
    def owners(self) -> Sequence[Factors | None]:
        """Overlays with the same owners make the same change."""
        raise NotImplementedError

    def on(self, stored: Tensor) -> Changed:
        raise NotImplementedError

    def dense(self, stored: Tensor) -> Tensor:
        return self.on(stored).dense()

    def stand_in(self, stored: Tensor) -> Tensor:
        return Overlaid.of(self.on(stored))

    def merged(self, stored: Tensor, seed: int) -> Tensor:
        """For good."""
        return self.dense(stored)

    def start(self) -> None:
        """Sets those of a new adapter's tensors that come from the backbone."""
        raise NotImplementedError

    def why_not_for(self, shape: Sequence[int]) -> str | None:
        """Why it does not fit a parameter of this shape."""
        raise NotImplementedError

    def lend(self, as_dense: bool = False) -> None:
        settings = self.module.__dict__
        if not self.lent:
            self.beneath = settings.get(self.name)
        stored = self.stored if self.beneath is None else self.beneath
        self.lent.append(self.dense(stored) if as_dense or _is_traced() else self.stand_in(stored))
        settings[self.name] = self.lent[-1]

    def take_back(self) -> None:
        if not self.lent:
            return
        self.lent.pop()
        if self.lent or self.beneath is not None:
            self.module.__dict__[self.name] = self.lent[-1] if self.lent else self.beneath
        else:
            self.module.__dict__.pop(self.name, None)
        if not self.lent:
            self.beneath = None


def _forward_lending(overlays: Sequence[Overlay], as_dense: bool, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    module = overlays[0].module
    lent = []
    try:
        for overlay in overlays:
            overlay.lend(as_dense)
            lent.append(overlay)
        return type(module).forward(module, *args, **kwargs)
    finally:
        for overlay in lent:
            overlay.take_back()


def forward_with(overlays: Sequence[Overlay], /, *args: object, **kwargs: object) -> Any:
    """The forward of the module that these overlays are on."""
    module = overlays[0].module
    if not overlays[0].switch.on:
        return type(module).forward(module, *args, **kwargs)
    routes.on_torch(module, "the model's own code multiplies it, and its update")
    as_dense = not multiplies_with_torch(module)
    if as_dense and torch.is_grad_enabled() and not _is_traced():  # or each layer's sum would be saved
        return checkpoint(_forward_lending, overlays, as_dense, args, kwargs, use_reentrant=False)
    return _forward_lending(overlays, as_dense, args, kwargs)


@dataclass(eq=False)
class PairOverlay(Overlay):
    """Each matrix gains the update of a binding's factors. A stack has the experts in front of each slot's own."""

    binding: Binding
    matrices: Matrices

    @property
    def owners(self) -> Sequence[Factors | None]:
        return self.binding.slots

    def as_matrices(self, stored: Tensor) -> Tensor:
        """A view of [out, in], or of a stack of those."""
        if isinstance(self.module, Convolution):
            return stored.flatten(1)
        return stored.mT if self.matrices.is_transposed else stored

    def on(self, stored: Tensor) -> LowRankSum:
        binding = self.binding
        weight = self.as_matrices(stored)
        left, right = binding.pair(weight.shape[-1], weight.device)
        if self.matrices.experts is not None:
            missing = -right.shape[-2] % _RANK_UNIT
            left, right = F.pad(left, (0, missing)), F.pad(right, (0, 0, 0, missing))
        excess = binding.gains(weight)[..., None] - 1 if isinstance(binding, DoraBinding) else None
        changed = LowRankSum(weight, left, right, excess, binding.strength(self.module.training).dropout)
        return changed.transposed() if self.matrices.is_transposed else changed

    def dense(self, stored: Tensor) -> Tensor:
        return self.on(stored).dense().reshape(stored.shape)

    def stand_in(self, stored: Tensor) -> Tensor:
        return self.dense(stored) if isinstance(self.module, Convolution) else super().stand_in(stored)

    def merged(self, stored: Tensor, seed: int) -> Tensor:
        return round_at_random(self.dense(stored.to(sum_dtype(stored.dtype))), stored.dtype, seed).contiguous()

    def start(self) -> None:
        if isinstance(self.binding, DoraBinding):
            self.binding.start(self.as_matrices(self.stored))

    def why_not_for(self, shape: Sequence[int]) -> str | None:
        offered = matrices_in(self.module, shape)
        if offered == self.matrices:
            return None
        return f"its pair is for a weight of shape {list(self.matrices.shape)}, and this is {list(offered.shape)}"


class TokenRows(Factors):
    """The rows of some tokens, which take the place of a table's own."""

    ids: Tensor

    def __init__(self, like: Tensor, ids: Sequence[int], width: int) -> None:
        super().__init__(like, rows=((len(ids), width), "zeros"))
        self.highest = max(ids)
        self.register_buffer("ids", torch.tensor(ids, device=like.device), persistent=False)


@dataclass(eq=False)
class RowOverlay(Overlay):
    tokens: TokenRows

    @property
    def owners(self) -> Sequence[Factors | None]:
        return [self.tokens]

    def on(self, stored: Tensor) -> WithRows:
        ids = self.tokens.ids.to(stored.device, copy=True)  # DDP writes into a buffer before each forward pass
        return WithRows(stored, ids, self.tokens["rows"].to(stored.device))

    @torch.no_grad()
    def start(self) -> None:
        if self.stored.is_meta and not self.tokens["rows"].is_meta:
            raise ValueError("tokens start from their rows in a table that is offloaded: offload after apply")
        self.tokens["rows"].copy_(self.stored[self.tokens.ids.to(self.stored.device)])

    def why_not_for(self, shape: Sequence[int]) -> str | None:
        if self.tokens.highest < shape[0]:
            return None
        return (
            f"tokens has the id {self.tokens.highest:,}, and the table has {shape[0]:,} rows: call "
            "resize_token_embeddings first"
        )
