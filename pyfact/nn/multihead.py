"""torch's multi-head attention, for weights that it cannot multiply itself."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..compat.attention import multi_head_attention_of_identities

_ARGUMENTS = tuple(inspect.signature(F.multi_head_attention_forward).parameters)

Projection = Callable[[Tensor, Tensor, Tensor | None], Tensor]  # as `F.linear`


def attention_with(project: Projection, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Tensor, Tensor | None]:
    """`F.multi_head_attention_forward` of these arguments. Tokens come first in its arrays."""
    given = dict(zip(_ARGUMENTS, args, strict=False)) | dict(kwargs)
    query, key, value = given["query"], given["key"], given["value"]
    bias = given["in_proj_bias"]
    if given.get("use_separate_proj_weight"):
        weights = [given[f"{role}_proj_weight"] for role in "qkv"]
        q, k, v = map(project, (query, key, value), weights, [None] * 3 if bias is None else bias.chunk(3))
    else:
        weight = given["in_proj_weight"]
        of_query = project(query, weight, bias)
        of_key = of_query if key is query else project(key, weight, bias)
        of_value = of_key if value is key else project(value, weight, bias)
        q, k, v = [wide.chunk(3, -1)[role] for role, wide in enumerate((of_query, of_key, of_value))]
    identity = torch.eye(q.shape[-1], dtype=q.dtype, device=q.device)
    projected: dict[str, object] = {f"{role}_proj_weight": identity for role in ("q", "k", "v", "out")}
    projected |= dict.fromkeys(("in_proj_weight", "in_proj_bias", "out_proj_bias"))
    projected |= {"query": q.contiguous(), "key": k.contiguous(), "value": v.contiguous()}
    projected["use_separate_proj_weight"] = True
    mixed, shares = multi_head_attention_of_identities(**given | projected)
    return project(mixed, given["out_proj_weight"], given["out_proj_bias"]), shares
