"""What an adapter is made of. Each config checks itself, and is stored as JSON."""

import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from . import checks
from .formats import FORMATS
from .formats.starts import FORMATS_WITH_INITS, INITS

ROLES = ("q", "k", "v", "o", "gate", "up", "down", "cross_q", "cross_k", "cross_v", "cross_o")


def _check_size(name: str, value: object, limit: int) -> None:
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(f"{name} must be a whole number, not {value!r}")
    checks.check_count(name, value, limit)


def _check_flags(config: object, *names: str) -> None:
    for name in names:
        if not isinstance(getattr(config, name), bool):
            raise TypeError(f"{name} must be True or False, not {getattr(config, name)!r}")


def _names(field: str, value: object) -> tuple[str, ...] | None:
    if value is None:
        return None
    names = (value,) if isinstance(value, str) else tuple(sorted(value)) if isinstance(value, set) else value
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        raise TypeError(f"{field} must be a list of names, not {value!r}")
    return tuple(dict.fromkeys(names))


def _token_ids(value: Iterable[int] | None) -> tuple[int, ...] | None:
    if value is None:
        return None
    try:
        given = list(value)
        ids = sorted({operator.index(each) for each in given})
    except TypeError:
        ids = None
    if ids is None or any(isinstance(each, bool) for each in given):
        raise TypeError(f"tokens must be a list of ids, as a tokenizer's convert_tokens_to_ids gives, not {value!r}")
    if ids and ids[0] < 0:
        raise ValueError(f"tokens must not have a negative id, got {ids[0]}")
    return tuple(ids) or None


@dataclass(frozen=True)
class FacTConfig:
    """All weight updates of a transformer as one factored tensor.

    Attributes:
        format: "tt", "tucker", "matrix_batch", "lora" for one pair A, B on each linear, or "dora" for such a pair
            and a magnitude for each output.
        rank: one number, or (r1, r2) for TT and (r0, r1, r2) for Tucker; each from 1 to 128, or 1,024 for a pair.
        scale: multiplies the update. With None, `apply` chooses that of TT and Tucker by the rank and the size of the
            backbone's weights; anything else takes 1.
        dropout: acts in rank space.
        roles: the linears and experts to adapt; None takes all in the blocks.
        towers: the encoders to adapt, such as "vision"; None takes all.
        head: paths of the modules and parameters to train and save with the factors; None finds the task head.
        fuse_blocks: whether known blocks run with their norms, GELU and residuals fused.
        init: how TT and Tucker draw their factors: "xavier", or "authors" for the start of the paper's code.
        tokens: the ids whose rows of the embedding and of the LM head train.
    """

    format: str = "tt"
    rank: int | Sequence[int] = 8
    scale: float | None = None
    dropout: float = 0.0
    roles: Sequence[str] | None = None
    towers: Sequence[str] | None = None
    head: Sequence[str] | None = None
    fuse_blocks: bool = True
    init: str = "xavier"
    tokens: Sequence[int] | None = None

    def __post_init__(self) -> None:
        checks.check_choice("format", self.format, list(FORMATS))
        checks.check_choice("init", self.init, INITS)
        if isinstance(self.rank, list | tuple):
            object.__setattr__(self, "rank", tuple(self.rank))
            if len(self.rank) != FORMATS[self.format].rank_count:
                raise ValueError(
                    f"rank must be one number or {FORMATS[self.format].rank_count} for {self.format}, got {self.rank}"
                )
        for rank in self.ranks:
            _check_size("rank", rank, FORMATS[self.format].max_rank)
        if self.scale is None and (self.format not in FORMATS_WITH_INITS or self.init == "authors"):
            object.__setattr__(self, "scale", 1.0)
        checks.check_number("scale", self.multiplier)
        checks.check_dropout(self.dropout)
        _check_flags(self, "fuse_blocks")
        for field in ("roles", "towers", "head"):
            object.__setattr__(self, field, _names(field, getattr(self, field)))
        object.__setattr__(self, "tokens", _token_ids(self.tokens))
        if self.roles == () or self.towers == ():
            raise ValueError("roles and towers must not be empty; None takes all")
        for role in self.roles or ():
            checks.check_choice("each of roles", role, ROLES)

    @property
    def op(self) -> str:
        """The public op whose back end its layers take."""
        return f"{self.format}_linear"

    @property
    def multiplier(self) -> float:
        return 1.0 if self.scale is None else self.scale

    @property
    def ranks(self) -> tuple[int, ...]:
        return self.rank if isinstance(self.rank, tuple) else (self.rank,) * FORMATS[self.format].rank_count  # type: ignore[return-value]


@dataclass(frozen=True)
class UniAdapterConfig:
    """One bottleneck adapter per depth, in parallel with the feed-forward layers of every encoder.

    Attributes:
        bottleneck: from 1 to 1,024.
        scale: multiplies each branch.
        activation: "relu" or "gelu".
        share: False gives three separate adapters, one per modality.
        query_residual: whether multimodal layers add the text branch of the cross-attention's query.
        bias, input_norm, cross_norm, kv_rank: the additions of the authors' code: biases, a norm before the
            down-projection, a norm after the cross-modal branch, and key/value adapters of that rank (0 for none).
        head: paths of the modules and parameters to train and save with the adapters; None finds the task head.
        tokens: the ids whose rows of the embedding and of the LM head train.
    """

    bottleneck: int = 512
    scale: float = 0.1
    activation: str = "relu"
    share: bool = True
    query_residual: bool = True
    bias: bool = False
    input_norm: bool = False
    cross_norm: bool = False
    kv_rank: int = 0
    head: Sequence[str] | None = None
    tokens: Sequence[int] | None = None

    def __post_init__(self) -> None:
        _check_size("bottleneck", self.bottleneck, checks.MAX_BOTTLENECK)
        if self.kv_rank != 0:
            _check_size("kv_rank", self.kv_rank, checks.MAX_BOTTLENECK)
        checks.check_number("scale", self.scale)
        checks.check_choice("activation", self.activation, checks.ADAPTER_ACTIVATIONS)
        _check_flags(self, "share", "query_residual", "bias", "input_norm", "cross_norm")
        object.__setattr__(self, "head", _names("head", self.head))
        object.__setattr__(self, "tokens", _token_ids(self.tokens))

    @property
    def op(self) -> str:
        return "uniadapter"


Config = FacTConfig | UniAdapterConfig


def structure_of(config: Config | None) -> Config | None:
    """For comparing configs: without FacT's start and scale, which a load replaces in place."""
    return replace(config, init=INITS[0], scale=None) if isinstance(config, FacTConfig) else config
