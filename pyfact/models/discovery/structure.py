"""Which of a model's modules are its repeated blocks."""

import re
from collections.abc import Container, Iterator, Sequence
from enum import IntEnum
from typing import NamedTuple

from torch import nn

from ...compat.modules import Convolution, child_table
from ...nn.frozen import is_linear

CONTAINERS = (nn.ModuleList, nn.Sequential, nn.ModuleDict)
_ATTENTION_NAME = re.compile(r"att(n|ention)|^mha$|(^|_)att$", re.IGNORECASE)
_ATTENTION_CLASS = re.compile(r"Att(n|ention)(\d|\dd|V\d|Cl|Module)?$")
_HEAD_NAME = re.compile(r"(^|_)(heads?|classifier|predictor)$")
_QUERY_NAME = re.compile(r"(^|_)(w?q|w?qkv|query)($|_)", re.IGNORECASE)


class Likeness(IntEnum):
    """How much a module looks like a transformer block. Of nested candidates, the innermost of the best is one."""

    NONE = 0
    LINEARS = 1
    NORMED_LINEARS = 2  # as in MLP-Mixer, ConvNeXt and Mamba
    ATTENTION = 3
    ATTENTION_AND_MLP = 4
    KNOWN = 5


class Found(NamedTuple):
    path: str
    module: nn.Module
    likeness: Likeness
    parent: nn.Module


def is_attention(name: str, module: nn.Module) -> bool:
    if isinstance(module, nn.MultiheadAttention):
        return True
    return not is_linear(module) and bool(
        _ATTENTION_NAME.search(name) or _ATTENTION_CLASS.search(type(module).__name__)
    )


def is_layer_norm(module: nn.Module) -> bool:
    return bool(re.search("(Layer|RMS|Rms|Scale)Norm|Affine$", type(module).__name__))


def linears_in(module: nn.Module) -> Iterator[tuple[str, nn.Module, bool]]:
    """Each linear's path, the linear, and whether it belongs to an attention."""
    attentions: list[str] = []
    for path, member in module.named_modules():
        if is_attention(path.rpartition(".")[2], member):
            attentions.append(f"{path}." if path else "")
        if is_linear(member):
            yield path, member, f"{path}.".startswith(tuple(attentions))


def _likeness(name: str, module: nn.Module) -> Likeness:
    linears = [] if is_linear(module) else list(linears_in(module))
    attending = [inside or bool(_QUERY_NAME.search(path.rpartition(".")[2])) for path, _, inside in linears]
    if linears and (all(attending) or is_attention(name, module)):
        return Likeness.ATTENTION
    if linears and (any(attending) or any(is_attention(*child) for child in module.named_children())):
        return Likeness.ATTENTION_AND_MLP
    members = list(module.modules())
    if len(linears) > 1 and any(map(is_layer_norm, members)):
        return Likeness.NORMED_LINEARS
    is_plain_mlp = linears and not any(isinstance(member, Convolution) for member in members)
    return Likeness.LINEARS if is_plain_mlp else Likeness.NONE


def _twins(module: nn.Module, parent: nn.Module) -> int:
    return sum(type(sibling) is type(module) for sibling in parent.children())


def _is_named_as_a_block(module: nn.Module) -> bool:
    return type(module).__name__.endswith(("Block", "Layer"))


def _candidate(name: str, module: nn.Module, parent: nn.Module) -> Likeness:
    """Outside a list, only a whole transformer block counts, or a plain MLP among its like."""
    if isinstance(parent, CONTAINERS):
        return _likeness(name, module)
    if isinstance(module, CONTAINERS) or not (_twins(module, parent) > 1 or _is_named_as_a_block(module)):
        return Likeness.NONE
    likeness = _likeness(name, module)
    return likeness if likeness == Likeness.ATTENTION_AND_MLP else min(likeness, Likeness.LINEARS)


def _is_stage(inner: Sequence[Found]) -> bool:
    """A stage of blocks whose MLP is convolutional may have a linear of its own, and is still no block."""
    return any(
        found.likeness == Likeness.ATTENTION
        and isinstance(found.parent, CONTAINERS)
        and _twins(found.module, found.parent) > 1
        and _is_named_as_a_block(found.module)
        for found in inner
    )


def _as_attention(found: Found) -> Found:
    """A member of a list of attentions is no whole block, unless it is called one."""
    is_whole = found.likeness == Likeness.KNOWN or _is_named_as_a_block(found.module)
    return found if is_whole else found._replace(likeness=min(found.likeness, Likeness.ATTENTION))


def _stands_alone(found: Found, among: Sequence[Found]) -> bool:
    """Outside a list, a lone block or two wrapped linears may well be parts of a larger block."""
    if found.likeness == Likeness.KNOWN or isinstance(found.parent, CONTAINERS):
        return True
    return found.likeness > Likeness.LINEARS and len(among) > 1


def _search(module: nn.Module, prefix: str, known: Container[nn.Module]) -> list[Found]:
    found = []
    for name, child in module.named_children():
        path = prefix + name
        if child in known:
            found.append(Found(path, child, Likeness.KNOWN, module))
        elif child_table(child) and not is_linear(child):
            inner = _search(child, f"{path}.", known)
            if isinstance(child, CONTAINERS) and is_attention(name, child):
                inner = [_as_attention(block) for block in inner]
            best = max((block.likeness for block in inner if _stands_alone(block, inner)), default=Likeness.NONE)
            most = max((block.likeness for block in inner), default=Likeness.NONE)
            if _HEAD_NAME.search(name):
                is_whole_head = name in ("head", "heads", "classifier")  # it trains whole
                found += [b for b in inner if b.likeness >= (Likeness.KNOWN if is_whole_head else Likeness.ATTENTION)]
            elif best < Likeness.ATTENTION_AND_MLP and (own := _candidate(name, child, module)) > best and own >= most:
                found += inner if _is_stage(inner) else [Found(path, child, own, module)]
            else:
                found += inner
    return found


def _counts(block: Found, others: Sequence[Found]) -> bool:
    """A block without attention must be repeated, or stand among blocks that have one."""
    if block.likeness >= Likeness.ATTENTION:
        return True
    attending = [other for other in others if other.likeness >= Likeness.ATTENTION]
    if any(other.parent is block.parent for other in attending):
        return isinstance(block.parent, nn.ModuleList) or block.likeness == Likeness.NORMED_LINEARS
    is_repeated = _twins(block.module, block.parent) > 1
    if block.likeness == Likeness.NORMED_LINEARS:
        return is_repeated or _is_named_as_a_block(block.module)
    # XLM keeps its attentions in one list, and its MLPs in another beside it.
    owner = block.path.split(".")[:-2]
    if any(other.likeness == Likeness.ATTENTION and other.path.split(".")[:-2] == owner for other in attending):
        return is_repeated and isinstance(block.parent, nn.ModuleList)
    return is_repeated and all(other.likeness == Likeness.LINEARS for other in others)


def unknown_blocks(model: nn.Module, known: Container[nn.Module]) -> list[Found]:
    """The blocks that no family describes, in the model's order, each module once."""
    candidates = _search(model, "", known)
    blocks: dict[nn.Module, Found] = {}
    for block in candidates:
        if block.likeness != Likeness.KNOWN and _counts(block, candidates):
            blocks.setdefault(block.module, block)
    return list(blocks.values())
