"""Copies of a model's modules that share its tensors, so that a pool changes nothing in the model that it was given."""

import copy
from collections.abc import Mapping
from typing import TypeVar

from torch import Tensor, nn

Model = TypeVar("Model", bound=nn.Module)


def _shell(module: Model) -> Model:
    """Its attributes are the module's own objects, but its dicts of tensors, children and hooks are new."""
    shell = object.__new__(type(module))
    vars(shell).update({name: copy.copy(v) if isinstance(v, dict | set) else v for name, v in vars(module).items()})
    return shell


def twin_of(model: Model) -> Model:
    """In eval mode. A leaf is not copied deeply, as a quantised one keeps part of its weight in other objects."""
    kept: dict[int, object] = {}
    for module in model.modules():
        shared = [*module._parameters.values(), *module._buffers.values(), vars(module).get("generation_config")]
        kept |= {id(value): value for value in shared}
        if not module._modules:
            kept[id(module)] = _shell(module)
    return copy.deepcopy(model, kept).eval()


def with_tensors(module: Model, tensors: Mapping[str, Tensor], prefix: str = "") -> Model:
    """The module as its class wrote it, on other tensors. Unlike `functional_call`, this is safe beside other threads."""
    shell = _shell(module)
    vars(shell).pop("forward", None)
    for kind in ("_parameters", "_buffers"):
        vars(shell)[kind] = {name: tensors.get(prefix + name, own) for name, own in vars(module)[kind].items()}
    for name, child in module._modules.items():
        shell._modules[name] = None if child is None else with_tensors(child, tensors, f"{prefix}{name}.")
    return shell
