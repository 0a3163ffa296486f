"""A linear's product in either direction, as the kernels take it.

Going forward the inner side is x and the outer side is y. Going back they are dy and dx.
A kernel tests a record's fields and never the record: Triton 3.6 fails on `is` or `len` of a tuple that holds a None.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..numerics import ceil_div

UNADAPTED = -1


class Span(NamedTuple):
    """A run of a side's columns that lies in one array, and in one band or in none."""

    source: int
    offset: int  # its first column in that array
    start: int
    width: int
    first_block: int  # negative outside the bands


class Side(NamedTuple):
    """A wide array's columns, and the factor that links each block of them to `rank` columns of a narrow array."""

    spans: tuple[Span, ...]
    width: int
    block: int
    rank: int
    blocks: int
    factor_stride: int  # 0 if all blocks share one factor

    @staticmethod
    def of(widths: Sequence[int], bands: Sequence[tuple[int, int]], factor: Tensor | None) -> "Side":
        """Of arrays that lie side by side. Where two meet inside a band, a block must end."""
        sources, (block, rank) = edges(widths), (1, 0) if factor is None else factor.shape[-2:]
        cuts = sorted({*sources, *(edge for start, width in bands for edge in (start, start + width))})
        spans, blocks = [], 0
        for start, end in itertools.pairwise(cuts):
            source = sum(edge <= start for edge in sources) - 1
            adapted = any(first <= start < first + width for first, width in bands)
            spans.append(Span(source, start - sources[source], start, end - start, blocks if adapted else UNADAPTED))
            blocks += ceil_div(end - start, block) * adapted
        shared = factor is None or factor.dim() == 2
        return Side(tuple(spans), sources[-1], block, rank, blocks, 0 if shared else block * rank)


def edges(sizes: Sequence[int]) -> tuple[int, ...]:
    return 0, *itertools.accumulate(sizes)


def widths_between(edges: Sequence[int]) -> list[int]:
    return [end - start for start, end in itertools.pairwise(edges)]


class Norm(NamedTuple):
    weight: Tensor | None = None
    bias: Tensor | None = None
    stats: Tensor | None = None  # each row's mean and reciprocal deviation
    eps: float = 0.0
    # Any number takes the mean to be 0. Only a None is known at compile time, and Triton 3.6 cannot interpret a bool.
    rms: float | None = None


class Scaling(NamedTuple):
    factor: float | None = None  # None if nothing scales
    gain: Tensor | None = None
    keep: Tensor | None = None
    sample_gain: Tensor | None = None


class Wide(NamedTuple):
    """z = scaling * prologue(the sources side by side). Each is a contiguous [rows, width] array."""

    sources: tuple[Tensor, ...]
    norm: Norm = Norm()
    scaling: Scaling = Scaling()


class Narrow(NamedTuple):
    """first = z inner_factor and second = first core: t and h going forward, g and dt going back.

    Without cores the two are one array. h and g are scaled and dropped. `keep` is written if there is noise.
    """

    inner_factor: Tensor
    cores: tuple[Tensor, ...]
    outer_factor: Tensor
    first: Tensor
    second: Tensor
    keep: Tensor | None
    noise: tuple[Tensor, ...]
    dropout: float
    scale: float


class Frozen(NamedTuple):
    weights: tuple[Tensor, ...]
    biases: tuple[Tensor | None, ...]
    scales: tuple[Tensor, ...] = ()  # of weights in int8, which are then contiguous


class Layout(NamedTuple):
    """All that is compiled into a kernel, but for its tiles."""

    inner: Side
    outer: Side
    backward: bool
    activation: str
    gated: bool
    source_strides: tuple[int, ...]
    weight_edges: tuple[int, ...]
    weight_strides: tuple[tuple[int, ...], ...]
    core_edges: tuple[int, ...]  # in elements, as if the cores were one array
    noise_edges: tuple[int, ...]
    precision: str


class Product(NamedTuple):
    wide: Wide
    narrow: Narrow | None
    frozen: Frozen
    layout: Layout
    dtype: torch.dtype
    tokens: int = 1  # rows of one sample
    returns_z: bool = True  # a product in int8 need not write it

    @property
    def rows(self) -> int:
        return self.wide.sources[0].shape[0]

    @property
    def reads_source(self) -> bool:
        """Whether z is its only source as it lies."""
        (x, *others), norm, scaling = self.wide
        plain = not others and norm.weight is None and scaling.factor is None and self.layout.activation == "none"
        return plain and x.dtype == self.dtype

    def new(self, *shape: int) -> Tensor:
        return self.wide.sources[0].new_empty(shape, dtype=self.dtype)
