"""Where FacT's factors go."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear

from ..config import FacTConfig
from ..nn.fact import FacTAttention, FacTLinear
from ..nn.factors import Binding, shared_factors, slot_factors
from .family import USER_FAMILIES, Block, find, weight_of
from .fused_block import FusedBlock, can_fuse
from .holder import Holder

_LINEARS = (nn.Linear, NonDynamicallyQuantizableLinear, FacTLinear)
_ATTENTIONS = (nn.MultiheadAttention, FacTAttention)


def _check_adaptable(layer: Any, path: str, parts: int) -> None:
    if type(layer) not in (*_LINEARS, *_ATTENTIONS) or "forward" in vars(layer):
        kind = f"{type(layer).__name__} with its own forward" if "forward" in vars(layer) else type(layer).__name__
        raise ValueError(
            f"{path} is a {kind}; FacT adapts plain nn.Linear layers, not quantised, offloaded or wrapped ones"
        )
    if isinstance(layer, _ATTENTIONS) and (
        parts != 3 or weight_of(layer) is None or layer.bias_k is not None or layer.add_zero_attn
    ):
        raise ValueError(f"{path} is an nn.MultiheadAttention that is not plain self-attention with the roles q, k, v")
    if not weight_of(layer).is_floating_point() or weight_of(layer).shape[0] % parts:
        raise ValueError(f"the weight of {path} must be floating-point, with rows that divide among its {parts} roles")


def _check_all_found(field: str, asked: Sequence[str] | None, found: set[str]) -> None:
    if missing := [name for name in asked or () if name not in found]:
        raise ValueError(f"{field} names {', '.join(missing)}, but this model has only {', '.join(sorted(found))}")


def _forward_checking_calls(block: nn.Module, paths: list[str], *args: Any, **kwargs: Any) -> Any:
    """A block's first call: a parent that only reads a linear's weight would skip its update in silence."""
    if torch.compiler.is_compiling():
        return type(block).forward(block, *args, **kwargs)
    called: set[nn.Module] = set()
    hooks = [block.get_submodule(path).register_forward_pre_hook(lambda layer, _: called.add(layer)) for path in paths]
    try:
        output = type(block).forward(block, *args, **kwargs)
    finally:
        for hook in hooks:
            hook.remove()
    if skipped := [path for path in paths if block.get_submodule(path) not in called]:
        raise RuntimeError(
            f"{type(block).__name__} never called {', '.join(skipped)}, so the update would have no effect. "
            "If it reads the weight directly, make it call the layer, or leave that role out."
        )
    vars(block).pop("forward", None)
    return output


def plan_fact(holder: Holder, config: FacTConfig, blocks: Sequence[Block]) -> Callable[[], None]:
    """Gives the holder its factors, and returns the step that changes the model."""
    _check_all_found("towers", config.towers, {block.tower for block in blocks})
    blocks = [block for block in blocks if config.towers is None or block.tower in config.towers]
    bindings: dict[nn.Module, Binding | None] = {}
    found: set[str] = set()
    for block in blocks:
        for path in block.family.linears:
            layer, roles = find(block.module, path), block.family.roles_of(path)
            if layer is None:
                continue
            found.update(roles)
            chosen = [role for role in roles if config.roles is None or role in config.roles]
            if not chosen:
                continue
            _check_adaptable(layer, f"{block.path}.{path}", len(roles))
            weight = weight_of(layer)
            shared = holder.add(f"{block.tower}.stage{block.stage}", shared_factors(config, block.width, weight))
            slots = [
                holder.add(
                    f"{block.tower}.layer{block.layer}.{role}",
                    slot_factors(config, block.width, len(weight) // len(roles), weight),
                )
                if role in chosen
                else None
                for role in roles
            ]
            bindings[layer] = Binding(config, block.width, shared, slots, holder.switch)
            parent = block.module.get_submodule(path.rpartition(".")[0])
            if isinstance(parent, nn.MultiheadAttention):
                _check_adaptable(parent, f"{block.path}.{path.rpartition('.')[0]}", 3)
                bindings.setdefault(parent, None)
    _check_all_found("roles", config.roles, found)

    def attach() -> None:
        for layer, binding in bindings.items():
            holder.rebind(layer, FacTAttention if isinstance(layer, _ATTENTIONS) else FacTLinear, binding)
        for block in blocks:
            if "forward" in vars(block.module):
                continue
            if config.fuse_blocks and can_fuse(block):
                holder.override(block.module, "forward", FusedBlock(block, holder.switch).forward)
            elif block.layer == 0 and block.family in USER_FAMILIES:
                always_called = [
                    p for p in block.family.linears if not block.family.roles_of(p)[0].startswith("cross_")
                ]
                paths = [path for path in always_called if find(block.module, path) in bindings]
                holder.override(
                    block.module, "forward", functools.partial(_forward_checking_calls, block.module, paths)
                )

    return attach
