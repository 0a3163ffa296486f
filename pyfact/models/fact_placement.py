"""Where FacT's factors go."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import nn

from ..config import FacTConfig
from ..nn.fact import FacTAttention, FacTLinear
from ..nn.factors import Binding, shared_factors, slot_factors
from ..nn.frozen import PLAIN_ATTENTIONS, PLAIN_LINEARS
from .blocks.fused import FusedBlock
from .family import USER_FAMILIES, Block, module_at, weight_of
from .fusion import fuse
from .holder import Holder


def _check_adaptable(layer: nn.Module, path: str, parts: int) -> None:
    if type(layer) not in (*PLAIN_LINEARS, *PLAIN_ATTENTIONS) or "forward" in vars(layer):
        kind = f"{type(layer).__name__} with its own forward" if "forward" in vars(layer) else type(layer).__name__
        raise ValueError(
            f"{path} is a {kind}; FacT adapts plain nn.Linear layers, not quantised, offloaded or wrapped ones"
        )
    if isinstance(layer, nn.MultiheadAttention) and (
        parts != 3 or layer.in_proj_weight is None or layer.bias_k is not None or layer.add_zero_attn
    ):
        raise ValueError(f"{path} is an nn.MultiheadAttention that is not plain self-attention with the roles q, k, v")
    if not weight_of(layer).is_floating_point() or weight_of(layer).shape[0] % parts:
        raise ValueError(f"the weight of {path} must be floating-point, with rows that divide among its {parts} roles")


def _check_all_found(field: str, asked: Sequence[str] | None, found: set[str]) -> None:
    if missing := [name for name in asked or () if name not in found]:
        raise ValueError(f"{field} names {', '.join(missing)}, but this model has only {', '.join(sorted(found))}")


def _forward_checking_calls(block: nn.Module, paths: list[str], *args: object, **kwargs: object) -> object:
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


def _check_first_call(holder: Holder, block: Block, paths: list[str]) -> None:
    """A block that runs fused has no need of it: that was checked against its own forward."""
    standing = vars(block.module).get("forward")
    fused = getattr(standing, "__self__", None)
    if standing is None or (isinstance(fused, FusedBlock) and isinstance(fused.description, str)):
        holder.adapted_blocks[block.module] = holder.adapted_blocks[block.module] or str(
            getattr(fused, "description", "")
        )
        holder.override(block.module, "forward", functools.partial(_forward_checking_calls, block.module, paths))


def plan_fact(holder: Holder, config: FacTConfig, blocks: Sequence[Block]) -> Callable[[], None]:
    """Gives the holder its factors, and returns the step that changes the model."""
    _check_all_found("towers", config.towers, {block.tower for block in blocks})
    blocks = [block for block in blocks if config.towers is None or block.tower in config.towers]
    bindings: dict[nn.Module, Binding | None] = {}
    found: set[str] = set()
    for block in blocks:
        for path in block.family.linears:
            layer, roles = module_at(block.module, path), block.family.roles_of(path)
            if layer is None:
                continue
            found.update(roles)
            chosen = [role for role in roles if config.roles is None or role in config.roles]
            if not chosen:
                continue
            _check_adaptable(layer, f"{block.path}.{path}", len(roles))
            holder.adapted_blocks[block.module] = None if config.fuse_blocks else "fuse_blocks is off"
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
            holder.rebind(layer, FacTAttention if isinstance(layer, nn.MultiheadAttention) else FacTLinear, binding)
        adapted = [block for block in blocks if block.module in holder.adapted_blocks]
        if config.fuse_blocks:
            fuse(holder, adapted)
        for block in adapted:
            if block.layer == 0 and block.family in USER_FAMILIES:
                always_called = [
                    p for p in block.family.linears if not block.family.roles_of(p)[0].startswith("cross_")
                ]
                _check_first_call(holder, block, [p for p in always_called if module_at(block.module, p) in bindings])

    return attach
