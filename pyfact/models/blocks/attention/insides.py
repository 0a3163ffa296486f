"""A guess at an attention's insides from its modules and settings, and what one call then computes."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn

from ....nn.frozen import FrozenWeight, is_linear, shape_of
from ...discovery.source import arguments_of, names_in_forward
from .. import conventions
from ..parts import Part
from ..sublayer import Attending, Attention, Sublayer, Unfusable, why_not_mask
from .caches import CacheLayer

_HEAD_WIDTHS = ("head_dim", "attention_head_size", "head_size")
_SCALES = ("scaling", "scale")
_DROPOUTS = ("attention_dropout", "dropout")
CAP = "attn_logit_softcapping"
TABLES = "position_embeddings"  # the argument with cos and sin


class Arithmetic(NamedTuple):
    """What only a trial can tell."""

    rotates: bool
    interleaved: bool
    caps: bool


def _first_number(module: nn.Module, names: Sequence[str]) -> str | None:
    return next((name for name in names if isinstance(vars(module).get(name), int | float)), None)


class Insides:
    def __init__(self, module: nn.Module, projections: Sequence[str], output: str, cross: bool) -> None:
        """The paths are from the attention: those of q, k and v or of one that gives the three, and that of o."""
        self.module = module
        self.projections = projections
        self.output = output
        self.cross = cross
        order = names_in_forward(module)
        children = {name: child for name, child in module.named_children() if name in order}
        if not all(is_linear(children.get(path, module)) for path in (*projections, output)):
            raise Unfusable("its forward does not call q, k, v and o as plain linears")
        self._count_heads([shape_of(children[path]) for path in projections], shape_of(children[output])[1])

        others = {name: Part(children[name]) for name in order if name in children.keys() - {*projections, output}}
        norms = [part for part in others.values() if part.rms is not None]
        dropouts = {name: part for name, part in others.items() if part.is_dropout}
        for name, part in others.items():
            if not (part.rms or part.is_dropout or part.is_identity):
                raise Unfusable(f"it holds a {type(part.module).__name__} ({name})")
        if norms and (cross or [part.module.weight.shape for part in norms] != [(self.head_width,)] * 2):
            raise Unfusable("its norms are not one for each head of q and of k")
        tail = tuple(part for name, part in dropouts.items() if order.index(name) > order.index(output))
        self.dropout_module = next((part for part in dropouts.values() if part not in tail), None)
        self.dropout_name = _first_number(module, _DROPOUTS)
        self.scale_name = _first_number(module, _SCALES)
        self.takes_tables = TABLES in arguments_of(module)

        draw_order = tuple(sorted(range(len(projections)), key=lambda index: order.index(projections[index])))
        if cross and draw_order != (0, 1, 2):
            raise Unfusable("it does not call q, k and v in that order")
        self.mixer = Attention(
            projections=tuple(FrozenWeight(children[path]) for path in projections),
            head_norms=tuple(norms),
            cross=cross,
            draw_order=draw_order,
        )
        self.sublayer = Sublayer(self.mixer, FrozenWeight(children[output]), after=tail, has_residual=False)

    def _count_heads(self, shapes: Sequence[tuple[int, int]], query_width: int) -> None:
        name = _first_number(self.module, _HEAD_WIDTHS)
        if name is None:
            raise Unfusable("it does not say how wide its heads are")
        self.head_width: int = getattr(self.module, name)
        widths = [rows for rows, _ in shapes]
        self.heads = query_width // self.head_width
        self.key_heads = (sum(widths) - query_width) // (2 * self.head_width)
        expected = [count * self.head_width for count in (self.heads, self.key_heads, self.key_heads)]
        if widths not in (expected, [sum(expected)]) or self.key_heads < 1 or self.heads % self.key_heads:
            raise Unfusable("its q, k and v are not cut into heads of one width")

    def _dropout(self) -> float | str:
        if self.dropout_module is None:
            return getattr(self.module, self.dropout_name) if self.dropout_name and self.module.training else 0.0
        if self.dropout_module.module.training != self.module.training:
            return "it and its dropout are in different modes"
        return self.dropout_module.rate

    def _why_not_tables(self, tables: object, hidden: Tensor) -> str | None:
        if not (isinstance(tables, tuple | list) and len(tables) == 2 and all([type(t) is Tensor for t in tables])):
            return "its positions are not a pair of cos and sin"
        cos, sin = tables
        if cos.shape != sin.shape or cos.dtype != sin.dtype or cos.device != hidden.device or cos.dim() != 3:
            return "its cos and sin are not alike, as [batch, tokens, width]"
        if cos.shape[1] != hidden.shape[1] or (cos.shape[0] != 1 and cos.shape[0] != hidden.shape[0]):
            return "its cos and sin do not fit the tokens"
        return (
            "its cos and sin need a gradient"
            if torch.is_grad_enabled() and cos.requires_grad | sin.requires_grad
            else None
        )

    def attending(
        self,
        arithmetic: Arithmetic,
        hidden: Tensor,
        states: Tensor | None,
        kwargs: Mapping[str, object],
        cache: CacheLayer | None,
    ) -> Attending | str:
        module, mask, dropout = self.module, kwargs.get("attention_mask"), self._dropout()
        if isinstance(dropout, str):
            return dropout
        if hidden.dim() != 3 or (states is not None and (states.dim() != 3 or states.shape[0] != hidden.shape[0])):
            return "its input is not [batch, tokens, width]"
        explicit = conventions.implementation(module) == "eager"
        if reason := why_not_mask(mask, hidden, (hidden if states is None else states).shape[1], self.heads, explicit):
            return reason
        if arithmetic.rotates and (reason := self._why_not_tables(kwargs.get(TABLES), hidden)):
            return reason
        cos, sin = cast(tuple[Tensor, Tensor], kwargs[TABLES]) if arithmetic.rotates else (None, None)
        return Attending(
            heads=self.heads,
            scale=getattr(module, self.scale_name) if self.scale_name else None,
            dropout=dropout,
            mask=mask if isinstance(mask, Tensor) else None,
            causal=conventions.is_causal(module, kwargs.get("is_causal"), mask is not None)
            and bool(hidden.shape[1] > 1),
            explicit=explicit,
            key_heads=self.key_heads,
            head_width=self.head_width,
            cap=getattr(module, CAP) if arithmetic.caps else None,
            cos=cos,
            sin=sin,
            interleaved=arithmetic.interleaved,
            store=cache and cache.store_for(self.heads, self.key_heads, None if cos is None else cos.dtype),
        )
