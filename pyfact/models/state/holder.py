"""The one module that owns an adapter's tensors, and remembers how to undo its changes to the model."""

import dataclasses
import types
from collections.abc import Sequence
from typing import NamedTuple, NoReturn, TypeVar

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from ...ambient import Switch
from ...compat.accelerate import WRAPPED_FORWARD
from ...compat.forwards import forward_name, is_ours
from ...compat.modules import COMPILED_MODULE, child_table
from ...config import Config, structure_of
from ...nn.binding import Binding
from ...nn.overlays import Overlay
from ..discovery.family import Block
from ..discovery.structure import CONTAINERS
from .heads import Head, heads_at
from .masters import Masters
from .originals import Originals
from .placement import Placement, TokenTable
from .tensors import HOLDER

Owned = TypeVar("Owned", bound=nn.Module)


class _Override(NamedTuple):
    module: nn.Module
    name: str
    before: dict[str, object]  # the attribute, if there was one


class Holder(nn.Module):
    """Lives at `model.pyfact`. Its `state_dict` keys are the names in an adapter file."""

    originals: Originals  # from when it is attached

    def __init__(
        self, config: Config, families: list[str], placements: Sequence[Placement], token_tables: Sequence[TokenTable]
    ) -> None:
        super().__init__()
        self.config = config
        self.families = families
        self.placements = list(placements)
        self.token_tables = list(token_tables)
        self.switch = Switch()
        self.labels: list[str] | None = None
        self.metadata: dict[str, object] = {}
        self.masters = Masters()
        self.host_path = ""  # of the module that it is a child of
        self.head_paths: dict[str, str] = {}  # by the name that each head is stored under
        self.original_labels: list[str] | None = None
        self.original_problem_type: str | None = None
        # Plain containers: the modules in them belong to the model, and must not be registered here.
        self.bindings: dict[nn.Module, Binding] = {}
        self.overlays: list[Overlay] = []
        self.all_bindings: list[Binding] = []  # those of the overlays too
        self.classes: list[tuple[nn.Module, type]] = []
        self.overrides: list[_Override] = []
        self.hooks: list[RemovableHandle] = []
        self.adapted_blocks: dict[nn.Module, str | None] = {}  # with the reason, for one that never runs fused

    @property
    def op(self) -> str:
        """The public op whose back end the blocks take."""
        return self.config.op

    @property
    def layout(self) -> tuple[object, ...]:
        """Holders with the same have the same tensors, in the same places."""
        return structure_of(self.config), self.placements, self.token_tables, self.head_paths

    def take_config(self, config: Config) -> None:
        """One of the same structure. The bindings keep any rate of dropout that a trainer has set."""
        self.config = config
        for binding in self.all_bindings:
            binding.config = dataclasses.replace(binding.config, scale=config.scale)

    def heads_of(self, model: nn.Module) -> dict[str, Head]:
        return heads_at(model, self.head_paths)

    def move_into(self, model: nn.Module, blocks: Sequence[Block]) -> None:
        """A list with a forward of its own, such as a `SentenceTransformer`, would take a child for one more stage."""
        if isinstance(model, nn.Sequential) and type(model).forward is not nn.Sequential.forward:
            steps = blocks[0].path.split(".")
            depths = [depth for depth, own in enumerate(blocks[0].ancestors) if not isinstance(own, CONTAINERS)]
            self.host_path = ".".join(steps[: depths[0]]) if depths else ""
        model.get_submodule(self.host_path).add_module(HOLDER, self.train(model.training))
        if self.host_path:
            self.override(model, HOLDER, self)

    def _replicate_for_data_parallel(self) -> NoReturn:
        raise RuntimeError(
            "nn.DataParallel cannot copy an adapted model, and Trainer uses it whenever several GPUs are visible: use "
            "pyfact.AdapterTrainer, start one process for each GPU with torchrun, or set CUDA_VISIBLE_DEVICES"
        )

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
        """A forward goes beneath accelerate's wrapper, if there is one."""
        place = forward_name(module) if name == "forward" else name
        before = {name: vars(module)[name]} if place == name and name in vars(module) else {}
        self.overrides.append(_Override(module, name, before))
        vars(module)[place] = value

    def undo(self) -> None:
        for layer, cls in self.classes:
            layer.__class__ = cls
        for module, name, before in reversed(self.overrides):
            settings = vars(module)
            # accelerate wraps the forward that it finds, and its wrapper must stay.
            if is_ours(settings.get(WRAPPED_FORWARD)):
                settings[WRAPPED_FORWARD] = types.MethodType(type(module).forward, module)
            if name != "forward" or WRAPPED_FORWARD not in settings:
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
    inner = child_table(model).get(COMPILED_MODULE)
    return model if inner is None else unwrap(inner)


def find_holders(model: nn.Module) -> dict[str, tuple[nn.Module, Holder]]:
    """Each module that `apply` was given, and its holder, by its path."""
    found = {}
    for path, module in unwrap(model).named_modules():
        holder = vars(module).get(HOLDER) or child_table(module).get(HOLDER)
        if isinstance(holder, Holder) and (HOLDER in vars(module) or not holder.host_path):
            found[path] = module, holder
    return found


def find_holder(model: nn.Module) -> tuple[nn.Module, Holder] | None:
    return next(iter(find_holders(model).values()), None)


def require_holder(model: nn.Module) -> tuple[nn.Module, Holder]:
    found = find_holder(model)
    if found is None:
        raise ValueError(f"this {type(model).__name__} has no adapter: call pyfact.apply or pyfact.load_adapter first")
    return found


def require_holders(model: nn.Module) -> dict[str, tuple[nn.Module, Holder]]:
    require_holder(model)
    return find_holders(model)
