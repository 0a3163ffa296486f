"""Decides on each call whether an attention runs inside its block's node."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from ...discovery.family import Block
from .. import conventions
from ..sublayer import Attending, Unfusable, is_given
from .caches import empty_layer, given_cache
from .code import AttentionCode
from .insides import TABLES, Arithmetic, Insides
from .masks import shared_ranges
from .trial import arithmetic_of

_UNDERSTOOD = ("attention_mask", "is_causal", TABLES, *conventions.CACHES, *conventions.INERT)


class _Verdict(NamedTuple):
    implementation: str | None
    table_width: int | None
    settings: list[object]
    arithmetic: Arithmetic | str


def _paths(block: Block, attention: str, roles: str, prefix: str) -> list[str]:
    """From the attention, of its linears with these roles."""
    linears = [linear for linear in block.linears if linear.path.startswith(f"{attention}.")]
    paths = [linear.path for role in roles for linear in linears if prefix + role in linear.roles]
    return [path.removeprefix(f"{attention}.") for path in dict.fromkeys(paths)]


def _table_width(tables: object) -> int | None:
    cos = tables[0] if isinstance(tables, tuple | list) and len(tables) > 0 else None
    return cos.shape[-1] if isinstance(cos, Tensor) and cos.dim() > 0 else None


class OpenedAttention:
    """Making one raises `Unfusable` if no call can be taken."""

    def __init__(self, block: Block, path: str, cross: bool) -> None:
        module = block.module.get_submodule(path)
        projections, outputs = (_paths(block, path, roles, "cross_" * cross) for roles in ("qkv", "o"))
        if len(projections) not in ((3,) if cross else (1, 3)) or len(outputs) != 1:
            raise Unfusable("its linears are not q, k, v and o")
        if "config" not in vars(module):
            raise Unfusable("it has no config to name its implementation")
        self.insides = Insides(module, projections, outputs[0], cross)
        self.code = AttentionCode(module)
        self.read_arguments = sorted(self.code.keywords.difference(_UNDERSTOOD))

        # A model that is compiled before it has run cannot be tried then, so the likely call is tried now.
        share = (getattr(module.config, "rope_parameters", None) or {}).get("partial_rotary_factor", 1.0)
        self.verdict = self._tried(int(self.insides.head_width * share) if self.insides.takes_tables else None)

    def _tried(self, table_width: int | None) -> _Verdict:
        named = conventions.implementation(self.insides.module)
        is_known = named in ("sdpa", "eager")
        found = arithmetic_of(self.insides, self.code, table_width) if is_known else f"its implementation is {named}"
        return _Verdict(named, table_width, self.code.noted_values(), found)

    def _arithmetic(self, table_width: int | None) -> Arithmetic | str:
        verdict = self.verdict
        is_same_call = verdict.implementation == conventions.implementation(self.insides.module)
        is_same_call = is_same_call and verdict.table_width == table_width
        if is_same_call and verdict.settings == self.code.values() and self.code.holds():
            return verdict.arithmetic
        if torch.compiler.is_compiling():
            return "it has changed since it last ran uncompiled"
        try:
            self.code = AttentionCode(self.insides.module)
        except Unfusable as error:
            return str(error)
        self.read_arguments = sorted(self.code.keywords.difference(_UNDERSTOOD))
        self.verdict = self._tried(table_width)
        return self.verdict.arithmetic

    def read(self, hidden: Tensor, states: Tensor | None, kwargs: Mapping[str, object]) -> Attending | str:
        """What the attention does with these keywords, or why it must run itself."""
        insides, module = self.insides, self.insides.module
        cache, place = given_cache(kwargs), None
        if cache is not None:
            if not self.code.takes_cache:
                return "it is given a cache in which it has no place"
            keys = (hidden if states is None else states).shape[-2]
            place = empty_layer(cache, vars(module)["layer_idx"], keys, insides.cross, self.code.knows_pairs)
        if isinstance(place, str):
            return place
        if is_given(kwargs.get("output_attentions")) or getattr(module.config, "output_attentions", False):
            return "the attention maps are asked for"
        arithmetic = self._arithmetic(_table_width(kwargs.get(TABLES)) if insides.takes_tables else None)
        if isinstance(arithmetic, str):
            return arithmetic
        for name, value in kwargs.items():
            if is_given(value) and name in self.read_arguments:
                return f"it is given the argument {name}"
        if kwargs.get("is_causal") not in (None, getattr(module, "is_causal", None)):
            return "it is given another is_causal than its own"
        if any([part.module.weight.requires_grad for part in insides.mixer.head_norms]):
            return "the norms of its heads train"
        attending = insides.attending(arithmetic, hidden, states, kwargs, place)
        if isinstance(attending, str):
            return attending
        if attending.dropout == 1:
            return "it drops every score"
        ranges = None if attending.mask is None else shared_ranges(attending.mask, hidden.shape[1], self)
        return attending if ranges is None else attending._replace(mask=None, ranges=ranges)
