"""Watches Triton's launches in a process that runs on the mock."""

import ctypes
import re
import struct
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple
from unittest.mock import patch

import torch
from torch.utils._pytree import tree_leaves
from triton.compiler import CompiledKernel
from triton.runtime import JITFunction

_OnLaunch = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.POINTER(ctypes.c_void_p), ctypes.c_void_p)
_PACKING = {"fp32": "f", "i32": "i", "i64": "q"}
_SCRATCH_POINTERS = 2  # Triton appends them to every kernel's parameters


class Launch(NamedTuple):
    kernel: str
    device: int


def _note(kernel: JITFunction, arguments: tuple[object, ...]) -> Launch:
    """Triton launches on the current device, wherever the tensors are."""
    current = torch.device("cuda", torch.cuda.current_device())
    for leaf in tree_leaves(arguments):
        if isinstance(leaf, torch.Tensor) and leaf.device != current:
            raise RuntimeError(f"{kernel.__name__} got a tensor on {leaf.device} while {current} is current")
    return Launch(kernel.__name__.removesuffix("_kernel"), current.index)


@contextmanager
def skipped() -> Iterator[list[Launch]]:
    """Notes each launch, and compiles nothing, which saves seconds for each kernel."""
    launches: list[Launch] = []

    def run(kernel: JITFunction, *arguments: object, **options: object) -> None:
        launches.append(_note(kernel, arguments))

    with patch.object(JITFunction, "run", run):
        yield launches


def _expected_parameters(kernel: CompiledKernel, arguments: tuple[object, ...]) -> list[bytes]:
    def flat(kind: object, value: object) -> Iterator[bytes]:
        if isinstance(kind, tuple | list):
            for pair in zip(kind, value, strict=True):
                yield from flat(*pair)
        elif kind.startswith("*"):
            yield struct.pack("Q", value.data_ptr())
        elif kind != "constexpr":
            yield struct.pack(_PACKING[kind], value)

    kinds = [kernel.src.signature[parameter.name] for parameter in kernel.src.fn.params]
    return list(flat(kinds[: len(arguments)], arguments))


def _parameter_sizes(kernel: CompiledKernel) -> list[int]:
    entry = kernel.asm["ptx"].split(".entry", 1)[1].split(")", 1)[0]
    return [int(bits) // 8 for bits in re.findall(r"\.param \.[a-z](\d+)", entry)][:-_SCRATCH_POINTERS]


class _Received(NamedTuple):
    parameters: list[bytes]
    stream: int


@contextmanager
def checked() -> Iterator[list[Launch]]:
    """Compiles and launches. The driver must get the arguments as the PTX declares them, on the current stream."""
    launches: list[Launch] = []
    real_run = JITFunction.run
    this_thread = threading.local()

    @_OnLaunch
    def receive(function: int, parameters: "ctypes._Pointer[ctypes.c_void_p]", stream: int | None) -> None:
        values = [ctypes.string_at(parameters[index], size) for index, size in enumerate(this_thread.sizes)]
        this_thread.received = _Received(values, stream or 0)

    def run(kernel: JITFunction, *arguments: object, warmup: bool, **options: object) -> CompiledKernel:
        launches.append(_note(kernel, arguments))
        compiled = real_run(kernel, *arguments, warmup=True, **options)
        this_thread.sizes = _parameter_sizes(compiled)
        this_thread.received = None
        real_run(kernel, *arguments, warmup=warmup, **options)
        expected = _Received(_expected_parameters(compiled, arguments), torch.cuda.current_stream().cuda_stream)
        if this_thread.received != expected:
            raise RuntimeError(f"{kernel.__name__} reached the driver as {this_thread.received}, not {expected}")
        return compiled

    on_launch = ctypes.c_void_p.in_dll(ctypes.CDLL(None), "nullgpu_on_launch")
    on_launch.value = ctypes.cast(receive, ctypes.c_void_p).value
    try:
        with patch.object(JITFunction, "run", run):
            yield launches
    finally:
        on_launch.value = None
