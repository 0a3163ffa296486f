"""Whatever trains is kept in fp32, also in a half-precision model, whose spacing would swallow most updates.

The module that owns such a tensor still computes in the model's dtype. A layer runs under autocast for that. A larger
module, such as one with a class token, reads rounded copies while it runs, so that its children run as they did.
"""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from ...compat.modules import (
    CALL,
    CONVERT,
    buffer_table,
    call_as_written,
    child_table,
    convert_as_written,
    parameter_table,
)
from ...compat.transformers import is_transformers_model, report_dtype
from ...compat.trees import tree_leaves, tree_map_only
from ...nn.factors import keeping_fp32
from ...numerics import HALVES
from ..discovery.family import module_at
from ..discovery.source import ANY_CHILD, weights_read_by
from ..discovery.structure import CONTAINERS
from .tensors import joined, own_modules

Rounding = Callable[[Tensor, torch.dtype], Tensor]


@dataclass(eq=False)
class _Owner:
    """A module that computes with master tensors."""

    module: nn.Module
    dtype: torch.dtype  # what they would be in, had they followed the model's casts
    is_root: bool  # then its output may be a loss, and stays as it is
    names: set[str] = field(default_factory=set)
    reads_a_child: bool = False  # it computes with a child's master weight, and may never call that child
    running: int = 0  # calls under way, on all threads

    @property
    def tensors(self) -> list[Tensor]:
        members = parameter_table(self.module) | buffer_table(self.module)
        return [tensor for name in self.names if (tensor := members.get(name)) is not None]

    def get_dtype(self) -> torch.dtype:
        return self.dtype

    def convert(self, function: Callable[[Tensor], Tensor], recurse: bool = True) -> nn.Module:
        """Stands in for `_apply`, through which every cast and move goes."""
        self.dtype = function(torch.empty(0, dtype=self.dtype, device="cpu")).dtype
        self.wrap_call()
        return convert_as_written(self.module, keeping_fp32(function, self.tensors), recurse)

    @property
    def is_layer(self) -> bool:
        return not child_table(self.module) or isinstance(self.module, nn.MultiheadAttention)

    def wrap_call(self) -> None:
        """Around the whole call, since transformers and accelerate put their own `forward` on a module at will."""
        if self.dtype in HALVES:
            vars(self.module)[CALL] = self.call
        else:
            vars(self.module).pop(CALL, None)

    def call(self, *args: object, **kwargs: object) -> object:
        def forward() -> object:
            return call_as_written(self.module, *args, **kwargs)

        inner = forward if self.is_layer else functools.partial(_on_rounded_copies, self, forward)
        if not (self.is_layer or self.reads_a_child):
            return inner()
        return _under_autocast(self, inner, [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)])

    def release(self) -> None:
        for name in (CONVERT, CALL):
            vars(self.module).pop(name, None)


def half_dtype_of(module: nn.Module) -> torch.dtype | None:
    """For a module that has master tensors in a half-precision model: the dtype that it computes in."""
    owner = getattr(vars(module).get(CALL), "__self__", None)
    return owner.dtype if isinstance(owner, _Owner) else None


def _under_autocast(owner: _Owner, forward: Callable[[], object], given: list[Tensor]) -> object:
    device = given[0].device.type if given else "cpu"
    if device == "meta":
        return forward()
    if torch.is_autocast_enabled(device):
        output = forward()
        narrows = not any([tensor.is_floating_point() for tensor in given])  # autocast leaves a look-up alone
    else:
        with torch.autocast(device, owner.dtype):
            output = forward()
        narrows = True
    if owner.is_root or not narrows:
        return output
    return tree_map_only(Tensor, lambda y: y.to(owner.dtype) if y.dtype == torch.float32 else y, output)


def _on_rounded_copies(owner: _Owner, forward: Callable[[], object]) -> object:
    """An instance's own attribute is found before its parameter of that name."""
    settings = owner.module.__dict__
    names = [name for name in sorted(owner.names) if name in parameter_table(owner.module)]
    owner.running += 1
    for name in names:
        settings[name] = parameter_table(owner.module)[name].to(owner.dtype)  # type: ignore[union-attr]
    try:
        return forward()
    finally:
        owner.running -= 1
        for name in () if owner.running else names:
            settings.pop(name, None)


def _vectors(module: nn.Module) -> list[str]:
    """A norm takes its gain, offset and statistics in one dtype."""
    members = parameter_table(module) | buffer_table(module)
    return [name for name, t in members.items() if t is not None and t.is_floating_point() and t.dim() < 2]


