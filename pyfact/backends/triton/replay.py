"""Records the torch ops and launches of one run, and repeats them as straight-line code.

Working out layouts, strategies and views takes the host longer than a GPU takes for the arithmetic. None of it depends
on a tensor's values, so it is done once for each set of shapes. A recording holds no tensor.
"""

import functools
from collections.abc import Container, Hashable, Mapping, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ...calls import Work
from ...compat.dispatch import (
    ALLOCATE,
    COMPOSITE,
    REINTERPRET,
    UNSAFE_VIEW,
    OpOverload,
    TorchDispatchMode,
    bare,
    decomposed,
    is_mutable,
    without_modes,
)
from ...compat.trees import tree_leaves
from ...kernels.launch import Launch, sending_to
from ...kernels.variants import Unchecked, Variant, variant_of

KEPT = 512  # recordings
ALLOCATIONS = ("empty", "empty_like", "empty_strided", "new_empty")


class Recording(NamedTuple):
    replay: Work
    variant: Variant  # its kernels and ops, whatever the shapes


class Audit(Protocol):
    """What the self-check knows of one device."""

    @property
    def compiled(self) -> Container[Hashable]:
        """The compiled kernels that have passed."""

    def replay(self, recording: Recording, work: Work, arguments: Sequence[Tensor | None]) -> list[Tensor]: ...


class _Base(NamedTuple):
    """An argument or an op's result. Every other tensor is a view of one, which is made only if it is used."""

    name: str
    shape: torch.Size
    stride: tuple[int, ...]
    offset: int


class _Line(NamedTuple):
    code: str
    reads: set[str]
    allocates: str | None  # such a line is dropped if nobody uses its array
    writes: list[str]


