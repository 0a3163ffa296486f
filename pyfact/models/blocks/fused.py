"""Stands in for a block's forward. If the executor might not do the same, the block runs unfused, and says why."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

import torch
from torch import Tensor, nn

from ... import backends, checks
from ...ambient import Switch
from ...compat.transformers import CHECKPOINT_FUNCTION
from ...executor import needs_plain_ops
from ...nn.decoding import is_inference_on_cpu
from ..discovery.family import Block, class_name
from ..discovery.layouts import AroundAttention, OwnAttention, PreNorm
from . import conventions, outcomes, unread
from .anchors import gradient_is_unread
from .around import AroundBlock
from .post_norm import PostNormBlock
from .pre_norm import MlpOnly, PreNormBlock
from .probe import why_not_described
from .run import BlockRun, Branch, is_plain
from .sublayer import Attending, BlockCall, Description, Mlp, Sublayer, Unfusable
from .watch import Watch, is_hooked


class Adapters(Protocol):
    """A block's UniAdapter branches."""

    @property
    def adapters(self) -> Mapping[str, nn.Module]: ...

    def crosses(self, call: BlockCall) -> bool: ...

    def branches(self, crosses: bool) -> Sequence[Branch]: ...

    def unfused(self, *args: object, **kwargs: object) -> object:
        """The block with its branches, module by module."""


_DESCRIPTIONS: dict[type, type[Description]] = {
    PreNorm: PreNormBlock,
    AroundAttention: AroundBlock,
    OwnAttention: MlpOnly,
}


def description_for(block: Block) -> type[Description] | None:
    layout = block.family.layout
    if isinstance(layout, str):
        return PostNormBlock if layout in ("bert", "blip") else None
    return _DESCRIPTIONS.get(type(layout))


def host_path(block: Block) -> str:
    """The module, from the block, whose forward is replaced."""
    return block.family.layout.mlp if isinstance(block.family.layout, OwnAttention) else ""


def has_its_familys_forward(block: Block) -> bool:
    classes = type(block.module).__mro__
    named = [cls for cls in classes if class_name(cls) == block.family.block_name]
    methods = [name for name in ("forward", "feed_forward_chunk") if named and hasattr(named[0], name)]
    return bool(named) and all(
        inspect.unwrap(getattr(classes[0], m)) is inspect.unwrap(getattr(named[0], m)) for m in methods
    )


def _is_tokenwise(sublayer: Sublayer) -> bool:
    parts_known = all(p.is_norm or p.is_identity or p.is_dropout or p.activation for p in sublayer.parts)
    return (
        parts_known
        and not sublayer.between
        and sublayer.output is not None
        and all(w.is_plain for w in sublayer.weights)
    )


