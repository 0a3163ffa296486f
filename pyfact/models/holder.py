"""The one module that owns an adapter's tensors, and remembers how to undo its changes to the model."""

import types
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from ..ambient import Switch
from ..config import Config, FacTConfig
from ..nn.binding import Binding
from ..nn.frozen import is_ours
from .backbone_state import BackboneState
from .family import RULES
from .heads import Head

ATTRIBUTE = "pyfact"

Owned = TypeVar("Owned", bound=nn.Module)


@dataclass(frozen=True)
class Coverage:
    """What decides, beside the config, where an adapter goes. Only a loaded adapter departs from the defaults."""

    rules: int = RULES
    extras: tuple[str, ...] = ()  # paths of further tensors that trained or changed, which count as heads
    ranks: Mapping[str, int] | None = None  # a PEFT adapter's linears, by key
    unties: bool = False  # PEFT trains a copy of a head, so what was tied to it stays as it is


class _Override(NamedTuple):
    module: nn.Module
    name: str
    before: dict[str, object]  # the attribute, if there was one


class Holder(nn.Module):
    """Lives at `model.pyfact`. Its `state_dict` keys are the names in an adapter file."""

    def __init__(self, config: Config, families: list[str], coverage: Coverage) -> None:
        super().__init__()
        self.config, self.families, self.coverage, self.switch = config, families, coverage, Switch()
        self.labels: list[str] | None = None
        self.metadata: dict[str, object] = {}
        self.backbone = BackboneState()
        # Plain containers: the modules in them belong to the model, and must not be registered here.
        self.head_paths: dict[str, str] = {}
        self.original_heads: dict[str, Head] = {}
        self.resting_heads: dict[str, Head] = {}  # the trained ones, while the adapter is switched off
        self.original_labels: list[str] | None = None
        self.was_trainable: list[str] = []
        self.bindings: dict[nn.Module, Binding] = {}
        self.classes: list[tuple[nn.Module, type]] = []
        self.overrides: list[_Override] = []
        self.hooks: list[RemovableHandle] = []
        self.adapted_blocks: dict[nn.Module, str | None] = {}  # with the reason, for one that never runs fused

    @property
    def op(self) -> str:
        """The public op whose back end the blocks take."""
        return f"{self.config.format}_linear" if isinstance(self.config, FacTConfig) else "uniadapter"

    def forward(self, x: Tensor) -> Tensor:
        """An `nn.Sequential` model calls all its children."""
        return x

    def add(self, name: str, module: Owned) -> Owned:
        """Registers a module under a dotted name, unless one is there; returns the one that is."""
        *steps, last = name.split(".")
        parent: nn.Module = self
        for step in steps:
            if not hasattr(parent, step):
                parent.add_module(step, nn.Module())
            parent = getattr(parent, step)
        if not hasattr(parent, last):
            parent.add_module(last, module)
        return getattr(parent, last)

    def reclass(self, layer: nn.Module, cls: type) -> None:
        """Changes a layer's class in place, so that its parameters, hooks and outside references all stay."""
        self.classes.append((layer, type(layer)))
        layer.__class__ = cls

    def override(self, module: nn.Module, name: str, value: object) -> None:
        self.overrides.append(_Override(module, name, {name: vars(module)[name]} if name in vars(module) else {}))
        vars(module)[name] = value

    def undo(self) -> None:
        for layer, cls in self.classes:
            layer.__class__ = cls
        for module, name, before in reversed(self.overrides):
            settings = vars(module)
            # accelerate wraps the forward that it finds, and its wrapper must stay.
            if is_ours(settings.get("_old_forward")):
                settings["_old_forward"] = types.MethodType(type(module).forward, module)
            if name != "forward" or "_old_forward" not in settings:
                settings.pop(name, None)
                settings.update(before)
        for hook in self.hooks:
            hook.remove()


def unwrap(model: nn.Module) -> nn.Module:
    """The model inside DistributedDataParallel and torch.compile."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    if isinstance(model, nn.parallel.DistributedDataParallel):
        return unwrap(model.module)
    inner = model._modules.get("_orig_mod")
    return model if inner is None else unwrap(inner)


def find_holder(model: nn.Module) -> tuple[nn.Module, Holder] | None:
    """The module that `apply` was given, and its holder."""
    for module in unwrap(model).modules():
        holder = module._modules.get(ATTRIBUTE)
        if isinstance(holder, Holder):
            return module, holder
    return None


def require_holder(model: nn.Module) -> tuple[nn.Module, Holder]:
    found = find_holder(model)
    if found is None:
        raise ValueError(f"this {type(model).__name__} has no adapter: call pyfact.apply or pyfact.load_adapter first")
    return found
