"""Puts an adapter's overlays into the model, for every call that may read their parameters."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from ...compat.accelerate import UNPREPARED_FORWARD
from ...compat.forwards import has_foreign_forward, runs_hub_kernel
from ...compat.transformers import is_transformers_model
from ...nn.overlays import Overlay, PairOverlay, RowOverlay, forward_with
from ...numerics import ceil_div
from ..blocks.watch import is_as_written
from ..discovery.readers import readings_in
from ..state.holder import Holder


def _is_rewritten(reader: nn.Module) -> bool:
    """accelerate's autocast around the model's own forward does not count."""
    inner = vars(reader).get(UNPREPARED_FORWARD)
    is_replaced = has_foreign_forward(reader) and getattr(inner, "__func__", None) is not type(reader).forward
    return is_replaced or not is_as_written(type(reader))


def _before_reader(overlay: Overlay, reader: nn.Module, _: object) -> None:
    """Another's forward, such as TRL's, may give the head's weight to a Function, which takes no stand-in."""
    if overlay.switch.on and not overlay.stored.is_meta:
        is_head = isinstance(overlay.module, nn.Linear)
        is_eager = not torch.compiler.is_compiling()
        overlay.lend(as_dense=is_head and is_eager and torch.is_grad_enabled() and _is_rewritten(reader))


def _after_reader(overlay: Overlay, *_: object) -> None:
    overlay.take_back()


def _refuse_hub_kernels(overlay: PairOverlay, parent: nn.Module, _: object) -> None:
    if overlay.switch.on and (runs_hub_kernel(parent) or runs_hub_kernel(overlay.module)):
        raise RuntimeError(
            f"a kernel from the Hub runs {type(parent).__name__}, and would skip the update of its experts: load the "
            "model without use_kernels, merge the adapter first, or give a new one only the roles of attention"
        )


def _refuse_resizing(
    model: Any, new_num_tokens: int | None = None, pad_to_multiple_of: int | None = None, mean_resizing: bool = True
) -> nn.Embedding:
    """Scripts often ask for the size that a load has already given the table."""
    table = model.get_input_embeddings()
    unit = pad_to_multiple_of or 1
    if ceil_div(new_num_tokens or table.num_embeddings, unit) * unit == table.num_embeddings:
        return table
    raise ValueError(
        "this adapter has rows or a pair in the table of tokens, which a resize would leave behind: resize first, and "
        "then apply or load the adapter"
    )


def _above(model: nn.Module, path: str) -> list[nn.Module]:
    steps = path.split(".")
    return [model.get_submodule(".".join(steps[:depth])) for depth in range(len(steps))]


def _readers(model: nn.Module, path: str) -> list[nn.Module]:
    reading = readings_in(model, [path]).get(path)
    is_head = isinstance(model.get_submodule(path), nn.Linear)
    scoring = [module for module in _above(model, path) if is_head and is_transformers_model(module)]
    return list(dict.fromkeys([*scoring, *(reading.readers if reading else ())]))


def attach_overlays(model: nn.Module, holder: Holder, overlays: Sequence[Overlay]) -> None:
    holder.overlays = list(overlays)
    paths = {module: path for path, module in model.named_modules()}
    for module in dict.fromkeys(overlay.module for overlay in overlays):
        own = [overlay for overlay in overlays if overlay.module is module]
        first = own[0]
        above = _above(model, paths[module])
        holder.override(module, "forward", functools.partial(forward_with, own))
        if isinstance(first, RowOverlay) or isinstance(module, nn.Linear):
            for reader in _readers(model, paths[module]):
                holder.hooks.append(reader.register_forward_pre_hook(functools.partial(_before_reader, first)))
                after = functools.partial(_after_reader, first)
                holder.hooks.append(reader.register_forward_hook(after, always_call=True))
        elif isinstance(first, PairOverlay) and first.matrices.experts is not None:
            holder.hooks.append(above[-1].register_forward_pre_hook(functools.partial(_refuse_hub_kernels, first)))
        if isinstance(module, nn.Embedding | nn.Linear):
            for resizer in filter(is_transformers_model, above):
                holder.override(resizer, "resize_token_embeddings", functools.partial(_refuse_resizing, resizer))