class _Recorder(TorchDispatchMode):
    def __init__(self, arguments: Sequence[Tensor | None], audit: Audit | None) -> None:
        super().__init__()
        self.audit = audit
        self.variants: list[Variant] = []
        self.ops: list[str] = []
        self.bases, self.lines = WeakIdKeyDictionary(), list[_Line]()
        self.constants: dict[str, object] = {}
        self.reads: set[str] = set()
        self.count = 0
        self.arguments = [self._define(tensor) for tensor in arguments]

    def _define(self, value: object) -> str:
        self.count += 1
        if isinstance(value, Tensor):
            self.bases[value] = _Base(f"t{self.count}", value.shape, value.stride(), int(value.storage_offset()))
        return f"t{self.count}"

    def _constant(self, value: object) -> str:
        self.constants[name := f"c{len(self.constants)}"] = value
        return name

    def _tensor(self, tensor: Tensor, as_pointer: bool) -> str:
        name, shape, stride, offset = self.bases[tensor]
        self.reads.add(name)
        shift = tensor.storage_offset() - offset
        if not shift and (as_pointer or (tensor.shape == shape and tensor.stride() == stride)):
            return name
        return f"{self._constant(REINTERPRET)}({name}, {tuple(tensor.shape)}, {tensor.stride()}, {shift})"

    def _code(self, value: object, as_pointer: bool = False) -> str:
        if isinstance(value, Tensor):
            return self._tensor(value, as_pointer)
        if not (isinstance(value, tuple | list) and any(isinstance(leaf, Tensor) for leaf in tree_leaves(value))):
            return self._constant(value)
        entries = "".join(f"{self._code(entry, as_pointer)}, " for entry in value)
        if hasattr(value, "_fields"):
            return f"{self._constant(tuple.__new__)}({self._constant(type(value))}, ({entries}))"
        return f"[{entries}]" if isinstance(value, list) else f"({entries})"

    def _arguments(self, args: Sequence[object], kwargs: Mapping[str, object], as_pointer: bool = False) -> str:
        given = [self._code(arg, as_pointer) for arg in args] + [f"{k}={self._code(v)}" for k, v in kwargs.items()]
        return f"({', '.join(given)})"

    def _add(self, code: str, writes: Sequence[str] = (), allocates: str | None = None) -> None:
        self.lines.append(_Line(code, self.reads, allocates, list(writes)))
        self.reads = set()

    def launch(self, launch: Launch) -> Hashable:
        options = {"grid": (launch.programs,), "warmup": False, **launch.constants}
        code = f"{self._constant(launch.kernel)}.run{self._arguments(launch.arguments, options, as_pointer=True)}"
        with without_modes():  # Triton's interpreter runs torch ops of its own
            compiled = launch.run()
        if self.audit is not None:
            self.variants.append(variant_of(launch))
            if compiled is not None:  # a replay on pointers of another alignment gets another kernel
                code = f"if {code} not in {self._constant(self.audit.compiled)}: raise {self._constant(Unchecked)}"
        self._add(code)
        return compiled

    def __torch_dispatch__(
        self, op: OpOverload, types: object, args: Sequence[object] = (), kwargs: Mapping[str, object] | None = None
    ) -> object:
        kwargs = kwargs or {}
        if op.has_kernel_for_dispatch_key(COMPOSITE):  # whether it copies is decided now, once
            with self:
                return decomposed(op, *args, **kwargs)
        result = op(*args, **kwargs)
        self.ops.append(op.__name__)
        results = list(result) if isinstance(result, tuple | list) else [result]
        if op.is_view or op.overloadpacket.__name__ == UNSAFE_VIEW:
            self.bases.update({view: self.bases[args[0]] for view in results})
        elif op.overloadpacket.__name__ in ALLOCATIONS:
            name, layout = self._define(result), (tuple(result.shape), result.stride(), result.dtype)
            code = self._constant(ALLOCATE[result.device.type]) + self._arguments(layout, {})
            self._add(f"{name} = {code}", [name], allocates=name)
        elif is_mutable(op):
            self._add(self._constant(bare(op)) + self._arguments(args, kwargs))
        else:
            code = self._constant(bare(op)) + self._arguments(args, kwargs)
            names = [self._define(each) for each in results]
            self._add(f"{', '.join(names)}{',' * isinstance(result, tuple | list)} = {code}", names)
        return result

    def finish(self, results: Sequence[Tensor]) -> Recording:
        """Each array is freed after its last use, as it was in the run."""
        body = [f"return {self._code(list(results))}"]
        needed = self.reads
        for line in reversed(self.lines):
            if line.allocates is None or line.allocates in needed:
                done = sorted((line.reads | set(line.writes)) - needed - set(self.arguments))
                body += [f"del {', '.join(done)}", line.code] if done else [line.code]
                needed |= line.reads
        source = "\n ".join(["def replay(arguments):", f"{', '.join(self.arguments)}, = arguments", *reversed(body)])
        exec(source, self.constants)  # only names and whole numbers are written into it
        kernels = ", ".join(dict.fromkeys(variant.name for variant in self.variants))
        variant = Variant.of(f"the replay of {kernels or 'a node'}", (*self.variants, *self.ops))
        return Recording(self.constants.pop("replay"), variant)  # type: ignore[arg-type]


def _record(work: Work, arguments: Sequence[Tensor | None], audit: Audit | None) -> tuple[list[Tensor], Recording]:
    recorder = _Recorder(arguments, audit)
    with sending_to(recorder.launch), recorder:
        results = work(arguments)
    return results, recorder.finish(results)


class _Entry:
    def __init__(self) -> None:
        self.settings: object = None
        self.recording: Recording | None = None


@functools.lru_cache(KEPT)
def _entry(key: Hashable) -> _Entry:
    return _Entry()


def forget() -> None:
    _entry.cache_clear()


def replayed(
    key: Hashable, settings: object, work: Work, arguments: Sequence[Tensor | None], audit: Audit | None = None
) -> list[Tensor]:
    """work(arguments), which depends only on its key, the settings, and the arguments' shapes, strides and dtypes.

    It is recorded when it comes a second time, so a shape that never returns costs nothing more.
    """
    entry = _entry((key, *[None if t is None else (t.shape, t.stride(), t.dtype) for t in arguments]))
    if entry.settings != settings:
        entry.recording = None
        entry.settings = settings
        return work(arguments)
    if (recording := entry.recording) is not None:
        return recording.replay(arguments) if audit is None else audit.replay(recording, work, arguments)
    tensors = [id(tensor) for tensor in arguments if tensor is not None]
    if len(set(tensors)) < len(tensors):  # a recording could not tell them apart
        return work(arguments)
    results, entry.recording = _record(work, arguments, audit)
    return results
