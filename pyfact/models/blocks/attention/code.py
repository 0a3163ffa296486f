"""All that an attention's code can depend on, beside its input and its weights."""

import copy
import inspect
from types import FunctionType

import torch
from torch import nn

from ....compat.forwards import function_behind
from ....compat.modules import buffer_table, parameter_table
from ...discovery.source import arguments_of, instructions_in, names_in, strings_in
from ..conventions import CACHES
from ..sublayer import Unfusable

_PLAIN = (bool, int, float, str, type(None))
_ORDERINGS = ("<", "<=", ">", ">=")
_LIBRARIES = ("torch", "transformers", "kernels")


def _package_of(function: FunctionType) -> str:
    """By where its code stands, which `functools.wraps` does not hide."""
    return function.__globals__.get("__name__", "").partition(".")[0]


def _check_instructions(function: FunctionType) -> None:
    for step in instructions_in(function):
        if step.opname in ("STORE_ATTR", "STORE_GLOBAL"):
            raise Unfusable(f"its code sets {step.argval}")
        if step.opname == "COMPARE_OP" and step.argval in _ORDERINGS:  # a short trial may never take that branch
            raise Unfusable("its code compares sizes")


class AttentionCode:
    """The forward, with its methods and the functions that those name, as they are now."""

    def __init__(self, attention: nn.Module) -> None:
        self.attention = attention
        self.forward = inspect.unwrap(type(attention).forward)
        self.functions: list[FunctionType] = [self.forward]
        self.globals: list[tuple[dict[str, object], str, object]] = []  # each with its namespace and name
        self.methods: list[tuple[str, object]] = []
        self.interfaces: list[dict[str, FunctionType]] = []  # transformers' tables of attention functions
        for function in self.functions:
            _check_instructions(function)
            for name in names_in(function):
                self._follow(function, name)
        self.registered = [interface["sdpa"] for interface in self.interfaces]
        if any(_package_of(function) != "transformers" for function in self.registered):
            raise Unfusable("another function is registered for sdpa")

        # These take an argument by its name, or look it up among their keywords.
        readers = [function for function in self.functions if function.__code__.co_flags & inspect.CO_VARKEYWORDS]
        readers = [self.forward, *readers, *self.registered]
        self.keywords = {name for each in readers for name in (*inspect.signature(each).parameters, *strings_in(each))}
        self.names = list(dict.fromkeys(name for function in self.functions for name in names_in(function)))
        self.settings = self._settings()
        is_numbered = isinstance(getattr(attention, "layer_idx", None), int)
        self.takes_cache = is_numbered and not set(CACHES).isdisjoint(arguments_of(attention))
        self.knows_pairs = "EncoderDecoderCache" in self.names

    def _follow(self, caller: FunctionType, name: str) -> None:
        value = caller.__globals__.get(name)
        if hasattr(value, "get_interface"):
            self.interfaces.append(value)  # type: ignore[arg-type]
        elif (function := function_behind(value)) is not None:
            self.globals.append((caller.__globals__, name, value))
            self._add(function, name)
        elif value is not None and callable(value) and not (inspect.isclass(value) or inspect.isbuiltin(value)):
            raise Unfusable(f"its code calls {name}, which is no plain function")
        member = None if hasattr(nn.Module, name) else getattr(type(self.attention), name, None)
        if isinstance(method := getattr(member, "fget", member), FunctionType):
            self.methods.append((name, member))
            self._add(method, name)

    def _add(self, function: FunctionType, name: str) -> None:
        if _package_of(function) not in (*_LIBRARIES, _package_of(self.forward)):
            raise Unfusable(f"{name} has been patched")
        inner = inspect.unwrap(function)
        is_utility = _package_of(inner) == "torch" or inner.__module__.startswith("transformers.utils")
        if inner not in self.functions and not is_utility:
            self.functions.append(inner)

    def _settings(self) -> list[tuple[object, str]]:
        """The attributes, of the attention and of its config, that the code may read."""
        attention, config = self.attention, self.attention.config
        tensors = parameter_table(attention) | buffer_table(attention)
        texts = sorted({text for function in self.functions for text in strings_in(function) if text.isidentifier()})
        found: list[tuple[object, str]] = []
        for name in dict.fromkeys([*self.names, *texts]):
            value = vars(attention).get(name)
            if tensors.get(name) is not None or not (isinstance(value, _PLAIN) or value is config):
                raise Unfusable(f"its code reads {name}, which is no plain setting")
            if name in vars(attention) and name not in ("config", "training"):
                found.append((attention, name))
            if name in vars(config) and name not in ("dtype", "output_attentions"):
                found.append((config, name))
        return found

    def values(self) -> list[object]:
        """Of the settings."""
        return [getattr(owner, name, None) for owner, name in self.settings]

    def noted_values(self) -> list[object]:
        return copy.deepcopy(self.values())

    @torch.compiler.assume_constant_result
    def holds(self) -> bool:
        """Whether each function is still the one that was read."""
        return (
            all(namespace.get(name) is value for namespace, name, value in self.globals)
            and all(getattr(type(self.attention), name, None) is method for name, method in self.methods)
            and self.registered == [interface["sdpa"] for interface in self.interfaces]
        )
