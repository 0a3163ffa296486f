"""The check that a user's own block calls its adapted linears."""

import functools

import torch
from torch import nn

from ..blocks.fused import FusedBlock
from ..discovery.family import Block
from ..state.holder import Holder


def _forward_checking_calls(block: nn.Module, paths: list[str], *args: object, **kwargs: object) -> object:
    """A block's first call: the update of a linear that is neither called nor read would be skipped in silence."""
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
            "Make it call the layer, or leave that role out."
        )
    vars(block).pop("forward", None)
    return output


def check_first_call(holder: Holder, block: Block, paths: list[str]) -> None:
    """A block that runs fused has no need of it: that was checked against its own forward."""
    standing = vars(block.module).get("forward")
    fused = getattr(standing, "__self__", None)
    if standing is None or (isinstance(fused, FusedBlock) and isinstance(fused.description, str)):
        holder.adapted_blocks[block.module] = holder.adapted_blocks[block.module] or str(
            getattr(fused, "description", "")
        )
        holder.override(block.module, "forward", functools.partial(_forward_checking_calls, block.module, paths))
