"""The part of a block that can run fused.

A layout is offered only if the forward names nothing but the modules in it, so that no setting can matter. It is then
checked against that forward like any other.
"""

from collections.abc import Mapping

from torch import nn

from ...compat.modules import child_table
from ...compat.transformers import CHECKPOINTS_WITH_CACHE
from ...nn.frozen import shape_of
from .layouts import Decoder, OwnAttention
from .roles import Roles
from .source import names_in_forward

_SANDWICH = Decoder(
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


def layout_of(block: nn.Module, roles: Mapping[str, Roles]) -> Decoder | OwnAttention | None:
    mlp = _mlp(block, roles)
    if mlp is None or getattr(block, CHECKPOINTS_WITH_CACHE, False):
        return mlp
    used = set(names_in_forward(block))
    for decoder in _DECODERS:
        named = {decoder.norm1, decoder.attention, decoder.norm2, mlp.mlp, *decoder.after_attention, *decoder.after_mlp}
        if used == named - {None} and used <= set(child_table(block)):
            return decoder._replace(mlp=mlp)
    return mlp
