"""A pre-norm block with its norms, GELU and residuals folded into the FacT kernels."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from .. import backends
from ..nn.fact import FacTLinear, attend
from ..nn.factors import Switch
from ..ops import checks
from ..ops.factored import Prologue, draw_mask, factored_linear, mask_width
from .family import Block, PreNorm, class_name, find, package_of

_NORMS = ("torch.nn.modules.normalization.LayerNorm", "timm.layers.norm.LayerNorm")
_GELUS = ("transformers.activations.GELUActivation", "timm.layers.activations.GELU")
# Keywords that transformers hands down to a block, and that the block's arithmetic ignores.
_INERT = ("num_items_in_batch", "return_dict", "output_hidden_states", "interpolate_pos_encoding")


def _linears(block: Block, *roles: str) -> list[Any]:
    paths = [path for role in roles for path in block.family.linears if role in block.family.roles_of(path)]
    return [find(block.module, path) for path in dict.fromkeys(paths)]


def _explained(module: nn.Module, known: Sequence[Any], package: str) -> bool:
    """Whether a module holds nothing beyond the known layers and those that can be idle."""
    if any(module is layer for layer in known) or type(module) in (nn.Identity, nn.Dropout):
        return True
    children = list(module.children())
    plain = bool(children) and package_of(module) == package and not list(module.parameters(recurse=False))
    return plain and all(_explained(child, known, package) for child in children)


def can_fuse(block: Block) -> bool:
    layout = block.family.layout
    if (
        not isinstance(layout, PreNorm)
        or layout.heads is None
        or class_name(type(block.module)) != block.family.block_name
    ):
        return False
    attention, linears = find(block.module, layout.attention), _linears(block, "q", "k", "v", "o")
    square = [(block.width, block.width)] * 4, [(3 * block.width, block.width), (block.width, block.width)]
    return (
        all(type(linear) in (nn.Linear, FacTLinear) for linear in linears)
        and [tuple(linear.weight.shape) for linear in linears] in square
        and isinstance(find(block.module, layout.heads), int)
        and _explained(attention, linears, package_of(block.module))
    )


def _kind(module: Any) -> str:
    """The prologue that stands in for a module, if there is one."""
    name = class_name(type(module))
    if name in _NORMS and len(module.normalized_shape) == 1 and module.bias is not None:
        return "layer_norm"
    return "gelu" if name in _GELUS or (type(module) is nn.GELU and module.approximate == "none") else "none"


def _idle(module: nn.Module) -> bool:
    if isinstance(module, nn.Dropout):
        return not module.training or module.p == 0
    return isinstance(module, nn.Identity)


def _hooked(module: nn.Module) -> bool:
    return bool(
        module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    )


def _through(modules: Sequence[nn.Module], x: Tensor) -> Tensor:
    for module in modules:
        x = module(x)
    return x


class FusedBlock:
    """Stands in for a block's `forward`. Whenever it might not do the same, the block's own forward runs."""

    def __init__(self, block: Block, switch: Switch) -> None:
        layout, module = block.family.layout, block.module
        assert isinstance(layout, PreNorm) and layout.heads is not None
        self.block, self.switch = module, switch
        self.norm1, self.norm2, self.mlp = (find(module, path) for path in (layout.norm1, layout.norm2, layout.mlp))
        self.after_attention = [find(module, path) for path in layout.after_attention]
        self.after_mlp = [find(module, path) for path in layout.after_mlp]
        self.qkv, self.out = _linears(block, "q", "k", "v"), _linears(block, "o")
        self.heads = find(module, layout.heads)
        self.scale = find(module, layout.attention_scale) if layout.attention_scale else None
        owner, _, self.dropout_name = (layout.attention_dropout or "").rpartition(".")
        self.dropout_owner = module.get_submodule(owner)
        self.library_config = find(module.get_submodule(layout.heads.rpartition(".")[0]), "config")

        self.up, self.down = _linears(block, "gate", "up"), _linears(block, "down")
        self.activation = find(module, layout.activation) if layout.activation else None
        self.plain_mlp = (
            self.activation is not None
            and len(self.up) == len(self.down) == 1
            and self.up[0].weight.shape == self.down[0].weight.shape[::-1]
            and self.up[0].weight.shape[1] == block.width
            and _explained(self.mlp, [*self.up, self.activation, *self.down], package_of(module))
        )
        self.kinds = [_kind(before) for before in (self.norm1, self.norm2, self.activation)]
        skipped = [find(module, layout.attention), *([self.mlp] if self.plain_mlp else [])]
        self.dropouts = [inner for outer in skipped for inner in outer.modules() if isinstance(inner, nn.Dropout)]
        self.members = [
            (parent, name, child, type(child)) for parent in module.modules() for name, child in parent.named_children()
        ]

    def _can_run(self, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
        extras = [*args[1:], *(value for name, value in kwargs.items() if name not in _INERT)]
        if not (self.switch.on and args) or any(extra is not None and extra is not False for extra in extras):
            return False
        if torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks:
            return False
        if self.library_config is not None and self.library_config._attn_implementation not in ("sdpa", "eager"):
            return False
        for parent, name, child, cls in self.members:
            if (
                getattr(parent, name) is not child
                or type(child) is not cls
                or _hooked(child)
                or "forward" in child.__dict__
            ):
                return False
        return all(_idle(dropout) for dropout in self.dropouts)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if not self._can_run(args, kwargs):
            return type(self.block).forward(self.block, *args, **kwargs)
        x = args[0]
        qkv = _project(self.qkv, x, self.norm1, self.kinds[0])
        q, k, v = qkv if len(qkv) == 3 else qkv[0].chunk(3, -1)
        dropout = getattr(self.dropout_owner, self.dropout_name) if self.dropout_name and self.block.training else 0.0
        mixed = attend(q, k, v, heads=self.heads, dropout=dropout, scale=self.scale)
        h = _join(x, self.after_attention, self.out, mixed)
        if not self.plain_mlp:
            return h + _through([self.norm2, self.mlp, *self.after_mlp], h)
        (wide,) = _project(self.up, h, self.norm2, self.kinds[1])
        return _join(h, self.after_mlp, self.down, wide, self.activation, self.kinds[2])


def _join(
    stream: Tensor,
    after: Sequence[nn.Module],
    linears: Sequence[Any],
    x: Tensor,
    before: Any = None,
    kind: str = "none",
) -> Tensor:
    """stream + after(linear(before(x))). Under autocast the stream is wider than the kernel's output."""
    if stream.dtype == x.dtype and all(_idle(module) for module in after):
        return _project(linears, x, before, kind, stream)[0]
    return stream + _through(after, _project(linears, x, before, kind)[0])


