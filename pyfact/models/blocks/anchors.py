"""A reentrant checkpoint has no backward pass unless one of its inputs requires a gradient, and frozen layers give it
none that does. An anchor is a copy of such an input that requires one, for nobody to read.

A layer of transformers says whether it checkpoints, and has its input anchored when it does. Anyone else's checkpoint
cannot be seen beforehand, so in training the output of the module that feeds the blocks is anchored as well.
"""

import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeGuard

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from ...compat.modules import backward_hooks, forward_hooks
from ...compat.transformers import CHECKPOINT_FUNCTION, input_table
from ...compat.trees import tree_flatten, tree_unflatten
from ...executor import needs_plain_ops
from ..discovery.family import Block, module_at

_ANCHOR = "_pyfact_anchor"
_LONGEST_WALK = 64
_NO_FEEDERS = ("bias", "pos", "rope")  # what these give goes beside the stream, and a mask must need no gradient

# A feeder is anchored while one of these modules has timm's `grad_checkpointing` set.
Gates = Sequence[nn.Module] | None
_ALWAYS: Gates = None
_NEVER: Gates = ()


def _may_anchor() -> bool:
    return not torch.compiler.is_compiling() and torch.is_grad_enabled() and not needs_plain_ops()


def _is_float(x: object) -> TypeGuard[Tensor]:
    return isinstance(x, Tensor) and x.is_floating_point()


def _anchored(x: Tensor, *, is_unread: bool = True) -> Tensor:
    """It is no leaf, so the model may change it in place."""
    if x.requires_grad:
        return x.clone() if x.is_leaf else x
    leaf = x.detach().requires_grad_()
    copied = leaf.clone()
    if is_unread:
        setattr(leaf, _ANCHOR, weakref.ref(copied))
    return copied


def _is_watched(tensor: Tensor | None) -> bool:
    return tensor is not None and bool(tensor.retains_grad or backward_hooks(tensor))


def gradient_is_unread(x: Tensor) -> bool:
    """Whether x requires a gradient only because of anchors."""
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
class _NextCheckpoint:
    """Stands in for a layer's reentrant checkpoint function, for one call.

    That function passes gradients only through positional arguments and top-level results, so all become such.
    """

    layer: nn.Module
    checkpoint: Callable[..., tuple[object, ...]]
    has_adapter: bool

    def __call__(self, function: Callable[..., object], *args: object) -> object:
        vars(self.layer)[CHECKPOINT_FUNCTION] = self.checkpoint
        named = {name: x for name, x in getattr(function, "keywords", {}).items() if _is_float(x)}
        given = [*args, *named.values()]
        if self.has_adapter and not any(_is_float(x) and x.requires_grad for x in given):
            for index, x in enumerate(given):
                if _is_float(x):
                    given[index] = _anchored(x)
                    break
        count = len(args)
        names = list(named)
        structures = []

        def flat(*values: object) -> tuple[object, ...]:
            leaves, structure = tree_flatten(function(*values[:count], **dict(zip(names, values[count:], strict=True))))
            structures.append(structure)
            return tuple(leaves)

        return tree_unflatten(self.checkpoint(flat, *given), structures[0])


def _before_layer(layer: nn.Module, has_adapter: bool, *_: object) -> None:
    if not (layer.gradient_checkpointing and layer.training and _may_anchor()):
        return
    checkpoint = vars(layer).get(CHECKPOINT_FUNCTION)
    is_reentrant = getattr(checkpoint, "keywords", {}).get("use_reentrant") is not False
    if checkpoint is not None and is_reentrant and not isinstance(checkpoint, _NextCheckpoint):
        vars(layer)[CHECKPOINT_FUNCTION] = _NextCheckpoint(layer, checkpoint, has_adapter)


