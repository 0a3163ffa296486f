"""What a back end is asked to compute, and what it gives back.

A call is generic in its operands: a plan names them by slot, and a back end gets tensors. Activations are contiguous,
of shape [..., width]. Weights have any strides and any float dtype; a call's `dtype` is that of its products.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Generic, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from ..numerics import ceil_div, sum_dtype

if TYPE_CHECKING:
    from .bank import Gathered

T = TypeVar("T")
Work = Callable[[Sequence[Tensor | None]], list[Tensor]]

ACTIVATIONS = ("none", "relu", "gelu", "gelu_tanh", "quick_gelu", "silu")


class Band(NamedTuple):
    """A run of a wide array's columns."""

    start: int
    width: int

    def of(self, wide: Tensor) -> Tensor:
        return wide.narrow(-1, self.start, self.width)


def blocks_of(bands: Sequence[Band], block: int) -> list[Band]:
    """Each band cut into blocks. Its last may be partial, and then uses the leading rows of its factor."""
    return [Band(start + at, min(block, width - at)) for start, width in bands for at in range(0, width, block)]


def side_by_side(weights: Sequence[Tensor]) -> list[Band]:
    """The columns of the output that each weight gives."""
    widths = [weight.shape[0] for weight in weights]
    return [Band(sum(widths[:index]), width) for index, width in enumerate(widths)]


class Update(NamedTuple, Generic[T]):
    """Any format, in the one form that the kernels take: t_a = z_a down_a, h = t core, and block b gains h_b up_b^T.

    A factor is [d, rank] if all blocks share it, else [blocks, d, rank]. The two may differ in d.
    The core is [B, A, r1, r2], given in pieces along B; with none it is the identity.
    """

    down: T
    cores: tuple[T, ...]
    up: T


class Adaptation(NamedTuple, Generic[T]):
    """An update on some bands of a linear's output. No band spans two weights.

    Dropout keeps the entries of h whose noise is at least `dropout`, and `scale` makes up for it.
    """

    update: Update[T]
    bands: tuple[Band, ...]
    scale: float
    noise: tuple[T, ...] = ()  # fp32 draws that lie side by side as [rows, h's width]; the backward pass has none
    dropout: float = 0.0


class Norm(NamedTuple, Generic[T]):
    weight: T
    bias: T | None
    eps: float
    rms: bool = False  # RMSNorm is LayerNorm with the mean taken to be 0


class Prologue(NamedTuple, Generic[T]):
    """z = norm(x), act(x), or, if gated, act(left half of x) * right half. The backward pass recomputes it."""

    norm: Norm[T] | None = None
    activation: str = "none"
    gated: bool = False

    @property
    def is_identity(self) -> bool:
        return self.norm is None and self.activation == "none"


class Scaling(NamedTuple, Generic[T]):
    """What multiplies a linear's output: LayerScale, hidden dropout and drop-path. None of it gets a gradient."""

    factor: float
    gain: T | None = None  # [width]
    keep: T | None = None  # bool, of the output's shape
    sample_gain: T | None = None  # [batch]


class LinearCall(NamedTuple, Generic[T]):
    """y = residual + scaling * (z weights^T + biases + the update), with z = prologue(x).

    The weights' outputs lie side by side in y. The prologue's norm is frozen.
    """

    x: T
    weights: tuple[T, ...]
    biases: tuple[T | None, ...]
    dtype: torch.dtype
    out_dtype: torch.dtype
    adaptation: Adaptation[T] | None = None
    prologue: Prologue[T] = Prologue()
    scaling: Scaling[T] | None = None
    residual: T | None = None


class LinearState(NamedTuple):
    """What a linear leaves for its backward pass. None of it is wider than the rank space, and any may have width 0."""

    t: Tensor
    h: Tensor
    keep: Tensor  # dropout's mask on h
    stats: Tensor  # LayerNorm's mean and reciprocal deviation

    @staticmethod
    def allocate(call: LinearCall[Tensor]) -> "LinearState":
        rows, (t_width, h_width) = rows_in(call.x), narrow_widths(call)
        has_t, _, has_keep, has_stats = state_in_use(call)
        return LinearState(
            call.x.new_empty((rows, t_width if has_t else 0), dtype=call.dtype),
            call.x.new_empty((rows, h_width), dtype=call.dtype),
            call.x.new_empty((rows, h_width if has_keep else 0), dtype=torch.bool),
            call.x.new_empty((rows, 2 * has_stats), dtype=sum_dtype(call.dtype)),
        )


def state_in_use(call: LinearCall[T]) -> tuple[bool, ...]:
    """For each field of `LinearState`. The backward pass gets the others with no size."""
    adapted, has_stats = call.adaptation, call.prologue.norm is not None
    return (
        (len(adapted.update.cores) > 0, True, len(adapted.noise) > 0, has_stats)
        if adapted
        else (False, False, False, has_stats)
    )


def joined(pieces: Sequence[Tensor], dim: int = -1) -> Tensor:
    return pieces[0] if len(pieces) == 1 else torch.cat(list(pieces), dim)


def rows_in(activations: Tensor) -> int:
    return activations.numel() // activations.shape[-1]


def as_rows(activations: Tensor) -> Tensor:
    return activations.reshape(-1, activations.shape[-1])


def buffer_if(wanted: bool, like: Tensor | None) -> Tensor | None:
    return torch.empty_like(like) if wanted and like is not None else None


def narrow_widths(call: LinearCall[Tensor]) -> tuple[int, int]:
    """Those of t and h."""
    if call.adaptation is None:
        return 0, 0
    down, _, up = call.adaptation.update
    out_blocks = sum([ceil_div(band.width, up.shape[-2]) for band in call.adaptation.bands])
    return ceil_div(call.weights[0].shape[1], down.shape[-2]) * down.shape[-1], out_blocks * up.shape[-1]


