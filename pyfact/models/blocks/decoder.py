"""A language model's block: the model's attention between our norms, and the MLP as one node."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor, nn

from ..discovery.family import Block
from ..discovery.layouts import Decoder
from .parts import Part, parts
from .pre_norm import mlp_of, parts_at
from .sublayer import Arguments, Attention, BlockCall, Sublayer, Unfusable


@dataclass(eq=False)
class _CallAttention:
    module: nn.Module
    kwargs: dict[str, object]

    def __call__(self, hidden: Tensor, states: Tensor | None) -> Tensor:
        return self.module(hidden_states=hidden, **self.kwargs)[0]


class DecoderBlock:
    def __init__(self, block: Block) -> None:
        layout = block.family.layout
        assert isinstance(layout, Decoder)
        norm1, norm2 = (name and Part(block.module.get_submodule(name)) for name in (layout.norm1, layout.norm2))
        mlp, unnamed = mlp_of(block, layout.mlp)
        if mlp.output is None:
            raise Unfusable("its MLP holds a module that its layout does not name")
        mlp.norm_before, mlp.has_residual = norm2 or None, True
        mlp.after += parts_at(block, layout.after_mlp)
        attention = Sublayer(Attention(()), None, norm1 or None, after=parts_at(block, layout.after_attention))
        self.sublayers, self.unnamed_dropouts = (attention, mlp), parts(unnamed)
        self.width, self.attention = block.width, block.module.get_submodule(layout.attention)
        _, *named = inspect.signature(type(block.module).forward).parameters.values()
        self.names = [p.name for p in named if p.kind is p.POSITIONAL_OR_KEYWORD]
        self.defaults = {p.name: p.default for p in named if p.default is not p.empty}
        self.takes_any = any(p.kind is p.VAR_KEYWORD for p in named)

    def read(self, args: Sequence[object], kwargs: Mapping[str, object]) -> BlockCall | str:
        given = {**self.defaults, **dict(zip(self.names, args, strict=False)), **kwargs}
        hidden = given.pop(self.names[0], None)
        if not isinstance(hidden, Tensor) or len(args) > len(self.names):
            return "its arguments are not those of its forward"
        if "past_key_values" in given and "cache" in given:  # the older name, which the attention translates too
            del given["cache" if given["cache"] is None else "past_key_values"]
        return BlockCall(hidden, _CallAttention(self.attention, given))

    def example(self, draw: Callable[..., Tensor]) -> Arguments:
        """The probe's attention takes any arguments, and shows whether the block hands each one on."""
        names = [*self.names[1:], *["anything_else"] * self.takes_any]
        return (draw(2, 5, self.width),), {name: draw(1) for name in names}
