"""Blocks that compute h = x + attention(norm1(x)), then h + mlp(norm2(h))."""

from collections.abc import Callable, Mapping, Sequence

from torch import Tensor, nn

from ...nn.frozen import shape_of
from ..discovery.family import Block, module_at, package_of
from ..discovery.layouts import INLINE_SILU, OwnAttention, PreNorm
from . import conventions
from .parts import Part, parts
from .sublayer import (
    Arguments,
    Attending,
    Attention,
    BlockCall,
    Mlp,
    Setting,
    Sublayer,
    Unfusable,
    by_name,
    leftovers,
    modules_of,
    weights_for,
    why_not_mask,
)

_NAMES = {
    "plain": ("hidden_states",),
    "explicit": ("hidden_states",),
    "transformers": ("hidden_states", "attention_mask"),
    "timm": ("x", "attn_mask", "is_causal"),
}


def parts_at(block: Block, paths: Sequence[str]) -> tuple[Part, ...]:
    return parts(module_at(block.module, path) for path in paths)


def _unnamed(container: nn.Module, sublayer: Sublayer) -> list[nn.Module]:
    return leftovers(container, modules_of(sublayer), package_of(container))


def mlp_of(block: Block, layout: PreNorm | OwnAttention) -> tuple[Sublayer, list[nn.Module]]:
    """The MLP alone, and its unnamed dropouts. One that holds anything else is called as the module that it is."""
    module, ups, down = (
        block.module.get_submodule(layout.mlp),
        weights_for(block, "gate", "up"),
        weights_for(block, "down"),
    )
    activation = module_at(block.module, layout.activation) if layout.activation else None
    if layout.activation == INLINE_SILU:
        activation = nn.SiLU()
    if activation is not None and ups and down:
        mixer = Mlp(ups, Part(activation), gated=bool(weights_for(block, "gate")))
        between, after = parts_at(block, layout.inside_mlp), parts_at(block, layout.mlp_tail)
        sublayer = Sublayer(mixer, down[0], between=between, after=after, has_residual=False)
        unnamed = _unnamed(module, sublayer)
        if all(type(other) is nn.Dropout for other in unnamed):
            return sublayer, unnamed
    return Sublayer(module, None, has_residual=False), []


def _attention(block: Block, layout: PreNorm) -> tuple[Sublayer, list[nn.Module]]:
    module, projections, output = (
        block.module.get_submodule(layout.attention),
        weights_for(block, "q", "k", "v"),
        weights_for(block, "o"),
    )
    if len(projections) not in (1, 3) or not output:
        raise Unfusable("its family does not name q, k, v and o")
    is_reordered = len(projections) == 3 and layout.projection_order != "qkv"
    draw_order = tuple(map("qkv".index, layout.projection_order)) if is_reordered else ()
    sublayer = Sublayer(
        Attention(projections, parts_at(block, layout.head_norms), draw_order=draw_order),
        output[0],
        norm_before=Part(block.module.get_submodule(layout.norm1)),
        between=parts_at(block, layout.inside_attention),
        after=parts_at(block, (*layout.attention_tail, *layout.after_attention)),
    )
    unnamed = _unnamed(module, sublayer)
    for other in unnamed:
        if type(other) is not nn.Dropout:
            raise Unfusable(f"its attention holds a {type(other).__name__} that its layout does not name")
    return sublayer, unnamed


class PreNormBlock:
    def __init__(self, block: Block) -> None:
        layout = block.family.layout
        assert isinstance(layout, PreNorm)
        if layout.heads is None:
            raise Unfusable("its layout does not name the number of heads")
        self.width, self.convention, self.heads = block.width, layout.convention, Setting(block.module, layout.heads)
        self.scale = Setting(block.module, layout.attention_scale) if layout.attention_scale else None
        self.dropout = Setting(block.module, layout.attention_dropout) if layout.attention_dropout else None
        if missing := [s.name for s in (self.heads, self.scale, self.dropout) if s and not s.exists()]:
            raise Unfusable(f"it has no {missing[0]}")

        (attention, in_attention), (mlp, in_mlp) = _attention(block, layout), mlp_of(block, layout)
        mlp.norm_before, mlp.has_residual = Part(block.module.get_submodule(layout.norm2)), True
        mlp.after += parts_at(block, layout.after_mlp)
        self.sublayers = attention, mlp
        self.unnamed_dropouts = parts(
            m for m in in_attention + in_mlp if not (self.dropout and m is self.dropout.owner)
        )

    def read(self, args: Sequence[object], kwargs: Mapping[str, object]) -> BlockCall | str:
        names, attention = _NAMES[self.convention], self.heads.owner
        given = by_name(args, kwargs, names)
        hidden, mask = given.pop(names[0], None), given.pop(names[1], None) if len(names) > 1 else None
        if not isinstance(hidden, Tensor) or hidden.dim() != 3:
            return "its input is not [batch, tokens, width]"
        heads, scale = int(self.heads.number()), self.scale.number() if self.scale else None
        dropout = self.dropout.number() if self.dropout and self.dropout.owner.training else 0.0
        implementation = conventions.implementation(attention)
        causal, explicit = False, self.convention == "explicit" or implementation == "eager"
        if self.convention == "transformers":
            causal = conventions.is_causal(attention, kwargs.get("is_causal"), mask is not None)
            given.pop("is_causal", None)
        elif self.convention == "timm":
            causal, explicit = bool(given.pop("is_causal", False)), not getattr(attention, "fused_attn", True)
            scale = scale if explicit else None  # timm gives torch's attention no scale
            if causal and mask is not None:
                return "it is given both a mask and is_causal"
        reason = conventions.why_not_call(attention, implementation, given) or why_not_mask(
            mask, hidden, hidden.shape[1], heads, explicit
        )
        tensor = mask if isinstance(mask, Tensor) else None
        return reason or BlockCall(hidden, Attending(heads, scale, dropout, tensor, causal, explicit))

    def example(self, draw: Callable[..., Tensor]) -> Arguments:
        masks = (draw(2, 1, 5, 5),) if self.convention == "transformers" else ()
        return (draw(2, 5, self.width), *masks), {}


class MlpOnly:
    """The MLP of a block whose attention is the model's own. It stands in for the MLP's forward, not the block's."""

    def __init__(self, block: Block) -> None:
        assert isinstance(block.family.layout, OwnAttention)
        mlp, unnamed = mlp_of(block, block.family.layout)
        if mlp.output is None:
            raise Unfusable("its MLP holds a module that its layout does not name")
        self.sublayers, self.unnamed_dropouts = (mlp,), parts(unnamed)
        self.width = shape_of(mlp.weights[0].layer)[1]

    def read(self, args: Sequence[object], kwargs: Mapping[str, object]) -> BlockCall | str:
        return (
            BlockCall(args[0])
            if len(args) == 1 and not kwargs and isinstance(args[0], Tensor)
            else "its MLP is given further arguments"
        )

    def example(self, draw: Callable[..., Tensor]) -> Arguments:
        return (draw(2, 5, self.width),), {}