def _anchor_output(gates: Gates, feeder: nn.Module, _: object, output: object) -> object:
    if not _may_anchor():
        return None
    # transformers may add a hook that makes the output a leaf, which BLIP and GIT then change in place.
    is_alone = len(forward_hooks(feeder)) == 1
    is_open = gates is None or any([gate.grad_checkpointing for gate in gates])
    first = output[0] if isinstance(output, tuple) else output
    if not _is_float(first):
        return None
    if not (feeder.training and is_open) and (is_alone or not _is_asked_by_transformers(feeder)):
        return None
    anchored = _anchored(first, is_unread=is_alone)
    return (anchored, *output[1:]) if isinstance(output, tuple) else anchored


def _is_asked_by_transformers(feeder: nn.Module) -> bool:
    return any(
        [getattr(hook, "__name__", "") == "make_inputs_require_grads" for hook in forward_hooks(feeder).values()]
    )


def _input_embeddings(modules: Sequence[nn.Module]) -> Iterator[nn.Module]:
    return (table for table in map(input_table, modules) if table is not None)


def _earlier_modules(first: Block, holding_blocks: set[nn.Module]) -> Iterator[nn.Module]:
    """From the block outwards, the last module with parameters that each ancestor registered before it."""
    chain = [*first.ancestors, first.module]
    for parent, child in reversed(list(zip(chain, chain[1:], strict=False))):
        names = [name for name, _ in parent.named_children()]
        for name in reversed(names[: list(parent.children()).index(child)]):
            module = parent.get_submodule(name)
            is_candidate = module not in holding_blocks and not any(word in name for word in _NO_FEEDERS)
            if is_candidate and next(module.parameters(), None) is not None:
                yield module
                break


def _feeders(first: Block, holding_blocks: set[nn.Module]) -> dict[nn.Module, Gates]:
    """Each with its gates. A stem that had a backward pass in every step would cost too much."""
    if path := first.family.embeddings:
        named = [module for ancestor in first.ancestors if (module := module_at(ancestor, path)) is not None]
        return dict.fromkeys(named[-1:], _ALWAYS)
    if any(hasattr(module, "gradient_checkpointing") for module in (*first.ancestors, first.module)):
        nearest = next(_input_embeddings(first.ancestors[::-1]), None)
        return {nearest: _ALWAYS} if isinstance(nearest, nn.Embedding) else {}
    earlier = list(_earlier_modules(first, holding_blocks))
    gates = [ancestor for ancestor in first.ancestors if hasattr(ancestor, "grad_checkpointing")]
    return dict.fromkeys(earlier if gates else (), gates) | dict.fromkeys(earlier[:1], _ALWAYS)


def _checkpointing_layers(module: nn.Module, caller: nn.Module) -> Iterator[tuple[nn.Module, nn.Module]]:
    """transformers' blocks and stages, each with a module whose pre-hook runs just before its checkpoint."""
    if any(cls.__name__ == "GradientCheckpointingLayer" for cls in type(module).__mro__):
        # Older versions run a layer's own hooks inside its checkpoint.
        yield module, module if type(module).__call__ is nn.Module.__call__ else caller
    for child in module.children():
        yield from _checkpointing_layers(child, caller if isinstance(module, nn.ModuleList | nn.ModuleDict) else module)


def _with_ancestors(blocks: Sequence[Block]) -> set[nn.Module]:
    return {module for block in blocks for module in (*block.ancestors, block.module)}


def place_anchors(blocks: Sequence[Block], adapted: Sequence[Block]) -> list[RemovableHandle]:
    """Only the towers that have an adapter are anchored. The others then keep nothing for a backward pass."""
    model = blocks[0].ancestors[0]
    feeders: dict[nn.Module, Gates] = dict.fromkeys(_input_embeddings(list(model.modules())), _NEVER)
    for first in {block.tower: block for block in reversed(adapted)}.values():
        feeders |= _feeders(first, _with_ancestors(blocks))
    hooks = [
        feeder.register_forward_hook(functools.partial(_anchor_output, gates)) for feeder, gates in feeders.items()
    ]
    holding_adapters = _with_ancestors(adapted)
    for layer, hooked in dict(_checkpointing_layers(model, model)).items():
        hook = functools.partial(_before_layer, layer, layer in holding_adapters)
        hooks.append(hooked.register_forward_pre_hook(hook))
    return hooks
