"""Which machine code a launch gets. Triton compiles a kernel anew for each set of constants, dtypes and alignments."""

import functools
import hashlib
import inspect
from collections.abc import Hashable
from typing import NamedTuple

import triton.language as tl
from torch import Tensor
from triton.runtime import JITFunction, KernelInterface

from .launch import Launch


class Variant(NamedTuple):
    name: str
    digest: str  # the same in every process

    @staticmethod
    @functools.cache
    def of(name: str, traits: Hashable) -> "Variant":
        return Variant(name, hashlib.sha256(repr((name, traits)).encode()).hexdigest()[:24])


class Unchecked(Exception):
    """Ends a call or a replay that has met a variant which the self-check has not passed."""


def _specialized(argument: object) -> Hashable:
    if isinstance(argument, Tensor):
        return argument.dtype, argument.data_ptr() % 16 == 0
    if isinstance(argument, tuple):
        return tuple([_specialized(entry) for entry in argument])
    if type(argument) is int:
        return argument == 1, argument % 16 == 0
    return type(argument).__name__


@functools.cache
def _parameters(kernel: KernelInterface) -> list[tuple[bool, bool]]:
    """For each parameter, whether it is a constant, and whether Triton is told not to look at its value."""
    ignored = kernel.do_not_specialize if isinstance(kernel, JITFunction) else kernel.kwargs["do_not_specialize"]
    parameters = inspect.signature(kernel.fn).parameters.values()
    return [(parameter.annotation is tl.constexpr, parameter.name in (ignored or ())) for parameter in parameters]


def variant_of(launch: Launch) -> Variant:
    """It compiles nothing, and serves in the interpreter too."""
    traits = [
        argument if is_constant else _specialized(argument)
        for argument, (is_constant, is_ignored) in zip(launch.arguments, _parameters(launch.kernel), strict=False)
        if not is_ignored
    ]
    return Variant.of(launch.kernel.fn.__name__, (*traits, *launch.constants.items()))
