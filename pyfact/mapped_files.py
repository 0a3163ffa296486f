"""Gives back the memory of a tensor that is mapped from a checkpoint's file.

A file stays mapped for as long as any of its tensors lives, and so does every page of it that was once read.
"""

import ctypes
import mmap
import re
from contextlib import suppress
from pathlib import Path

from torch import Tensor

from .numerics import ceil_div

_MAPPING = re.compile(r"^([0-9a-f]+)-([0-9a-f]+) \S+ \S+ \S+ (\d+).*\n((?:[A-Z].*\n)+)", re.MULTILINE)
_NOTHING_WRITTEN = re.compile(r"^Anonymous: +0 kB$.*^Swap: +0 kB$", re.MULTILINE | re.DOTALL)


class MappedFiles:
    """The files of which no page has been written to, as Linux lists them now. Elsewhere it knows of none."""

    def __init__(self) -> None:
        self.ranges: list[range] = []
        with suppress(OSError):
            for start, end, inode, sizes in _MAPPING.findall(Path("/proc/self/smaps").read_text(errors="replace")):
                if int(inode) and _NOTHING_WRITTEN.search(sizes):
                    self.ranges.append(range(int(start, 16), int(end, 16)))

    def release(self, tensor: Tensor) -> None:
        """For a tensor that is older than this object. It keeps its values: a later read takes them from the file."""
        first = tensor.data_ptr()
        start = ceil_div(first, mmap.PAGESIZE) * mmap.PAGESIZE
        end = (first + tensor.nbytes) // mmap.PAGESIZE * mmap.PAGESIZE
        is_mapped = any(start in mapping and end - 1 in mapping for mapping in self.ranges)
        if tensor.is_cpu and tensor.is_contiguous() and start < end and is_mapped:
            ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED)