def _reader_of(model: nn.Module, path: str) -> str | None:
    """The path of the module that may compute with this one's weight itself."""
    parent, _, child = path.rpartition(".")
    while parent and type(model.get_submodule(parent)) in CONTAINERS:
        parent, child = parent.rpartition(".")[0], ANY_CHILD
    return parent if child in weights_read_by(type(model.get_submodule(parent))) else None  # type: ignore[arg-type]


class Masters:
    def __init__(self) -> None:
        self.owners: dict[str, _Owner] = {}  # by path
        self.with_parameters: list[nn.Module] = []
        self.held: dict[nn.Module, set[nn.Parameter]] = {}
        self.reporting: set[nn.Module] = set()  # those that have been told their dtype

    def dtype_at(self, path: str, tensor: Tensor) -> torch.dtype:
        """What the tensor at this path would be in, if it did not train."""
        place, _, name = path.rpartition(".")
        owner = self.owners.get(place)
        return owner.dtype if owner is not None and name in owner.names else tensor.dtype

    def survey(self, model: nn.Module) -> None:
        """Notes the modules that have parameters, so that the look before each forward pass is short."""
        self.with_parameters = [module for _, module in own_modules(model) if parameter_table(module)]

    def unheld(self, model: nn.Module) -> list[nn.Parameter]:
        """The parameters that should be masters and are not."""
        found = []
        for path, owner in self.owners.items():  # a resize builds a new output layer, in the dtype of the old weight
            module = module_at(model, path) if path else model
            if module is not None and module is not owner.module and module not in self.held:
                found += [p for name, p in parameter_table(module).items() if p is not None and name in owner.names]
        for module in self.with_parameters:
            for parameter in parameter_table(module).values():
                if parameter is None or not parameter.requires_grad or type(parameter) is not nn.Parameter:
                    continue
                if parameter not in self.held.get(module, ()):
                    found.append(parameter)
        return found

    def _owner_at(self, model: nn.Module, path: str, dtype: torch.dtype) -> _Owner:
        module = model.get_submodule(path)
        owner = next((owner for owner in self.owners.values() if owner.module is module), None)
        if owner is None:
            owner = _Owner(module, dtype, is_root=module is model)
            vars(module)[CONVERT] = owner.convert
            owner.wrap_call()
        self.owners[path] = owner
        return owner

    def hold(self, model: nn.Module, parameters: Iterable[nn.Parameter]) -> None:
        """Makes masters of these, in every module that holds one."""
        wanted = set(parameters)
        homes = [
            (path, name, parameter)
            for path, module in own_modules(model)
            for name, parameter in parameter_table(module).items()
            if parameter is not None and parameter in wanted
        ]
        dtypes = {parameter: parameter.dtype for _, _, parameter in homes}
        for path, name, parameter in homes:
            if (dtype := self.dtype_at(joined(path, name), parameter)) in HALVES:
                dtypes[parameter] = dtype
        for path, name, parameter in homes:
            owner = self._owner_at(model, path, dtypes[parameter])
            owner.names |= {name, *(_vectors(owner.module) if owner.is_layer else ())}
            self.held.setdefault(owner.module, set()).add(parameter)
            for tensor in owner.tensors:
                if tensor.dtype in HALVES:
                    tensor.data = tensor.data.float()
                    tensor.grad = None if tensor.grad is None else tensor.grad.float()
            if (reader := _reader_of(model, path)) is not None:
                self._owner_at(model, reader, dtypes[parameter]).reads_a_child = True
        self._report_dtypes(model)

    def _report_dtypes(self, model: nn.Module) -> None:
        """A model of transformers' whose first parameter is a master would take itself for an fp32 one."""
        halves = [owner for owner in self.owners.values() if owner.dtype in HALVES]
        owners = {tensor: owner for owner in halves for tensor in owner.tensors}
        for _, module in own_modules(model) if owners else ():
            if is_transformers_model(module):
                every = (p for _, member in own_modules(module) for p in parameter_table(member).values())
                first = next((p for p in every if p is not None and p.is_floating_point()), None)
                if first is not None and first in owners:
                    report_dtype(module, owners[first].get_dtype)
                    self.reporting.add(module)

    def release(self, rounding: Rounding = Tensor.to) -> None:
        """Gives each tensor the dtype that the model's other tensors have."""
        for owner in self.owners.values():
            for tensor in owner.tensors if owner.dtype in HALVES else ():
                if tensor.dtype == torch.float32:
                    tensor.grad = None
                    tensor.data = rounding(tensor.data, owner.dtype)
        for owner in self.owners.values():
            owner.release()
        for module in self.reporting:
            vars(module).pop("parameters", None)
        self.reporting = set()
        self.owners = {}
        self.held = {}
