"""The role of each linear in a block, by its name and shape."""

import re

from torch import nn

from ...nn.frozen import shape_of
from .structure import linears_in

Roles = tuple[str, ...]

_FILLERS = frozenset({"proj", "projection", "lin", "linear", "to", "w", "layer", "net", "dense", "head", "0"})
_CROSS = re.compile(r"cross|encoder_att|encdec|enc_dec|multihead_attn|xattn", re.IGNORECASE)
_QKV = "q", "k", "v"


def _table(names: dict[Roles, str]) -> dict[str, Roles]:
    return {name: roles for roles, listed in names.items() for name in listed.split()}


_IN_ATTENTION = _table(
    {
        ("q",): "q query queries wq q_attn",
        ("k",): "k key keys wk",
        ("v",): "v value values wv",
        ("o",): "o out output wo c",
        ("k", "v"): "kv wkv key_value",
        _QKV: "qkv wqkv c_attn in query_key_value queries_keys_values",
    }
)
_IN_MLP = _table(
    {
        ("gate",): "gate_proj wi_0 fc1_g",
        ("up",): "up_proj fc1 fc_1 fc1_x linear_fc1 c_fc lin1 linear1 linear_1 wi wi_1 w1 w3 dense_h_to_4h fc_in "
        "intermediate.dense intermediate_dense dense1 pwconv1 proj_in",
        ("down",): "down_proj fc2 fc_2 linear_fc2 c_proj lin2 linear2 linear_2 wo w2 dense_4h_to_h fc_out "
        "output.dense output_dense dense2 pwconv2 proj_out",
        ("gate", "up"): "gate_up_proj weights_in",
    }
)
# Their fused rows go head by head, or in another order than q, k, v.
_INTERLEAVING_LINEARS = ("query_key_value", "queries_keys_values")
_INTERLEAVING_CLASSES = re.compile(
    r"transformers\.models\.(codegen|deberta|minimax|levit)\.|timm\.models\.(levit|efficientformer|tiny_vit|maxxvit)\."
)


def _attention_roles(path: str, layer: nn.Module, is_inside: bool) -> Roles:
    if isinstance(layer, nn.MultiheadAttention):
        return _QKV
    *owners, name = path.lower().split(".")
    if name.isdigit() or name == "linear":  # wrapped, as in to_out.0
        *owners, name = owners or [name]
    essence = "_".join(word for word in name.split("_") if word not in _FILLERS)
    roles = _IN_ATTENTION.get(essence, ("o",) if is_inside and not essence else ())
    if not is_inside and (owners or name in _IN_MLP or essence in ("in", "c")):
        return ()  # only a block's own children serve an attention that it computes itself
    return ("k", "v") if name == "c_attn" and _CROSS.search(path) else roles


def _mlp_roles(path: str, block: nn.Module) -> Roles:
    steps = path.lower().split(".")
    if "experts" in steps:
        return ()
    if steps[-1] == "w1" and hasattr(block.get_submodule(path.rpartition(".")[0]), "w3"):
        return ("gate",)
    return _IN_MLP.get(".".join(steps[-2:])) or _IN_MLP.get(steps[-1], ())


def _unnamed_mlp(block: nn.Module, paths: list[str]) -> dict[str, Roles]:
    """Two linears of one module that widen and narrow again, as in an `nn.Sequential`."""
    found: dict[str, Roles] = {}
    for up, down in zip(paths, paths[1:], strict=False):
        (wide, width), back = shape_of(block.get_submodule(up)), shape_of(block.get_submodule(down))
        if up.rpartition(".")[0] == down.rpartition(".")[0] and back == (width, wide) and wide > width:
            found |= {up: ("up",), down: ("down",)}
    return found


def is_marked_cross(block: nn.Module, path: str) -> bool:
    """Whether only a flag says that a linear serves a cross-attention, as in diffusers' `attn2`."""
    steps = path.split(".")
    above = [block.get_submodule(".".join(steps[:depth])) for depth in range(1, len(steps))]
    flagged = [module for module in above if vars(module).get("is_cross_attention") is True]
    return not _CROSS.search(path) and any(type(module).__module__.startswith("diffusers.") for module in flagged)


def roles_in(block: nn.Module) -> dict[str, Roles]:
    """By path from the block. A linear whose role is not known has none."""
    found: dict[str, Roles] = {}
    outside_attention = []
    for path, layer, is_inside in linears_in(block):
        roles = _attention_roles(path, layer, is_inside)
        if roles and (_CROSS.search(path) or is_marked_cross(block, path)):
            roles = tuple(f"cross_{role}" for role in roles)
        found[path] = roles or (() if is_inside and "mlp" not in path else _mlp_roles(path, block))
        if not (found[path] or is_inside or "experts" in path.split(".")):
            outside_attention.append(path)
    has_mlp = any("down" in roles for roles in found.values())
    return found if has_mlp else found | _unnamed_mlp(block, outside_attention)


def is_interleaved(block: nn.Module, path: str) -> bool:
    """Whether a fused linear's roles do not each have one run of rows."""
    parent, _, name = path.rpartition(".")
    owner = block.get_submodule(parent)
    if name in _INTERLEAVING_LINEARS or _INTERLEAVING_CLASSES.match(type(owner).__module__):
        return True
    return vars(owner).get("multi_query") is False  # GPT-BigCode
