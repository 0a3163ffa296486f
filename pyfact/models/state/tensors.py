"""A model's own tensors, without those of its adapters."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from ...compat.modules import buffer_table, child_table, parameter_table, unsaved_buffers
from ...nn.frozen import is_linear

HOLDER = "pyfact"  # the name of the module that owns an adapter's tensors


def joined(*steps: str) -> str:
    return ".".join(filter(None, steps))


def is_within(path: str, outer: str) -> bool:
    return not outer or f"{path}.".startswith(f"{outer}.")


def own_modules(model: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Under every path that they have."""
    yield prefix, model
    for name, child in child_table(model).items():
        if child is not None and name != HOLDER:
            yield from own_modules(child, joined(prefix, name))


def parameters_by_path(model: nn.Module) -> dict[str, nn.Parameter]:
    """A tied one is there under each of its paths."""
    return {
        joined(path, name): parameter
        for path, module in own_modules(model)
        for name, parameter in parameter_table(module).items()
        if parameter is not None
    }


def buffers_by_path(model: nn.Module) -> dict[str, Tensor]:
    """Those that a checkpoint holds. A linear's are part of its quantised weight."""
    return {
        joined(path, name): buffer
        for path, module in own_modules(model)
        for name, buffer in buffer_table(module).items()
        if buffer is not None and name not in unsaved_buffers(module)
        if not (buffer.is_meta or is_linear(module))
    }


def distinct_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Parameters and buffers, each under its first path."""
    first: dict[int, tuple[str, Tensor]] = {}
    for path, tensor in (*parameters_by_path(model).items(), *buffers_by_path(model).items()):
        first.setdefault(id(tensor), (path, tensor))
    return dict(first.values())


def tied_among(model: nn.Module, paths: list[str]) -> set[str]:
    """Those modules and parameters that share a parameter with something outside them."""
    homes: dict[int, list[str]] = {}
    for path, parameter in parameters_by_path(model).items():
        homes.setdefault(id(parameter), []).append(path)
    shared = [aliases for aliases in homes.values() if len(aliases) > 1]
    return {path for path in paths for aliases in shared if len({is_within(alias, path) for alias in aliases}) == 2}


def whole(tensor: Tensor) -> Tensor:
    """Gathers a tensor that FSDP has sharded."""
    return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).detach()


def is_sharded(model: nn.Module) -> bool:
    return any(hasattr(module, "unshard") for module in model.modules())


def rows_cast_from(now: Tensor, before: Tensor) -> Tensor:
    """For each row of two tensors of one shape, whether casts alone can have made `now` of `before`."""
    count = len(now) if now.dim() else 1
    now = now.detach().cpu().reshape(count, -1)
    before = before.detach().cpu().reshape(count, -1)
    same = torch.zeros(count, dtype=torch.bool)
    routes = [(), (torch.bfloat16,), (torch.float16,), (torch.bfloat16, torch.float16), (torch.float16, torch.bfloat16)]
    for route in routes if now.is_floating_point() else routes[:1]:
        rows = slice(None) if not route else (~same).nonzero()[:, 0]
        cast = before[rows]
        for dtype in (*route, now.dtype):
            cast = cast.to(dtype)
        same[rows] = ((cast == now[rows]) | (cast.isnan() & now[rows].isnan())).all(1)
    return same


def is_cast_of(now: Tensor, before: Tensor) -> bool:
    return now.shape == before.shape and (not now.numel() or bool(rows_cast_from(now, before).all()))
