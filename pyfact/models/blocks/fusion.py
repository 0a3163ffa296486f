"""Puts the fused forward into the blocks of an adapter, with the hooks that spare them unread work."""

from collections.abc import Iterable, Mapping, Sequence

from torch import nn
from torch.utils.hooks import RemovableHandle

from ...compat.forwards import forward_name, has_foreign_forward
from ..discovery.family import Block, module_at
from ..state.holder import Holder
from . import unread
from .anchors import place_anchors
from .fused import Adapters, FusedBlock, description_for


def fuse(holder: Holder, blocks: Sequence[Block], adapters: Mapping[nn.Module, Adapters] | None = None) -> None:
    last: dict[str, tuple[Block, FusedBlock]] = {}
    for block in blocks:
        if description_for(block) is None:
            holder.adapted_blocks[block.module] = "the kernels know no layout for it"
            continue
        fused = FusedBlock(block, holder.switch, holder.op, (adapters or {}).get(block.module))
        if not has_foreign_forward(fused.host):
            holder.override(fused.host, "forward", fused.forward)
            last[block.tower] = block, fused
    holder.hooks += spare_unread_tokens(last.values())


def forget_weights(blocks: Iterable[Block]) -> None:
    """Drops the runs that fused blocks have kept, which hold on to the weights that they read."""
    for module in (module for block in blocks for module in block.module.modules()):
        fused = getattr(vars(module).get(forward_name(module)), "__self__", None)
        if isinstance(fused, FusedBlock) and fused.watch is not None:
            fused.watch.kept = None


def spare_unread_tokens(last_blocks: Iterable[tuple[Block, FusedBlock]]) -> list[RemovableHandle]:
    """Has each classifier tell its tower's last block how many tokens it reads."""
    hooks = []
    for block, fused in last_blocks:
        if reader := unread.Reader.of(block):
            fused.is_last = True
            hooks.append(reader.ancestors[0].register_forward_pre_hook(reader.announce, with_kwargs=True))
    return hooks


def anchor_gradients(holder: Holder, blocks: Sequence[Block]) -> None:
    """Readies the model for activation checkpoints, whoever makes them."""
    holder.hooks += place_anchors(blocks, [block for block in blocks if block.module in holder.adapted_blocks])
    model = blocks[0].ancestors[0]
    heads = [*(module_at(model, path) for path in holder.head_paths.values()), *holder.originals.heads.values()]
    for module in [model, *heads] if heads else ():
        if isinstance(module, nn.Module):
            holder.hooks.append(module.register_forward_pre_hook(holder.switch.refuse_other_state))
