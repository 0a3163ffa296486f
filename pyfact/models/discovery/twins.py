"""transformers copies code between models under new names, so XLM-R's block is BERT's, and can be fused as that is."""

import functools
import importlib
import inspect
import os
from types import ModuleType

from torch import nn

_METHODS = ("forward", "feed_forward_chunk")


def _instructions(function: object) -> tuple[object, ...] | None:
    """What it does, apart from where it stands and what its docstring says."""
    if not callable(function) or not inspect.isfunction(inner := inspect.unwrap(function)):
        return None
    code = inner.__code__
    constants = [None if constant is inner.__doc__ else constant for constant in code.co_consts]
    return code.co_code, code.co_names, code.co_varnames, constants, inner.__defaults__, inner.__kwdefaults__


@functools.cache
def _is_copy(cls: type, name: str, home: ModuleType) -> bool:
    """Of the class `name` in `home`, with the functions of its own file that it calls."""
    original, own_file = getattr(home, name, None), inspect.getmodule(cls)
    pairs = [(getattr(cls, method, None), getattr(original, method, None)) for method in _METHODS]
    named = getattr(getattr(inspect.unwrap(cls.forward), "__code__", None), "co_names", ())  # type: ignore[attr-defined]
    pairs += [(getattr(own_file, called, None), getattr(home, called, None)) for called in named]
    return original is not None and all(_instructions(ours) == _instructions(theirs) for ours, theirs in pairs)


def is_twin(block: nn.Module, original: str) -> bool:
    """Whether each class that the block's own file defines has the code of its namesake beside `original`."""
    file, _, name = original.rpartition(".")
    if not (file.startswith("transformers.") and type(block).__module__.startswith("transformers.")):
        return False
    ending = len(os.path.commonprefix([name[::-1], type(block).__name__[::-1]]))
    their_prefix, our_prefix = name[: len(name) - ending], type(block).__name__[: len(type(block).__name__) - ending]
    classes = {type(module) for module in block.modules() if type(module).__module__ == type(block).__module__}
    home = importlib.import_module(file)
    return all(_is_copy(cls, their_prefix + cls.__name__.removeprefix(our_prefix), home) for cls in classes)  # type: ignore[arg-type]
