"""A few entries of each frozen parameter, which tell a backbone from another, but not from a cast or quantised copy."""

import base64
import functools
import math
import zlib
from collections.abc import Container, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ...nn.frozen import is_conv1d, stored_weight
from ...weights import bits_of, dequantised, int8
from ..discovery.family import Block
from .tensors import HOLDER, whole

SAMPLES = 8
CAST_TOLERANCE = 2**-7  # of each entry: two roundings to bf16
QUANTISED_TOLERANCE = {8: 0.15, 4: 0.35}  # of the norm of all quantised entries; other weights are off by 1.4
_RECORD = np.dtype([("key", "<u4"), ("bits", "u1"), ("values", "<i2", SAMPLES)])  # the values are bf16
_UNQUANTISED = 16


class Source(NamedTuple):
    path: str
    is_in_block: bool
    tensor_id: int
    is_by_role: bool = False


class Fingerprint(NamedTuple):
    records: np.ndarray
    sources: Sequence[Source] = ()  # of each record; a stored fingerprint has none

    def to_text(self) -> str:
        return base64.b64encode(self.records.tobytes()).decode()

    @staticmethod
    def from_text(text: str) -> "Fingerprint":
        return Fingerprint(np.frombuffer(base64.b64decode(text, validate=True), _RECORD))

    def without(self, tensor_ids: Container[int]) -> "Fingerprint":
        kept = [index for index, source in enumerate(self.sources) if source.tensor_id not in tensor_ids]
        return Fingerprint(self.records[kept], [self.sources[index] for index in kept])

    def differences(self, other: "Fingerprint") -> list[Source]:
        """Among the parameters that both have. A role counts only where a library has renamed the path."""
        _, mine, theirs = np.intersect1d(self.records["key"], other.records["key"], return_indices=True)
        by_path = {self.sources[index].path for index in mine if not self.sources[index].is_by_role}
        counts = [not (self.sources[index].is_by_role and self.sources[index].path in by_path) for index in mine]
        mine = mine[np.array(counts, bool)]
        theirs = theirs[np.array(counts, bool)]
        a, b = _values(self.records[mine]), _values(other.records[theirs])
        bits = np.minimum(self.records["bits"][mine], other.records["bits"][theirs])
        differs = (np.abs(a - b) > CAST_TOLERANCE * np.maximum(np.abs(a), np.abs(b)) + 1e-7).any(1)
        for count, tolerance in QUANTISED_TOLERANCE.items():
            own = bits == count
            differs[own] = np.linalg.norm(a[own] - b[own]) > tolerance * np.linalg.norm(a[own])
        return [self.sources[index] for index in sorted(mine[differs])]

    def resized_since(self, earlier: "Fingerprint") -> list[Source]:
        keys = set(earlier.records["key"])
        paths = {source.path for source in earlier.sources}
        pairs = zip(self.sources, self.records["key"], strict=True)
        return [source for source, key in pairs if key not in keys and source.path in paths and not source.is_by_role]


def _values(records: np.ndarray) -> np.ndarray:
    return np.nan_to_num((records["values"].astype(np.int32) << 16).view(np.float32).astype(np.float64))


@functools.lru_cache(256)
def _positions(count: int) -> Tensor:
    """Spread by the golden ratio, so that they fall in no one row or column."""
    return torch.tensor([int(count * (step * 0.6180339887498949 % 1)) for step in range(1, SAMPLES + 1)], device="cpu")


class _Run(NamedTuple):
    """Some of a tensor's entries, one after the other."""

    tensor: Tensor
    first: int
    length: int


def _all_of(tensor: Tensor) -> _Run:
    return _Run(tensor, 0, tensor.numel())


def _entries(model: nn.Module, blocks: Sequence[Block]) -> Iterator[tuple[str, Source, int | None, _Run]]:
    """Each parameter is named by its path, and a block's linear also by its role, as in an adapter's keys."""
    linears = {block.module.get_submodule(linear.path): (block, linear) for block in blocks for linear in block.linears}
    # Dequantising takes time, so only each tower's first and last block are looked at.
    ends = {block.module for order in (blocks, blocks[::-1]) for block in {b.tower: b for b in order}.values()}
    inside = {module for block in blocks for module in block.module.modules()}
    for path, module in model.named_modules():
        if HOLDER in path.split("."):
            continue
        for name, parameter in module.named_parameters(recurse=False):
            source, bits = (
                Source(f"{path}.{name}".lstrip("."), module in inside, id(parameter)),
                bits_of(parameter),
            )
            block, linear = linears.get(module, (None, None))
            if parameter.is_meta or not parameter.numel() or (bits and (block is None or block.module not in ends)):
                continue
            if not (bits or parameter.is_floating_point()):
                continue
            tensor = parameter if int8.holds(parameter) else whole(dequantised(module, parameter))
            if block is None or linear is None or parameter is not stored_weight(module):
                yield source.path, source, bits, _all_of(tensor)
                if isinstance(module, nn.Embedding):  # where added tokens are
                    yield f"{source.path}[-1]/{len(tensor)}", source, bits, _all_of(tensor[-1])
                continue
            rows = tensor.T if is_conv1d(module) else tensor
            yield source.path, source, bits, _all_of(rows)
            start = 0
            for segment in linear.segments:
                name = f"{block.tower}.{block.layer}.{segment.name}"
                length = min(segment.width * math.prod(rows.shape[1:]), rows.numel() - start)
                yield name, source._replace(is_by_role=True), bits, _Run(rows, start, length)
                start += length


@torch.no_grad()
def fingerprint_of(model: nn.Module, blocks: Sequence[Block]) -> Fingerprint:
    keys, sources, bits, samples = [], [], [], []
    for name, source, own_bits, (tensor, first, length) in _entries(model, blocks):
        if length:
            keys.append(zlib.crc32(f"{name}/{length}".encode()))
            sources.append(source)
            bits.append(own_bits or (8 if tensor.element_size() == 1 else _UNQUANTISED))
            wide = tensor.float() if tensor.element_size() == 1 else tensor
            samples.append(wide.take((first + _positions(length)).to(tensor.device)).cpu().bfloat16())
    records = np.zeros(len(keys), _RECORD)
    if keys:
        records["key"], records["bits"], records["values"] = keys, bits, torch.stack(samples).view(torch.int16).numpy()
    return Fingerprint(records, sources)