class FusedBlock:
    def __init__(self, block: Block, switch: Switch, op: str, adapters: Adapters | None = None) -> None:
        self.block, self.switch, self.op, self.adapters = block._replace(ancestors=[]), switch, op, adapters
        self.host = block.module.get_submodule(host_path(block))
        self.is_last = False
        self.describe()

    def describe(self) -> None:
        """Reads the block's structure, which then holds until the watch finds it changed."""
        layout, kind = self.block.family.layout, description_for(self.block)
        beside = [] if self.adapters is None else list(self.adapters.adapters.values())
        watch = Watch(self.host, layout.attentions if isinstance(layout, AroundAttention) else (), beside)
        assert kind is not None
        description: Description | str | None = watch.patches[""]
        if not has_its_familys_forward(self.block):
            description = f"{type(self.block.module).__name__} has a forward of its own"
        if description is None:
            try:
                described = kind(self.block)
                description = why_not_described(self.block, host_path(self.block), described) or described
            except (Unfusable, AttributeError) as error:
                description = str(error)
        if isinstance(description, AroundBlock):
            description.open_attentions(self.block, watch)
        self.description: Description | str = description
        self.watch = watch

    def __getstate__(self) -> dict[str, object]:
        """A patched function may not pickle, and a copy must look at its own modules anyway."""
        return vars(self) | {"watch": None, "description": ""}

    def _read(self, args: Sequence[object], kwargs: dict[str, object]) -> BlockCall | str:
        if not self.switch.on:
            return "its adapter is switched off"
        if needs_plain_ops():
            return "it is being exported or transformed"
        if self.block.is_discovered and args and _is_one_token_on_cpu(args[0]):
            return "it is given one token, for which its linears are quicker on their own"
        if self.watch is None or not self.watch.look():
            if torch.compiler.is_compiling():
                return "it has changed since it last ran uncompiled"
            self.describe()
            self.watch.look()
        description = self.description
        if isinstance(description, str):
            return description
        if not all([dropout.is_idle for dropout in description.unnamed_dropouts]):
            return "a dropout that its layout does not name is active"
        call = description.read(args, kwargs)
        if isinstance(call, str):
            return call
        if reason := self.watch.why_watched() or _why_not_input(call, description.sublayers):
            return reason
        return description.opened(call, self.watch) if isinstance(description, AroundBlock) else call

    def _kept_tokens(
        self, asked: object, call: BlockCall, sublayers: Sequence[Sublayer], branches: Sequence[Branch]
    ) -> int | None:
        if not (self.is_last and isinstance(asked, int) and asked < call.hidden.shape[1]):
            return None
        simple = isinstance(call.attending, Attending) and call.states is None and isinstance(sublayers[-1].mixer, Mlp)
        return (
            asked
            if simple and all(map(_is_tokenwise, sublayers)) and all(is_plain(b.adapter) for b in branches)
            else None
        )

    def forward(self, *args: object, **kwargs: object) -> object:
        block, asked = self.block.module, kwargs.pop(unread.KEPT_TOKENS, None)
        checkpoint: Callable[..., object] | None = None
        if self.host is block and conventions.checkpoints_in_forward(block):
            checkpoint = vars(block)[CHECKPOINT_FUNCTION]
            kwargs = conventions.without_caches(kwargs)
        call = self._read(args, kwargs)
        if isinstance(call, str):
            self._note(None, call)
            if self.adapters is None or not self.switch.on:
                return type(self.host).forward(self.host, *args, **kwargs)
            return self.adapters.unfused(*args, **kwargs)

        assert not isinstance(self.description, str)
        sublayers, device = self.description.sublayers, call.hidden.device
        dtype = checks.autocast_dtype(call.hidden) or call.hidden.dtype
        backend = backends.choose(self.op, None, device, dtype)
        self._note(backend, None)
        branches = () if self.adapters is None else self.adapters.branches(self.adapters.crosses(call))
        kept = self._kept_tokens(asked, call, sublayers, branches)
        torch_attends = device.type != "cpu" or backend.startswith("triton")  # interpreted, it attends as on a GPU
        is_first = self.block.layer == 0 and self.host is block
        detaches = is_first and not is_hooked(block) and gradient_is_unread(call.hidden)

        watch = self.watch
        settings = backend, dtype, kept, checks.autocast_dtype(call.hidden), tuple(branches)

        def run(hidden: Tensor, states: Tensor | None) -> Tensor:
            stream = hidden.detach() if detaches else hidden
            given = BlockCall(stream, call.attending, states, call.cross_attending, call.rates)

            def describe() -> Tensor:
                return BlockRun(backend, dtype, device, kept, torch_attends)(sublayers, given, branches)

            if torch.compiler.is_compiling() or outcomes.is_listened_to():
                return describe()
            if checkpoint is not None and not watch.look():  # a recomputation comes long after `_read`
                return describe()
            return describe() if watch.kept is None else watch.kept.run(describe, given, settings)

        return run(call.hidden, call.states) if checkpoint is None else checkpoint(run, call.hidden, call.states)

    def _note(self, backend: str | None, reason: str | None) -> None:
        outcomes.note(self.block.module, backend, reason)


def _is_one_token_on_cpu(x: object) -> bool:
    return isinstance(x, Tensor) and is_inference_on_cpu(x) and x.dim() == 3 and x.shape[1] == 1


def _why_not_input(call: BlockCall, sublayers: Sequence[Sublayer]) -> str | None:
    """Input that the block's own layers will refuse, with their own message, or that holds nothing."""
    weight = (sublayers[0].weights or sublayers[-1].weights)[0].operand()
    matrix = None if isinstance(weight, str) or weight.codec is not None else weight.values
    for x in (call.hidden, call.states):
        if x is None:
            continue
        if x.is_nested or not x.is_floating_point() or x.numel() == 0:
            return "its input is empty, nested or not of floats"
        if matrix is not None and checks.autocast_dtype(x) is None and x.dtype != matrix.dtype:
            return f"its input is of {x.dtype}, and its weights of {matrix.dtype}"
    fits = isinstance(weight, str) or call.hidden.shape[-1] == weight.shape[1]
    return None if fits else "its input has the wrong width"