def _project(linears: Sequence[Any], x: Tensor, before: Any, kind: str, residual: Tensor | None = None) -> list[Tensor]:
    """Each linear on before(x), plus the residual. Several linears share one down-projection."""
    adapted = [linear for linear in linears if isinstance(linear, FacTLinear)]
    if not adapted or (kind == "layer_norm" and (before.weight.requires_grad or before.bias.requires_grad)):
        kind = "none"
    if kind == "none" and before is not None:
        x = before(x)
    if not adapted:
        return [linear(x) if residual is None else residual + linear(x) for linear in linears]

    binding, training = adapted[0].binding, adapted[0].training
    slots = [slot for layer in linears for slot in (layer.binding.slots if isinstance(layer, FacTLinear) else [None])]
    update, config = binding.update(slots), binding.config
    weights, biases = [linear.weight for linear in linears], [linear.bias for linear in linears]
    prologue = Prologue(kind, before.weight, before.bias, before.eps) if kind == "layer_norm" else Prologue(kind)
    frozen, factors = {"weight": weights[0], "bias": biases[0]}, {"u": update.down, "norm_bias": prologue.bias}
    checks.check_tensors(x=x, **frozen, **factors)
    checks.check_width(x, weights[0].shape[1], "weight")
    dtype = checks.compute_dtype("x", x, frozen, factors)

    # One mask per adapted linear, so that a seed drops the same entries with and without fusion.
    width, keep = mask_width(update, weights[0].shape[0]), None
    if training and config.dropout:
        masks: list[Any] = [draw_mask(x, width, config.dropout, True) for _ in adapted]
        spare = masks[0]
        masks = [masks.pop(0) if isinstance(linear, FacTLinear) else spare for linear in linears]
        keep = masks[0] if len(masks) == 1 else torch.cat(masks, 1)
    return factored_linear(
        x,
        weights,
        biases,
        update,
        keep=keep,
        dropout=config.dropout,
        scale=config.scale,
        dtype=dtype,
        backend=backends.choose(f"{config.format}_linear", None, x.device, dtype),
        prologue=prologue,
        residual=residual,
    )