class LinearGrads(NamedTuple, Generic[T]):
    """As bools, those that are wanted; as tensors, the answer.

    A factor's is a stack of terms, for `Backend.sum_terms`. The core's is that of all its pieces.
    """

    x: T
    down: T
    core: T
    up: T


class NormCall(NamedTuple, Generic[T]):
    x: T
    norm: Norm[T]
    out_dtype: torch.dtype


class AdapterCall(NamedTuple, Generic[T]):
    """y = residual + scale * (act(x down^T + down_bias) (sum of ups)^T + up_bias)"""

    x: T
    down: T
    ups: tuple[T, ...]
    down_bias: T | None
    up_bias: T | None
    residual: T | None
    scale: float
    activation: str
    dtype: torch.dtype
    out_dtype: torch.dtype


class AdapterState(NamedTuple):
    hidden: Tensor
    pre: Tensor  # of width 0 for ReLU, whose slope shows in `hidden`


class AdapterGrads(NamedTuple, Generic[T]):
    x: T
    down: T
    up: T
    down_bias: T
    up_bias: T


class AttentionCall(NamedTuple, Generic[T]):
    """Multi-head attention on [batch, tokens, width] arrays: q, k and v, or one that holds the three side by side."""

    sources: tuple[T, ...]
    heads: int
    scale: float
    mask: T | None = None  # [batch or 1, heads or 1, queries or 1, keys]: bools that allow, or numbers to add
    causal: bool = False
    keep: T | None = None  # dropout's mask, [batch, heads, queries, keys]
    keep_scale: float = 1.0
    queries: int | None = None  # only so many leading tokens attend


class FlashCall(NamedTuple, Generic[T]):
    """The same by one of torch's flash kernels, whatever the back end. It takes no mask and no dropout."""

    sources: tuple[T, ...]
    heads: int
    scale: float
    causal: bool = False
    queries: int | None = None
    kernel: str = "flash"  # FlashAttention-2, or "cudnn"


def split_sources(sources: Sequence[Tensor]) -> Sequence[Tensor]:
    return sources[0].chunk(3, -1) if len(sources) == 1 else sources


class PfaCall(NamedTuple, Generic[T]):
    frames: T
    text: T
    keys: T | None  # None scores each frame's own CLS token
    mask: T | None
    temperature: float
    mean: bool


class PfaGrads(NamedTuple, Generic[T]):
    frames: T
    text: T
    keys: T


class DenseWeightCall(NamedTuple, Generic[T]):
    """Block [b, a] of the result is that of the weight, plus scale * v core[b, a]^T u^T."""

    weight: T
    u: T
    core: T
    v: T
    scale: float


class Backend(Protocol):
    """All back ends leave the same state, so a checkpointed block may be recomputed on another one.

    No method changes its arguments unless it says so. An `addend` is a gradient that x has from elsewhere, to be added
    to this one. Without `save`, the state need not be filled. A frozen linear without a prologue gets an x of no size
    in its backward pass.
    """

    def run(self, key: Hashable, work: Work, arguments: Sequence[Tensor | None]) -> list[Tensor]:
        """work(arguments), which is a chain of calls. Equal keys mean the same chain."""

    def linear(self, call: LinearCall[Tensor], save: bool) -> tuple[Tensor, LinearState]: ...

    def linear_backward(
        self,
        call: LinearCall[Tensor],
        state: LinearState,
        dy: Sequence[Tensor],
        addend: Tensor | None,
        wanted: LinearGrads[bool],
    ) -> LinearGrads[Tensor | None]:
        """dy comes in pieces that lie side by side."""

    def gathered_linear(self, call: LinearCall[Tensor], gathered: "Gathered") -> Tensor:
        """A call without an adaptation, in which each row gains the update of its own adapter."""

    def add_gathered(self, y: Tensor, x: Tensor, gathered: "Gathered", dtype: torch.dtype) -> None:
        """Adds to each row of y its own adapter's update on x. Both are [rows, width]."""

    def gathered_head(self, out: Tensor, x: Tensor, gathered: "Gathered") -> None:
        """Writes each row's t at the start of its row of `out`, and leaves the rest: a head has no way up."""

    def sum_terms(self, groups: Sequence[Sequence[Tensor]]) -> Sequence[Tensor]:
        """Each group's stacks, summed over their first axis and with each other."""

    def norm(self, call: NormCall[Tensor]) -> tuple[Tensor, Tensor]:
        """The output, and each row's mean and reciprocal deviation."""

    def norm_backward(self, call: NormCall[Tensor], stats: Tensor, dy: Tensor, addend: Tensor | None) -> Tensor: ...

    def adapter(self, call: AdapterCall[Tensor], save: bool) -> tuple[Tensor, AdapterState]: ...

    def adapter_backward(
        self,
        call: AdapterCall[Tensor],
        state: AdapterState,
        dy: Tensor,
        addend: Tensor | None,
        wanted: AdapterGrads[bool],
    ) -> AdapterGrads[Tensor | None]: ...

    def attention(self, call: AttentionCall[Tensor]) -> Tensor: ...

    def attention_backward(self, call: AttentionCall[Tensor], dout: Tensor) -> Sequence[Tensor]:
        """The gradient of each source."""

    def pfa(self, call: PfaCall[Tensor]) -> tuple[Tensor, Tensor]:
        """The weighted frames, and the weights."""

    def pfa_backward(
        self, call: PfaCall[Tensor], weights: Tensor, dout: Tensor, dweights: Tensor, wanted: PfaGrads[bool]
    ) -> PfaGrads[Tensor | None]: ...

    def dense_weight(self, call: DenseWeightCall[Tensor]) -> Tensor: ...
