"""Work that nobody reads: the first block's input gradient, and the last block's tokens that the head ignores."""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ..family import Block, class_name
from .sublayer import Arguments
from .watch import has_global_hooks, is_as_written, is_hooked

KEPT_TOKENS = "pyfact_kept_tokens"  # a keyword that transformers hands down from the classifier to each block
_ANCHOR = "_pyfact_anchor"
_LONGEST_WALK = 64


def require_gradient(module: nn.Module, _: object, output: Tensor | tuple[Tensor, ...]) -> object:
    """Reentrant checkpointing skips the backward pass of a block none of whose inputs requires a gradient."""
    if torch.compiler.is_compiling() or not torch.is_grad_enabled():
        return None
    # transformers may add a hook like this one, which makes a leaf that BLIP then changes in place. A copy is no leaf.
    alone = len(module._forward_hooks) == 1
    if alone and not module.training:
        return None
    first = output[0] if isinstance(output, tuple) else output
    is_anchor = alone and not first.requires_grad
    copied = first.requires_grad_().clone()
    if is_anchor:
        setattr(first, _ANCHOR, weakref.ref(copied))
    return (copied, *output[1:]) if isinstance(output, tuple) else copied


def require_input_gradient(
    block: nn.Module, _: nn.Module, args: tuple[object, ...], kwargs: dict[str, object]
) -> Arguments | None:
    """The same as a pre-hook, where the module that feeds the first block is not known."""
    if torch.compiler.is_compiling() or not (
        block.gradient_checkpointing and block.training and torch.is_grad_enabled()
    ):
        return None
    given: dict[int | str, object] = dict([*enumerate(args), *kwargs.items()])
    for place, x in given.items():
        if isinstance(x, Tensor) and x.is_floating_point():
            given[place] = x if x.requires_grad else x.detach().requires_grad_()
            return tuple(given[index] for index in range(len(args))), {name: given[name] for name in kwargs}
    return None


def _is_watched(tensor: Tensor | None) -> bool:
    return tensor is not None and bool(tensor.retains_grad or tensor._backward_hooks)


def gradient_is_unread(x: Tensor) -> bool:
    """Whether x requires a gradient only because of `require_gradient`."""
    if torch.compiler.is_compiling() or x.grad_fn is None or _is_watched(x):
        return False
    nodes = [x.grad_fn]
    for node in nodes:
        leaf = getattr(node, "variable", None)
        if leaf is not None and (not hasattr(leaf, _ANCHOR) or _is_watched(getattr(leaf, _ANCHOR)())):
            return False
        nodes += [following for following, _ in node.next_functions if following is not None]
        if len(nodes) > _LONGEST_WALK:
            return False
    return True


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
        if (
            type(root).__module__.partition(".")[0] != "transformers"
            or {"forward", "_loss_function"} & vars(root).keys()
        ):
            return None
        chain = [*self.ancestors, self.block]
        linked = all(
            any(c is child for c in parent.children()) for parent, child in zip(chain, chain[1:], strict=False)
        )
        order = list(blocks._modules.values())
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
