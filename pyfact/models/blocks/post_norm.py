"""BERT's and BLIP's text layers, in which each sublayer computes norm(x + dropout(output(mixer(x))))."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor, nn

from ...video.cross_attention import Context
from ..discovery.family import Block, module_at
from . import conventions
from .parts import Part, parts
from .sublayer import (
    Arguments,
    Attending,
    Attention,
    BlockCall,
    Mlp,
    ModelAttention,
    Setting,
    Sublayer,
    Unfusable,
    by_name,
    leftovers,
    modules_of,
    weights_for,
    why_not_mask,
)
from .watch import has_our_hooks

_NAMES = {
    "bert": ("hidden_states", "attention_mask", "encoder_hidden_states", "encoder_attention_mask"),
    "blip": ("hidden_states", "encoder_hidden_states", "attention_mask", "encoder_attention_mask"),
}


def _sublayer(block: Block, mixer: Attention | Mlp, role: str, path: str) -> Sublayer:
    norm, dropout = (block.module.get_submodule(f"{path}.{name}") for name in ("LayerNorm", "dropout"))
    return Sublayer(mixer, weights_for(block, role)[0], after=parts([dropout]), norm_after=Part(norm))


@dataclass(eq=False)
class _CallAttention:
    """The model's attention, called as its parent would call it."""

    module: nn.Module
    kwargs: dict[str, object]
    reason: str = "the model's own runs, for its cache, its hooks or the states' batch"

    def __call__(self, hidden: Tensor, states: Tensor | None) -> Tensor:
        return self.module(hidden, encoder_hidden_states=states, **self.kwargs)[0]


class _Core(NamedTuple):
    """The module with q, k and v."""

    module: nn.Module
    heads: Setting
    scale: Setting
    dropout: Part


class PostNormBlock:
    def __init__(self, block: Block) -> None:
        layer, self.convention = block.module, str(block.family.layout)
        self.layer, self.width, self.states_width = layer, block.width, 0
        self.sublayers: list[Sublayer] = []
        self.cores: list[_Core] = []
        for path, prefix in (("attention", ""), ("crossattention", "cross_"))[: 1 + hasattr(layer, "crossattention")]:
            mixer = Attention(weights_for(block, *(prefix + role for role in "qkv")), cross=bool(prefix))
            self.sublayers.append(_sublayer(block, mixer, f"{prefix}o", f"{path}.output"))
            heads = Setting(layer, f"{path}.self.num_attention_heads")
            scale = Setting(layer, f"{path}.self.{'scaling' if self.convention == 'bert' else 'attention_head_size'}")
            self.cores.append(_Core(heads.owner, heads, scale, Part(heads.owner.get_submodule("dropout"))))
            self.states_width = getattr(mixer.projections[1].layer, "in_features", block.width)
        activation = module_at(layer, "intermediate.intermediate_act_fn")
        if activation is None:
            raise Unfusable("its activation is not a module")
        self.sublayers.append(_sublayer(block, Mlp(weights_for(block, "up"), Part(activation)), "down", "output"))
        self.unnamed_dropouts: Sequence[Part] = ()
        named = [module for sublayer in self.sublayers for module in modules_of(sublayer)]
        named += [core.dropout.module for core in self.cores if core.dropout.is_dropout]
        for other in (module for child in layer.children() for module in leftovers(child, named, "transformers")):
            raise Unfusable(f"it holds a {type(other).__name__} that its layout does not name")

    def _attending(
        self, core: _Core, hidden: Tensor, keys: int, mask: object, causal: object, caches: dict[str, object]
    ) -> Attending | ModelAttention | str:
        module, is_blip, given = core.module, self.convention == "blip", mask
        if is_blip and core is not self.cores[0]:  # stock BLIP ignores this mask, unless it comes as our Context
            mask = given.bias if isinstance(given, Context) else None
        if caches or has_our_hooks(module) or (isinstance(given, Context) and given.token_weights is not None):
            flag = {} if causal is None else {"is_causal": causal}
            return _CallAttention(module, {"attention_mask": given, **caches, **flag})
        heads, explicit = int(core.heads.number()), is_blip or conventions.implementation(module) == "eager"
        return why_not_mask(mask, hidden, keys, heads, explicit) or Attending(
            heads,
            core.scale.number() ** -0.5 if is_blip else core.scale.number(),
            getattr(core.dropout.module, "p", 0.0) if (core.dropout.module if is_blip else module).training else 0.0,
            mask if isinstance(mask, Tensor) else None,
            not is_blip and hidden.shape[1] > 1 and conventions.is_causal(module, causal, mask is not None),
            explicit,
        )

    def read(self, args: Sequence[object], kwargs: Mapping[str, object]) -> BlockCall | str:
        given = by_name(args, kwargs, _NAMES[self.convention])
        hidden, mask, states, states_mask = [given.pop(name, None) for name in _NAMES["bert"]]
        caches = {name: given.pop(name) for name in conventions.CACHES if name in given}
        causal = kwargs.get("is_causal") if self.convention == "bert" else None
        given.pop("is_causal", None)
        if not isinstance(hidden, Tensor) or hidden.dim() != 3:
            return "its input is not [batch, tokens, width]"
        if getattr(self.layer, "chunk_size_feed_forward", 0):
            return "its feed-forward layer runs in chunks"
        reason = conventions.why_not_call(self.cores[0].module, conventions.implementation(self.cores[0].module), given)
        attending = reason or self._attending(self.cores[0], hidden, hidden.shape[1], mask, causal, caches)
        if isinstance(attending, str):
            return attending
        if states is None or not getattr(self.layer, "is_decoder", True):
            return BlockCall(hidden, attending)
        if len(self.cores) == 1 or not isinstance(states, Tensor) or states.dim() != 3:
            return "it is given states that it cannot attend to"
        crossing = self._attending(self.cores[1], hidden, states.shape[1], states_mask, causal, caches)
        if isinstance(crossing, Attending) and states.shape[0] != hidden.shape[0]:
            crossing = _CallAttention(self.cores[1].module, {"attention_mask": states_mask})
        return crossing if isinstance(crossing, str) else BlockCall(hidden, attending, states, crossing)

    def example(self, draw: Callable[..., Tensor]) -> Arguments:
        kwargs: dict[str, object] = {"attention_mask": draw(2, 1, 5, 5)}
        if len(self.cores) > 1:
            kwargs |= {
                "encoder_hidden_states": draw(2, 3, self.states_width),
                "encoder_attention_mask": draw(2, 1, 5, 3),
            }
        return (draw(2, 5, self.width),), kwargs
