"""Puts the fused forward into the blocks of an adapter, with the hooks that spare them unread work."""

import functools
from collections.abc import Iterable, Mapping, Sequence

from torch import nn
from torch.utils.hooks import RemovableHandle

from .blocks import unread
from .blocks.fused import Adapters, FusedBlock, description_for
from .family import Block, module_at
from .holder import Holder


def fuse(holder: Holder, blocks: Sequence[Block], adapters: Mapping[nn.Module, Adapters] | None = None) -> None:
    last: dict[str, tuple[Block, FusedBlock]] = {}
    for block in blocks:
        if description_for(block) is None:
            holder.adapted_blocks[block.module] = "the kernels know no layout for it"
            continue
        fused = FusedBlock(block, holder.switch, holder.op, (adapters or {}).get(block.module))
        if "forward" not in vars(fused.host):
            holder.override(fused.host, "forward", fused.forward)
            last[block.tower] = block, fused
    holder.hooks += spare_unread_tokens(last.values())


def spare_unread_tokens(last_blocks: Iterable[tuple[Block, FusedBlock]]) -> list[RemovableHandle]:
    """Has each classifier tell its tower's last block how many tokens it reads."""
    hooks = []
    for block, fused in last_blocks:
        if reader := unread.Reader.of(block):
            fused.is_last = True
            hooks.append(reader.ancestors[0].register_forward_pre_hook(reader.announce, with_kwargs=True))
    return hooks


def anchor_gradients(holder: Holder, blocks: Sequence[Block]) -> None:
    """For the towers that have an adapter. The others then keep nothing for a backward pass."""
    stacks = {block.ancestors[-1]: block for block in reversed(blocks) if block.module in holder.adapted_blocks}
    for first in stacks.values():
        if first.is_discovered and hasattr(first.module, "gradient_checkpointing"):
            # Older versions of transformers run a block's own hooks inside its checkpoint.
            outer = [module for module in first.ancestors if not isinstance(module, nn.ModuleList)][-1]
            hooked = first.module if type(first.module).__call__ is nn.Module.__call__ else outer
            anchor = functools.partial(unread.require_input_gradient, first.module)
            holder.hooks.append(hooked.register_forward_pre_hook(anchor, with_kwargs=True))
    for block in blocks:
        path = block.family.embeddings if block.layer == 0 and block.module in holder.adapted_blocks else None
        found = [module for ancestor in block.ancestors if path and (module := module_at(ancestor, path)) is not None]
        if found:
            holder.hooks.append(found[-1].register_forward_hook(unread.require_gradient))
