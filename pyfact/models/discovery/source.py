"""What a module's code does with its attributes, read from bytecode."""

import dis
import functools
import inspect
from collections.abc import Iterator
from types import CodeType, FunctionType

from torch import nn

ANY_CHILD = "*"
_ONLY_DESCRIBE = frozenset({"dtype", "device", "shape", "size", "ndim", "requires_grad", "is_cuda"})
_SET_UP = ("__init__", "reset_", "init_", "_init", "_reset", "fix_init", "prune", "extra_repr", "fuse", "reparam")


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _functions(cls: type) -> list[FunctionType]:
    """The methods that a forward pass may run, and the functions of the same package that those name."""
    found: list[FunctionType] = []
    for base in cls.__mro__[: cls.__mro__.index(nn.Module)]:
        if not base.__module__.startswith("pyfact."):
            members = [member for name, member in vars(base).items() if not name.startswith(_SET_UP)]
            inner = [getattr(member, "fget", None) or getattr(member, "__func__", member) for member in members]
            found += [inspect.unwrap(function) for function in inner if inspect.isfunction(function)]
    for function in found:
        package = function.__module__.partition(".")[0]
        for name in (name for code in _nested(function.__code__) for name in code.co_names):
            named = function.__globals__.get(name)
            if inspect.isfunction(named) and named.__module__.partition(".")[0] == package and named not in found:
                found.append(named)
    return found


@functools.cache
def weights_read_by(cls: type) -> frozenset[str]:
    """The names of the modules whose `.weight` this class may compute with; ANY_CHILD where a variable holds one."""
    names = set()
    for code in (code for function in _functions(cls) for code in _nested(function.__code__)):
        steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
        for before, step, after, then in zip(steps, steps[1:], steps[2:], [*steps[3:], steps[-1]], strict=False):
            if (after.argval, then.argval) == ("torch", "Tensor"):  # it only asks for the type, as T5 does
                continue
            is_read = step.argval in ("weight", "in_proj_weight") and step.opname in ("LOAD_ATTR", "LOAD_CONST")
            # Python 3.13 loads two variables in one step.
            owner = before.argval[-1] if isinstance(before.argval, tuple) and before.argval else before.argval
            if is_read and owner != "self" and not (isinstance(after.argval, str) and after.argval in _ONLY_DESCRIBE):
                names.add(owner if before.opname == "LOAD_ATTR" and step.opname == "LOAD_ATTR" else ANY_CHILD)
    return frozenset(names)


def names_in(function: object) -> tuple[str, ...]:
    """Every attribute and global that it names, in the order of first use."""
    code = getattr(function, "__code__", None)
    return ("",) if code is None else tuple(name for inner in _nested(code) for name in inner.co_names)


def names_in_forward(module: nn.Module, method: str = "forward") -> tuple[str, ...]:
    return names_in(inspect.unwrap(getattr(type(module), method)))


def strings_in(function: FunctionType) -> set[str]:
    """Its constants that are text. The keywords of its calls are among them."""
    constants = [constant for code in _nested(function.__code__) for constant in code.co_consts]
    flat = [entry for constant in constants for entry in (constant if isinstance(constant, tuple) else [constant])]
    return {entry for entry in flat if isinstance(entry, str)}


def instructions_in(function: FunctionType) -> list[dis.Instruction]:
    return [step for code in _nested(function.__code__) for step in dis.get_instructions(code)]


def arguments_of(module: nn.Module) -> list[str]:
    """The names that its forward takes by position or keyword."""
    _, *named = inspect.signature(type(module).forward).parameters.values()
    return [parameter.name for parameter in named if parameter.kind is parameter.POSITIONAL_OR_KEYWORD]
