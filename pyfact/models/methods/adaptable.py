"""Which of a block's layers FacT cannot adapt, and why."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...compat.forwards import has_foreign_forward
from ...compat.modules import has_one_projection, parameter_table
from ...nn.frozen import PLAIN_ATTENTIONS, PLAIN_LINEARS, is_linear, is_plain, shape_of, stored_weight, weight_of
from ...weights import bitsandbytes, torchao
from ...weights.base import is_plain_tensor
from ..discovery.readers import Reading

_FLOATS = torch.float16, torch.bfloat16, torch.float32, torch.float64
_BARE_PROJECTIONS = ("q", "k", "v", "o", "qkv", "w1", "w2", "v1", "gate_up_proj", "gate_proj", "up_proj", "down_proj")

_is_product_by_class: dict[type, bool] = {}


@torch.no_grad()
def _computes_its_product(layer: nn.Module) -> bool:
    """Whether a subclass's forward is x W^T + b. A router's, for one, is not."""
    cls, weight = type(layer), weight_of(layer)
    if cls not in _is_product_by_class and not weight.is_meta:
        x = torch.arange(2 * shape_of(layer)[1], device=weight.device).sin().view(2, -1).to(weight.dtype)
        try:
            with torch.random.fork_rng([x.device] if x.is_cuda else []):
                y = cls.forward(layer, x)
        except (TypeError, RuntimeError, ValueError, IndexError):
            y = None
        product = F.linear(x, weight, getattr(layer, "bias", None)).float()
        fits = isinstance(y, Tensor) and y.shape == product.shape
        _is_product_by_class[cls] = fits and bool((y - product).norm() <= 0.02 * product.norm())
    return _is_product_by_class.get(cls, True)


def why_not_adaptable(layer: nn.Module, reading: Reading | None) -> str | None:
    weight, kind = stored_weight(layer), type(layer).__name__
    if isinstance(layer, nn.MultiheadAttention):
        if not has_one_projection(layer):
            return "its q, k and v are separate parameters"
        return None if type(layer) in PLAIN_ATTENTIONS else f"it is a {kind}, a subclass of nn.MultiheadAttention"
    if bitsandbytes.holds(weight) or torchao.holds(weight):
        return None
    if weight.dtype not in _FLOATS or weight.dim() != 2 or not weight.numel():
        return f"its weight is a {list(weight.shape)} tensor of {weight.dtype}"
    if type(layer) in PLAIN_LINEARS:
        return None
    if reading is not None and reading.is_named:
        return f"it is a {kind} whose parent reads its weight"
    return None if is_plain(layer) or _computes_its_product(layer) else f"its class {kind} computes more than a product"


def why_no_overlay(module: nn.Module, name: str) -> str | None:
    stored = parameter_table(module).get(name)
    if stored is None:
        return f"its {name} is computed, and is no parameter"
    if not is_plain_tensor(stored) or stored.dtype not in _FLOATS:
        return f"its {name} is quantised, as {stored.dtype if is_plain_tensor(stored) else type(stored).__name__}"
    return "it has been given a forward of its own" if has_foreign_forward(module) else None


def lookalikes_in(block: nn.Module) -> dict[str, str]:
    """What serves as a linear without being one, by path, with what it is."""
    found = {}
    for path, module in block.named_modules():
        if is_linear(module):
            continue
        has_features = all(isinstance(vars(module).get(name), int) for name in ("in_features", "out_features"))
        if has_features and not any(map(is_linear, module.modules())):
            found[path] = f"it is a {type(module).__name__}, not an nn.Linear"
            continue
        is_routed = "Expert" in type(module).__name__
        for name, parameter in module.named_parameters(recurse=False):
            if parameter.dim() > 1 and (name in _BARE_PROJECTIONS or (is_routed and "bias" not in name)):
                found[f"{path}.{name}".lstrip(".")] = "it is a bare parameter, not an nn.Linear"
    return found
