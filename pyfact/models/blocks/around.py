"""A block that hands its arguments to an attention of transformers' kind: a language model's, Whisper's and more."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ..discovery.family import Block, module_at
from ..discovery.layouts import AroundAttention
from ..discovery.source import arguments_of, strings_in
from .attention import OpenedAttention
from .parts import InlineDropout, Part, parts
from .pre_norm import mlp_of
from .sublayer import (
    Arguments,
    Attending,
    Attention,
    BlockCall,
    Mlp,
    ModelAttention,
    Sublayer,
    Unfusable,
    weights_for,
)
from .watch import Watch

_STATES, _STATES_MASK = "encoder_hidden_states", "encoder_attention_mask"


@dataclass(eq=False)
class _CallAttention:
    """Its hooks see the arguments that the block's own forward gives it."""

    module: nn.Module
    kwargs: dict[str, object]
    by_keyword: bool
    reason: str = ""

    def __call__(self, hidden: Tensor, states: Tensor | None) -> Tensor:
        kwargs = self.kwargs if states is None else {"key_value_states": states, **self.kwargs}
        return (self.module(hidden_states=hidden, **kwargs) if self.by_keyword else self.module(hidden, **kwargs))[0]


def _parts_at(block: Block, paths: Sequence[str]) -> tuple[Part, ...]:
    found: list[Part] = []
    for path in paths:
        module = module_at(block.module, path)
        found += [InlineDropout(block.module, path)] if module is None else parts([module])
    return tuple(found)


def _mlp(block: Block, layout: AroundAttention) -> tuple[Sublayer, list[nn.Module]]:
    """With its unnamed dropouts."""
    if layout.mlp.mlp:
        return mlp_of(block, layout.mlp)
    ups, down = weights_for(block, "up"), weights_for(block, "down")
    mixer = Mlp(ups, Part(block.module.get_submodule(layout.mlp.activation)))
    return Sublayer(mixer, down[0] if ups and down else None, between=_parts_at(block, layout.mlp.inside_mlp)), []


class AroundBlock:
    def __init__(self, block: Block) -> None:
        layout = block.family.layout
        assert isinstance(layout, AroundAttention)
        self.layout = layout
        self.width = block.width
        mlp, unnamed = _mlp(block, layout)
        if mlp.output is None:
            raise Unfusable("its MLP holds a module that its layout does not name")
        mlp.has_residual = True
        mlp.after += _parts_at(block, layout.after_mlp)
        self.mlp_module = block.module.get_submodule(layout.mlp.mlp)
        self.unnamed_dropouts = parts(unnamed)

        self.attentions = [block.module.get_submodule(path) for path in layout.attentions]
        self.openings: list[OpenedAttention | str] = []
        after = _parts_at(block, layout.after_attention)
        crossing = (False, True)[: len(self.attentions)]
        self.sublayers = [*[Sublayer(Attention((), cross=cross), None, after=after) for cross in crossing], mlp]
        norms = [*(layout.norm1, layout.cross_norm)[: len(self.attentions)], layout.norm2]
        for sublayer, path in zip(self.sublayers, norms, strict=True):
            norm = None if path is None else Part(block.module.get_submodule(path))
            sublayer.norm_before, sublayer.norm_after = (None, norm) if layout.norms_last else (norm, None)
        self.inline_dropouts = [part for part in mlp.parts if isinstance(part, InlineDropout)]

        forward = type(block.module).forward
        _, *named = inspect.signature(forward).parameters.values()
        keywords = strings_in(inspect.unwrap(forward))
        self.names = arguments_of(block.module)
        self.defaults = {p.name: p.default for p in named if p.default is not p.empty}
        self.takes_any = any(p.kind is p.VAR_KEYWORD for p in named)
        self.withheld = [name for name in self.names if name not in keywords]
        self.by_keyword = "hidden_states" in keywords

    def read(self, args: Sequence[object], kwargs: Mapping[str, object]) -> BlockCall | str:
        """A call in which the model's attentions run."""
        given = {**self.defaults, **dict(zip(self.names, args, strict=False)), **kwargs}
        hidden = given.pop(self.names[0], None)
        if not isinstance(hidden, Tensor) or len(args) > len(self.names):
            return "its arguments are not those of its forward"
        if self.layout.clamps_fp16 and hidden.dtype == torch.float16:
            return "it clamps a stream of fp16"
        if self.mlp_module.__dict__.get("chunk_size_feed_forward"):
            return "its feed-forward layer runs in chunks"
        if "past_key_values" in given and "cache" in given:  # the older name, which the attention translates too
            del given["cache" if given["cache"] is None else "past_key_values"]
        states = given.pop(_STATES, None) if _STATES in self.names else None
        states_mask = given.pop(_STATES_MASK, None) if _STATES in self.names else None
        handed = {name: value for name, value in given.items() if name not in self.withheld}
        attending = _CallAttention(self.attentions[0], handed, self.by_keyword)
        rates = tuple([part.rate for part in self.inline_dropouts])
        if states is None:
            return BlockCall(hidden, attending, None, None, rates)
        if len(self.attentions) == 1 or not isinstance(states, Tensor):
            return "it is given states that it cannot attend to"
        crossing = _CallAttention(self.attentions[1], {**handed, "attention_mask": states_mask}, self.by_keyword)
        return BlockCall(hidden, attending, states, crossing, rates)

    def example(self, draw: Callable[..., Tensor]) -> Arguments:
        """The probe's attention takes any arguments, and shows whether the block hands each one on."""
        names = [name for name in self.names[1:] if name != _STATES or len(self.attentions) > 1]
        return (draw(2, 5, self.width),), {name: draw(1) for name in [*names, *["anything_else"] * self.takes_any]}

    def open_attentions(self, block: Block, watch: Watch) -> None:
        """Looks into each attention, so that `opened` can take it into the node."""
        for path, whole in zip(self.layout.attentions, self.sublayers, strict=False):
            try:
                if patch := watch.patches[path]:
                    raise Unfusable(patch)
                opening = OpenedAttention(block, path, cross=path != self.layout.attention)
            except Unfusable as error:
                self.openings.append(str(error))
                continue
            inner = opening.insides.sublayer
            after = inner.after + whole.after
            whole.opened = Sublayer(inner.mixer, inner.output, whole.norm_before, (), after, whole.norm_after)
            self.openings.append(opening)

    def opened(self, call: BlockCall, watch: Watch) -> BlockCall:
        """The same call, with each attention inside the node that can be."""
        attending = self._attending(0, call.attending, call.hidden, None, watch)
        if call.states is None:
            return BlockCall(call.hidden, attending, None, None, call.rates)
        crossing = self._attending(1, call.cross_attending, call.hidden, call.states, watch)
        return BlockCall(call.hidden, attending, call.states, crossing, call.rates)

    def _attending(
        self, index: int, own: object, hidden: Tensor, states: Tensor | None, watch: Watch
    ) -> Attending | ModelAttention:
        assert isinstance(own, _CallAttention)
        opening = self.openings[index]
        if isinstance(opening, str):
            found: Attending | str = opening
        else:
            found = watch.why_called(self.layout.attentions[index]) or opening.read(hidden, states, own.kwargs)
        if not isinstance(found, str):
            return found
        return _CallAttention(own.module, own.kwargs, own.by_keyword, f"the model's own runs, as {found}")
