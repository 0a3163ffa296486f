"""Notices when a module would no longer do what its class was written to do: hooks, patches and replaced parts."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import nn
from torch.nn.modules import module as torch_module

from ...compat.forwards import has_foreign_forward, is_ours, why_dispatched_apart
from ...compat.modules import (
    backward_hooks,
    backward_pre_hooks,
    child_table,
    forward_hooks,
    forward_pre_hooks,
    has_global_hooks,
    parameter_table,
)
from ...compat.transformers import is_dormant
from .kept import KeptRuns
from .snapshot import TableCopies

_CHUNK_METHODS = ("feed_forward_chunk", "ff_chunk")  # BERT's block has the first, and DistilBERT's MLP the second
_DECORATING = ("torch", "transformers", "kernels")  # the last is Hugging Face's, which transformers uses


def has_our_hooks(module: nn.Module) -> bool:
    """Key/value adapters, and the hook that makes BLIP honour a mask."""
    hooks = [forward_pre_hooks(module), *[forward_hooks(child) for child in module.children()]]
    return any([is_ours(hook) for group in hooks for hook in group.values()])


def is_hooked(module: nn.Module) -> bool:
    if backward_hooks(module) or backward_pre_hooks(module):
        return True
    if not (forward_hooks(module) or forward_pre_hooks(module)):
        return False
    hooks = [*forward_pre_hooks(module).values(), *forward_hooks(module).values()]
    return not all([is_ours(hook) or is_dormant(hook) for hook in hooks])


def _has_hooks(module: nn.Module) -> bool:
    return bool(forward_hooks(module) or forward_pre_hooks(module))


def _wrappers(function: Callable[..., object]) -> Iterator[Callable[..., object]]:
    yield function
    if hasattr(function, "__wrapped__"):
        yield from _wrappers(function.__wrapped__)


def is_as_written(cls: type, method: str = "forward") -> bool:
    """Whether a method is that of the class's own source. Its library's decorators, and torch's, are no patch."""
    chain = list(_wrappers(getattr(cls, method)))
    if not all(inspect.isfunction(function) for function in chain):
        return False
    *wrappers, innermost = chain
    home, name = innermost.__globals__.get("__name__", ""), innermost.__code__.co_qualname
    if not any(home == base.__module__ and name == f"{base.__qualname__}.{method}" for base in cls.__mro__):
        return home == torch_module.__name__  # a container, which has no forward
    packages = (*_DECORATING, home.partition(".")[0])
    return all(wrapper.__globals__.get("__name__", "").partition(".")[0] in packages for wrapper in wrappers)


def why_patched(module: nn.Module, path: str) -> str | None:
    for method in ("forward", *_CHUNK_METHODS):
        if hasattr(type(module), method) and not is_as_written(type(module), method):
            return f"{type(module).__name__}.{method} has been patched" + (f" ({path})" if path else "")
    return None


class _Member(NamedTuple):
    path: str
    module: nn.Module
    cls: type
    forward: object
    children: list[tuple[str, nn.Module | None]]
    within: str  # the attention that holds it, if that can run as a module; else ""


class Watch:
    """The modules under a root, as they were when it was described.

    Each child in `attentions` can run as the module that it is, hooks and all, so it is watched apart from the rest.
    """

    def __init__(self, root: nn.Module, attentions: Sequence[str] = (), beside: Sequence[nn.Module] = ()) -> None:
        """`beside` are further modules that the block computes with."""
        self.beside = beside
        self.kept: KeptRuns | None = None
        self.has_hooks = False
        self.members = []
        for path, module in root.named_modules():
            child = path.partition(".")[0]
            children = list(child_table(module).items())
            within = child if child in attentions else ""
            self.members.append(_Member(path, module, type(module), type(module).forward, children, within))
        self.forwards = [member.forward for member in self.members]
        self.chunk_methods = [
            (member.module, name, getattr(member.cls, name))
            for member in self.members
            for name in _CHUNK_METHODS
            if hasattr(member.cls, name)
        ]
        self.patches = {within: self._why_patched(within) for within in ("", *attentions)}
        self.reasons: dict[str, str | None] = {}  # why each is watched, for as long as the snapshot holds

    def _holds(self) -> bool:
        if self.kept is None or not self.kept.snapshot.holds():
            return False
        return self.forwards == [type(member.module).forward for member in self.members]

    def look(self) -> bool:
        """Whether the description still fits the modules. If anything in them has changed, the kept runs go."""
        if torch.compiler.is_compiling():
            return not self._is_stale()
        root = self.members[0].module
        if not self._holds():
            if self._is_stale():
                return False
            # The root's other attributes are read on each call, and transformers changes some as it runs.
            tables = child_table(root), parameter_table(root)
            self.has_hooks = any(_has_hooks(module) for child in root.children() for module in child.modules())
            self.reasons = {within: self._why_members_watched(within) for within in self.patches}
            self.kept = KeptRuns(TableCopies(self.beside, tables))
        return not self._has_other_chunk_methods()

    def _has_other_chunk_methods(self) -> bool:
        return any([getattr(type(module), name, None) is not method for module, name, method in self.chunk_methods])

    def _is_stale(self) -> bool:
        for path, module, cls, forward, children, _ in self.members:
            # FSDP2 gives the root a subclass, which changes nothing that we rely on.
            if type(module).forward is not forward or (path and type(module) is not cls):
                return True
            if len(child_table(module)) != len(children):
                return True
            for name, child in children:
                if child_table(module).get(name) is not child:
                    return True
        return self._has_other_chunk_methods()

    def _why_patched(self, within: str) -> str | None:
        members = [member for member in self.members if member.within == within]
        return next(filter(None, (why_patched(member.module, member.path) for member in members)), None)

    def why_watched(self) -> str | None:
        """Someone would miss a call if the members did not run. The root's own hooks still fire."""
        if has_global_hooks():
            return "a hook is registered on all modules"
        for module, name, _ in self.chunk_methods:
            if name in module.__dict__ and not is_ours(module.__dict__[name]):
                return f"it has a {name} of its own"
        return self.why_called("")

    def why_called(self, within: str) -> str | None:
        """Why this attention, or with "" the rest of the block, must run module by module."""
        # Some of transformers' hooks wake and sleep with no change to a module.
        may_differ = self.has_hooks or torch.compiler.is_compiling()
        return self.patches[within] or (self._why_members_watched(within) if may_differ else self.reasons[within])

    def _why_members_watched(self, within: str) -> str | None:
        root = self.members[0].module
        for member in self.members[1:]:
            if member.within != within:
                continue
            path, module = member.path, member.module
            if is_hooked(module):
                return f"{path} has a hook"
            if "forward" not in module.__dict__:
                continue
            if has_foreign_forward(module):
                return f"{path} has a forward of its own"
            if reason := why_dispatched_apart(module, root):
                return f"{path} {reason}"
        return None
