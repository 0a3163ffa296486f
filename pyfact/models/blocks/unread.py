"""Work that nobody reads: the last block's tokens that the head ignores."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import nn

from ...compat.modules import child_table, has_global_hooks
from ...compat.transformers import LOSS_FUNCTION
from ..discovery.family import Block, class_name
from .sublayer import Arguments
from .watch import is_as_written, is_hooked

KEPT_TOKENS = "pyfact_kept_tokens"  # a keyword that transformers hands down from the classifier to each block


@dataclass(eq=False)
class Reader:
    """A classifier that reads only the first tokens of its last block, and the modules that lie between the two."""

    tokens: int
    ancestors: Sequence[nn.Module]  # from the classifier down to the list of blocks
    block: nn.Module

    @staticmethod
    def of(last: Block) -> "Reader | None":
        for depth, ancestor in enumerate(last.ancestors):
            if tokens := last.family.readers.get(class_name(type(ancestor))):
                return Reader(tokens, last.ancestors[depth:], last.module)
        return None

    def _sees_other_tokens(self, module: nn.Module, name: str) -> bool:
        if name == "embeddings" or any(module is ancestor for ancestor in self.ancestors):
            return False
        known = name == "pooler" or type(module) is nn.LayerNorm
        return not (known and _runs_as_written(module))

    def announce(self, root: nn.Module, args: tuple[object, ...], kwargs: dict[str, object]) -> Arguments | None:
        """A pre-hook of the classifier. A keyword, unlike a flag, is still there when a checkpoint is recomputed."""
        if torch.compiler.is_compiling() or has_global_hooks() or is_hooked(self.block):
            return None
        if kwargs.get("output_hidden_states") or getattr(root.config, "output_hidden_states", False):
            return None
        inner, blocks = self.ancestors[1:-1], self.ancestors[-1]
        if type(root).__module__.partition(".")[0] != "transformers" or {"forward", LOSS_FUNCTION} & vars(root).keys():
            return None
        chain = [*self.ancestors, self.block]
        linked = all(
            any(c is child for c in parent.children()) for parent, child in zip(chain, chain[1:], strict=False)
        )
        order = list(child_table(blocks).values())
        if not (linked and is_as_written(type(root)) and order.index(self.block) == len(order) - 1):
            return None
        if not all(map(_runs_as_written, inner)):
            return None
        if any(self._sees_other_tokens(child, name) for parent in inner for name, child in parent.named_children()):
            return None
        return args, {**kwargs, KEPT_TOKENS: self.tokens}


def _runs_as_written(module: nn.Module) -> bool:
    from_library = type(module).__module__.partition(".")[0] in ("torch", "transformers")
    return from_library and is_as_written(type(module)) and not is_hooked(module) and "forward" not in vars(module)
