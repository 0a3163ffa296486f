"""UniAdapter's layers."""

from collections.abc import Sequence
from typing import NamedTuple, TypedDict, Unpack, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import backends, checks, ops, routes
from ..compat.trees import tree_map_only
from ..config import UniAdapterConfig
from ..executor import needs_plain_ops
from ..ops.frames import check_options
from .devices import brought_to
from .factors import Factors, initialize

MODALITIES = ("visual", "text", "cross")


class LayerOptions(TypedDict, total=False):
    """Those of `UniAdapterConfig` that concern one layer."""

    activation: str
    bias: bool
    input_norm: bool
    cross_norm: bool


class BranchWeights(NamedTuple):
    down: Tensor
    ups: tuple[Tensor, ...]
    down_bias: Tensor | None
    up_bias: Tensor | None

    def on(self, device: torch.device) -> "BranchWeights":
        return tree_map_only(Tensor, lambda tensor: brought_to(device, tensor), self)


def _projection(like: Tensor, outputs: int, inputs: int, bias: bool, zero: bool) -> Factors:
    extra = {"bias": ((outputs,), "zeros")} if bias else {}
    return Factors(like, weight=((outputs, inputs), "zeros" if zero else inputs**-0.5), **extra)


def _norm(like: Tensor, width: int) -> Factors:
    return Factors(like, weight=((width,), "ones"), bias=((width,), "zeros"))


def _like(x: Tensor, parameter: Tensor) -> Tensor:
    return brought_to(x.device, parameter).to(x.dtype)


def _normalize(x: Tensor, norm: Factors) -> Tensor:
    return F.layer_norm(x, x.shape[-1:], _like(x, norm["weight"]), _like(x, norm["bias"]))


class UniAdapter(nn.Module):
    """One down-projection, and an up-projection for each of `modalities`. It starts as the identity.

    Cross-modal tokens pass the cross and, if there is one, the text up-projection.
    """

    def __init__(
        self,
        width: int,
        bottleneck: int = 512,
        scale: float = 0.1,
        *,
        modalities: Sequence[str] = MODALITIES,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        _initialize: bool = True,
        **options: Unpack[LayerOptions],
    ) -> None:
        super().__init__()
        config = UniAdapterConfig(bottleneck, scale, **options)
        for modality in modalities:
            checks.check_choice("each of modalities", modality, MODALITIES)
        like = torch.empty(0, device=device, dtype=dtype)
        self.scale, self.activation, self.modalities = scale, config.activation, tuple(modalities)
        self.input_norm = _norm(like, width) if config.input_norm else None
        self.down = _projection(like, bottleneck, width, config.bias, zero=False)
        self.up = nn.ModuleDict(
            {name: _projection(like, width, bottleneck, config.bias, zero=True) for name in modalities}
        )
        self.cross_norm = _norm(like, width) if config.cross_norm and "cross" in modalities else None
        if _initialize:
            initialize(self)

    def _up_names(self, modality: str) -> tuple[str, ...]:
        return ("text", "cross") if modality == "cross" and "text" in self.modalities else (modality,)

    def weights(self, modality: str, device: torch.device | None = None) -> BranchWeights:
        """Towers share an adapter, so it may be used on another device than its own."""
        ups = [cast(Factors, self.up[name]) for name in self._up_names(modality)]
        weights = tuple([up["weight"] for up in ups])
        has_bias = "bias" in self.down.starts
        found = BranchWeights(
            down=self.down["weight"],
            ups=weights,
            down_bias=self.down["bias"] if has_bias else None,
            up_bias=sum([up["bias"] for up in ups[1:]], ups[0]["bias"]) if has_bias else None,
        )
        return found if device is None or device == found.down.device else found.on(device)

    def forward(self, x: Tensor, modality: str, residual: bool | Tensor = True) -> Tensor:
        """x plus the branch of that modality. `residual` may instead be False, or a tensor to add the branch to."""
        checks.check_choice("modality", modality, self.modalities)
        if self.down.is_tapped and not needs_plain_ops():
            return self._sample_by_sample(x, modality, residual)
        weights = self.weights(modality, x.device)
        cross_norm = self.cross_norm if modality == "cross" else None
        if self.input_norm is not None:
            checks.check_width(x, self.down["weight"].shape[1], "the adapter")
            x, residual = _normalize(x, self.input_norm), x if residual is True else residual
        if routes.is_listened_to():
            self._note_route(x)
        y = ops.uniadapter(
            x,
            weights.down,
            weights.ups,
            down_bias=weights.down_bias,
            up_bias=weights.up_bias,
            scale=self.scale if cross_norm is None else 1.0,
            activation=self.activation,
            residual=residual if cross_norm is None else False,
        )
        if cross_norm is None:
            return y
        branch = self.scale * _normalize(y, cross_norm)
        return branch if residual is False else (x if residual is True else residual) + branch

    def _note_route(self, x: Tensor) -> None:
        dtype = checks.autocast_dtype(x) or x.dtype
        routes.on_backend(self, backends.choose("uniadapter", None, x.device, dtype), "adapter")
        for norm in (self.input_norm, self.cross_norm):
            if norm is not None:
                routes.on_torch(norm, "the adapter's kernel has no norm")

    def _sample_by_sample(self, x: Tensor, modality: str, residual: bool | Tensor) -> Tensor:
        paths = ["input_norm", "down", *(f"up.{name}" for name in self._up_names(modality))]
        owners = {path: owner for path, owner in self.named_modules() if path in paths}
        if modality == "cross" and self.cross_norm is not None:
            owners["cross_norm"] = self.cross_norm
        tensors = {
            f"{path}.{name}": tensor
            for path, owner in owners.items()
            for name, tensor in cast(Factors, owner).for_each_sample(x).items()
        }
        branch = torch.vmap(lambda own, row: torch.func.functional_call(self, own, (row, modality, False)))(tensors, x)
        return branch if residual is False else (x if residual is True else residual) + branch


class KeyValueAdapter(nn.Module):
    """The authors' linear update of the cross-attention keys, or values, of every layer in an encoder."""

    def __init__(self, like: Tensor, inputs: int, outputs: int, rank: int) -> None:
        super().__init__()
        self.down = _projection(like, rank, inputs, True, zero=False)
        self.up = _projection(like, outputs, rank, True, zero=True)
        self.gain = Factors(like, scale=((1,), "ones"))

    def forward(self, states: Tensor) -> Tensor:
        for projection in (self.down, self.up):
            states = F.linear(states, _like(states, projection["weight"]), _like(states, projection["bias"]))
        return _like(states, self.gain["scale"]) * states


class FrameAwareAttention(nn.Module):
    """`pyfact.ops.pfa` as a layer. It has no parameters."""

    def __init__(self, temperature: float = 1.0, normalize: str = "sum") -> None:
        super().__init__()
        check_options(temperature, normalize)
        self.temperature, self.normalize = temperature, normalize

    def forward(
        self,
        frames: Tensor,
        text_cls: Tensor,
        mask: Tensor | None = None,
        *,
        frame_cls: Tensor | None = None,
        return_weights: bool = False,
    ) -> Tensor | tuple[Tensor, Tensor]:
        return ops.pfa(
            frames,
            text_cls,
            mask=mask,
            temperature=self.temperature,
            frame_cls=frame_cls,
            normalize=self.normalize,
            return_weights=return_weights,
        )

    def extra_repr(self) -> str:
        return f"temperature={self.temperature}, normalize={self.normalize!r}"
