"""The part of a block that can run fused.

A layout is offered only if the forward names nothing but the modules in it, so that no setting can matter. It is then
checked against that forward like any other.
"""

from collections.abc import Mapping

from torch import nn

from ...compat.modules import child_table
from ...compat.transformers import CHECKPOINTS_WITH_CACHE
from ...nn.frozen import shape_of
from .layouts import AroundAttention, OwnAttention
from .roles import Roles
from .source import arguments_of, names_in_forward

_SANDWICH = AroundAttention(
    "input_layernorm",
    "self_attn",
    "pre_feedforward_layernorm",
    OwnAttention("", ""),
    ("post_attention_layernorm",),
    ("post_feedforward_layernorm",),
)
_DECODERS = (
    _SANDWICH,
    _SANDWICH._replace(norm2="post_attention_layernorm", after_attention=(), after_mlp=()),
    _SANDWICH._replace(
        norm2="post_attention_layernorm", after_attention=("resid_attn_dropout",), after_mlp=("resid_mlp_dropout",)
    ),
    _SANDWICH._replace(norm1=None, norm2=None),
)
_GPT2 = AroundAttention("ln_1", "attn", "ln_2", OwnAttention("", ""))
_GPT2_CROSSING = {"crossattention", "ln_cross_attn", "hasattr", "ValueError"}  # for states, which it is then refused

_DISTILBERT = AroundAttention(
    "sa_layer_norm",
    "attention",
    "output_layer_norm",
    OwnAttention("ffn", "ffn.activation", mlp_tail=("ffn.dropout",)),
    norms_last=True,
)
_CHUNKING = {"apply_chunking_to_forward", "ff_chunk", "chunk_size_feed_forward", "seq_len_dim"}

_WHISPER_ENCODER = AroundAttention(
    "self_attn_layer_norm",
    "self_attn",
    "final_layer_norm",
    OwnAttention("", "activation_fn", inside_mlp=("activation_dropout",)),
    after_attention=("dropout",),
    after_mlp=("dropout",),
)
_WHISPER_DECODER = _WHISPER_ENCODER._replace(cross_norm="encoder_attn_layer_norm", cross_attention="encoder_attn")
_INLINE_MLP = {"fc1", "fc2", "activation_fn", "activation_dropout", "nn", "functional", "training"}
_CLAMPING = {"dtype", "torch", "float16", "finfo", "max", "clamp"}


def _mlp(block: nn.Module, roles: Mapping[str, Roles]) -> OwnAttention | None:
    paths = [path for path, own in roles.items() if {"gate", "up", "down"}.intersection(own)]
    owners = {path.rpartition(".")[0] for path in paths}
    if len(owners) != 1 or "" in owners or [roles[path] for path in paths].count(("down",)) != 1:
        return None
    (owner,) = owners
    module, down = block.get_submodule(owner), next(path for path in paths if roles[path] == ("down",))
    shapes = [(shape_of(block.get_submodule(path)), len(roles[path])) for path in paths if path != down]
    if any(rows != count * shape_of(block.get_submodule(down))[1] for (rows, _), count in shapes):
        return None  # it has a gate that its names do not tell of
    used = [f"{owner}.{name}" for name in names_in_forward(module) if name != "chunk"]
    children = {f"{owner}.{name}": child for name, child in module.named_children()}
    others = [path for path in used if path not in paths]
    if not set(paths) <= set(used) <= set(children):
        return None
    passing = [path for path in others if type(children[path]) in (nn.Dropout, nn.Identity)]
    activations = [path for path in others if path not in passing]
    if len(activations) != 1 or list(children[activations[0]].parameters()):
        return None
    tail = tuple(path for path in passing if used.index(path) > used.index(down) > used.index(activations[0]))
    return OwnAttention(owner, activations[0], tuple(path for path in passing if path not in tail), tail)


def _named(layout: AroundAttention) -> set[str]:
    norms = layout.norm1, layout.cross_norm, layout.norm2
    paths = *norms, *layout.attentions, layout.mlp.mlp, *layout.after_attention, *layout.after_mlp
    return {path for path in paths if path}


def _around_an_mlp(block: nn.Module, mlp: OwnAttention) -> AroundAttention | None:
    used, children = set(names_in_forward(block)), set(child_table(block))
    for decoder in _DECODERS:
        if used == _named(decoder) | {mlp.mlp} and used <= children:
            return decoder._replace(mlp=mlp)
    is_gpt2 = children == _named(_GPT2) | {mlp.mlp} and used == children | _GPT2_CROSSING
    return _GPT2._replace(mlp=mlp) if is_gpt2 and "output_attentions" not in arguments_of(block) else None


def _with_its_own_mlp(block: nn.Module) -> AroundAttention | None:
    used = set(names_in_forward(block))
    if used == _named(_DISTILBERT) == set(child_table(block)):
        ffn = block.get_submodule(_DISTILBERT.mlp.mlp)
        is_chunked = set(names_in_forward(ffn)) == _CHUNKING
        return _DISTILBERT if is_chunked and set(names_in_forward(ffn, "ff_chunk")) == set(child_table(ffn)) else None
    for layout in (_WHISPER_ENCODER, _WHISPER_DECODER):
        named = _named(layout) | _INLINE_MLP
        is_whole = set(layout.attentions) <= set(child_table(block)) and "output_attentions" not in arguments_of(block)
        if is_whole and used in (named, named | _CLAMPING, named | _CLAMPING | {"isfinite", "all"}):
            order = names_in_forward(block).index
            return layout._replace(norms_last=order("fc2") < order("final_layer_norm"), clamps_fp16=used != named)
    return None


def layout_of(block: nn.Module, roles: Mapping[str, Roles]) -> AroundAttention | OwnAttention | None:
    mlp = _mlp(block, roles)
    if getattr(block, CHECKPOINTS_WITH_CACHE, False):
        return mlp
    return _with_its_own_mlp(block) if mlp is None else _around_an_mlp(block, mlp) or mlp
