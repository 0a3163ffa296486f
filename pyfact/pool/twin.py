"""Copies of a model's modules that share its tensors, so that a pool changes nothing in the model that it was given."""

import copy
from collections.abc import Mapping
from typing import TypeVar

from torch import Tensor, nn

from ..compat.modules import (
    BUFFERS,
    COMPILED_CALL,
    PARAMETERS,
    buffer_table,
    child_table,
    forward_hooks,
    forward_pre_hooks,
    parameter_table,
)
from ..compat.torch import as_subclass
from ..weights import bitsandbytes

Model = TypeVar("Model", bound=nn.Module)


def _shell(module: Model) -> Model:
    """Its attributes are the module's own objects, but its dicts of tensors, children and hooks are new."""
    shell = object.__new__(type(module))
    vars(shell).update({name: copy.copy(v) if isinstance(v, dict | set) else v for name, v in vars(module).items()})
    vars(shell).pop(COMPILED_CALL, None)  # it would call the original
    return shell


def _alias(parameter: nn.Parameter) -> nn.Parameter:
    """Another object on the same storage, so that it keeps its values when the original's `data` is rebound."""
    if not bitsandbytes.holds(parameter):
        return nn.Parameter(parameter.detach(), parameter.requires_grad)
    alias = as_subclass(type(parameter), parameter.data, parameter.requires_grad)
    vars(alias).update(vars(parameter))
    if state := vars(parameter).get("quant_state"):  # which changes with the data when a 4-bit weight is repacked
        vars(alias)["quant_state"] = copy.copy(state)
    return alias


def detached_tensors(model: nn.Module) -> dict[int, Tensor]:
    """By the original's id. Running statistics change in place, so they are copied; masks and indices do not."""
    parameters = {id(parameter): _alias(parameter) for parameter in model.parameters()}
    return parameters | {id(b): b.detach().clone() if b.is_floating_point() else b.detach() for b in model.buffers()}


def twin_of(model: Model, tensors: Mapping[int, Tensor] | None = None) -> Model:
    """In eval mode, with the same hooks, and the same tensors but for those that `tensors` has under their ids.

    A leaf is not copied deeply, as a quantised one keeps part of its weight in other objects.
    """
    kept: dict[int, object] = {}
    for module in model.modules():
        shared = [
            *parameter_table(module).values(),
            *buffer_table(module).values(),
            vars(module).get("generation_config"),
        ]
        shared += [*forward_pre_hooks(module).values(), *forward_hooks(module).values()]
        kept |= {id(value): value for value in shared}
    kept |= tensors or {}
    for module in model.modules():
        if not child_table(module):
            shell = kept[id(module)] = _shell(module)
            for kind in (PARAMETERS, BUFFERS):
                vars(shell)[kind] = {name: kept[id(tensor)] for name, tensor in vars(module)[kind].items()}
    twin = copy.deepcopy(model, kept).eval()
    for (path, module), copied in zip(model.named_modules(), twin.modules(), strict=True):
        if child_table(module) and "forward" in vars(module) and vars(module)["forward"] is vars(copied)["forward"]:
            raise ValueError(
                f"{path or 'the model'} has been given a function as its forward, which would pass the pool's adapters "
                "by: make it a bound method"
            )
    return twin


def with_tensors(module: Model, tensors: Mapping[str, Tensor], prefix: str = "") -> Model:
    """The module as its class wrote it, on other tensors. Unlike `functional_call`, this is thread-safe."""
    shell = _shell(module)
    vars(shell).pop("forward", None)
    for kind in (PARAMETERS, BUFFERS):
        vars(shell)[kind] = {name: tensors.get(prefix + name, own) for name, own in vars(module)[kind].items()}
    for name, child in child_table(module).items():
        child_table(shell)[name] = None if child is None else with_tensors(child, tensors, f"{prefix}{name}.")
    return shell
