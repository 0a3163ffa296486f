"""The small modules of a block whose arithmetic the kernels know."""

import copy
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...compat.dispatch import without_modes
from ...compat.modules import BUFFERS, PARAMETERS, buffer_table, parameter_table
from ...nn.factors import tensor_of
from ..discovery.family import class_name
from ..state.masters import half_dtype_of

_NORMS = ("torch.nn.modules.normalization.LayerNorm", "timm.layers.norm.LayerNorm")
_ACTIVATIONS = {
    "torch.nn.modules.activation.ReLU": "relu",
    "torch.nn.modules.activation.SiLU": "silu",
    "timm.layers.activations.GELU": "gelu",
    "timm.layers.activations.GELUTanh": "gelu_tanh",
    "timm.layers.activations.QuickGELU": "quick_gelu",
    "transformers.activations.GELUActivation": "gelu",
    "transformers.activations.GELUTanh": "gelu_tanh",
    "transformers.activations.NewGELUActivation": "gelu_tanh",
    "transformers.activations.QuickGELUActivation": "quick_gelu",
    "transformers.activations.SiLUActivation": "silu",
}
_GAINS = {
    "timm.layers.layer_scale.LayerScale": "gamma",
    "timm.models.vision_transformer.LayerScale": "gamma",
    "transformers.models.dinov2.modeling_dinov2.Dinov2LayerScale": "lambda1",
}
_DROP_PATHS = {
    "timm.layers.drop.DropPath": "drop_prob",
    "torchvision.ops.stochastic_depth.StochasticDepth": "p",
    "transformers.models.dinov2.modeling_dinov2.Dinov2DropPath": "drop_prob",
}


class Rms(NamedTuple):
    eps_name: str
    adds_one: bool  # Gemma stores its gain less one


def _copy_with(module: nn.Module, tensors: Mapping[str, Tensor | None]) -> nn.Module:
    trial = copy.copy(module)
    vars(trial).update({PARAMETERS: tensors, BUFFERS: {}})
    return trial


@torch.no_grad()
def _rms(module: nn.Module) -> Rms | None:
    """Each model has an RMSNorm class of its own, so a copy of the module is tried against the formula."""
    names = [name for name in ("variance_epsilon", "eps") if isinstance(vars(module).get(name), float)]
    tensors = [name for name, tensor in (parameter_table(module) | buffer_table(module)).items() if tensor is not None]
    if not (type(module).__name__.lower().endswith("rmsnorm") and names and tensors == ["weight"]):
        return None
    *others, width = tensor_of(module, "weight").shape
    x, gain = torch.arange(3.0 * width, device="cpu").view(3, width).sin().add(0.3).split([2, 1])
    trial = _copy_with(module, {"weight": gain[0]})
    vars(trial)[names[0]] = 0.5
    try:
        y = type(module).forward(trial, x)
    except (TypeError, RuntimeError):
        return None
    fitting = [
        one for one in (False, True) if torch.allclose(y, F.rms_norm(x, (width,), gain[0] + one, 0.5), atol=1e-5)
    ]
    return Rms(names[0], fitting[0]) if fitting and not others else None


class Part:
    """A module, and what it is to the kernels. Its settings are read on each call."""

    def __init__(self, module: nn.Module) -> None:
        name = class_name(type(module))
        self.module = module
        self.is_norm = name in _NORMS and len(getattr(module, "normalized_shape", ())) == 1
        self.rms = _rms(module)
        self.is_dropout, self.is_identity = type(module) is nn.Dropout, type(module) is nn.Identity
        self.is_torch_gelu, self.activation_name = type(module) is nn.GELU, _ACTIVATIONS.get(name)
        self.gain_name = _GAINS.get(name)
        self.rate_name = "p" if self.is_dropout else _DROP_PATHS.get(name)
        self.result_dtypes: dict[tuple[object, ...], torch.dtype] = {}

    @torch.compiler.assume_constant_result
    def result_dtype(self, given: torch.dtype, of_gain: torch.dtype, device: torch.device) -> torch.dtype:
        """What a norm or a LayerScale returns here and now.

        That differs by class, by device, by autocast and by torch's version, so a copy of the module is tried.
        """
        casts = device.type != "meta" and torch.is_autocast_enabled(device.type)
        of_gain = half_dtype_of(self.module) or of_gain
        key = given, of_gain, device.type, casts and torch.get_autocast_dtype(device.type)
        if key not in self.result_dtypes:
            with without_modes(), torch.no_grad():  # a checkpoint's two runs must show the same ops
                own = parameter_table(self.module) | buffer_table(self.module)
                like = torch.empty(0, dtype=of_gain, device=device)
                ones = {name: t if t is None else like.new_ones(t.shape) for name, t in own.items()}
                trial = _copy_with(self.module, ones)
                x = torch.ones(1, 1, len(tensor_of(trial, self.gain_name or "weight")), dtype=given, device=device)
                self.result_dtypes[key] = type(trial).forward(trial, x).dtype
        return self.result_dtypes[key]

    @property
    def activation(self) -> str | None:
        if self.is_torch_gelu:
            return "gelu" if self.module.approximate == "none" else "gelu_tanh"
        return self.activation_name

    @property
    def gain(self) -> Tensor | None:
        return None if self.gain_name is None else getattr(self.module, self.gain_name)

    @property
    def rate(self) -> float:
        """The share that a dropout or a drop-path drops now."""
        return getattr(self.module, self.rate_name) if self.rate_name is not None and self.module.training else 0.0

    @property
    def is_idle(self) -> bool:
        return self.is_identity or (self.rate_name is not None and self.rate == 0)

    def start_dropping(self, rate: float) -> None:
        """For a dropout in a probe's copy."""
        vars(self.module).update(p=rate, training=True)


class _DropoutCall(nn.Module):
    owner: nn.Module
    name: str

    def __init__(self, owner: nn.Module, name: str) -> None:
        super().__init__()
        vars(self).update(owner=owner, name=name)  # the owner is no child

    def forward(self, x: Tensor) -> Tensor:
        return F.dropout(x, getattr(self.owner, self.name), self.owner.training)


class InlineDropout(Part):
    """A forward's own call of `F.dropout`, at the rate that an attribute of its module holds."""

    def __init__(self, owner: nn.Module, name: str) -> None:
        super().__init__(_DropoutCall(owner, name))
        self.owner = owner
        self.name = self.rate_name = name
        self.is_dropout = True

    @property
    def rate(self) -> float:
        return getattr(self.owner, self.name) if self.owner.training else 0.0

    def start_dropping(self, rate: float) -> None:
        vars(self.owner).update({self.name: rate, "training": True})


def parts(modules: Iterable[nn.Module | None]) -> tuple[Part, ...]:
    """In the order in which they run."""
    found: list[Part] = []
    for module in modules:
        if type(module) is nn.Sequential:
            found += parts(module)
        elif module is not None:
            found.append(Part(module))
    return tuple(found)
