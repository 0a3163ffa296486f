"""How the parts of a block are arranged, for fusion and for UniAdapter."""

from dataclasses import dataclass
from itertools import permutations
from typing import NamedTuple

from ... import checks

INLINE_SILU = "silu()"  # as an activation's path: the MLP calls F.silu itself


@dataclass(frozen=True)
class PreNorm:
    """A block that computes h = x + attention(norm1(x)), then h + mlp(norm2(h)). Entries are paths from the block.

    UniAdapter needs the first six. Block fusion also needs `heads`, and a name for each further module.
    """

    norm1: str
    attention: str
    norm2: str
    mlp: str = "mlp"
    after_attention: tuple[str, ...] = ()  # what each branch passes before it joins the stream
    after_mlp: tuple[str, ...] = ()
    heads: str | None = None
    attention_scale: str | None = None
    attention_dropout: str | None = None  # a probability, such as an nn.Dropout's `p`
    activation: str | None = None
    head_norms: tuple[str, ...] = ()  # of q and of k
    inside_attention: tuple[str, ...] = ()  # what the mixed values pass before the output projection
    attention_tail: tuple[str, ...] = ()  # what the attention module applies after that projection
    inside_mlp: tuple[str, ...] = ()  # between the activation and the down-projection
    mlp_tail: tuple[str, ...] = ()
    convention: str = "plain"  # how the block takes a mask: "transformers", "timm", or not at all ("plain", "explicit")
    projection_order: str = "qkv"  # in which the attention calls them, and so draws their dropout masks

    def __post_init__(self) -> None:
        checks.check_choice("convention", self.convention, ("plain", "explicit", "transformers", "timm"))
        checks.check_choice("projection_order", self.projection_order, tuple(map("".join, permutations("qkv"))))


@dataclass(frozen=True)
class OwnAttention:
    """A block whose attention stays the model's, such as a windowed one, and calls our linears. Its MLP is fused."""

    mlp: str
    activation: str
    inside_mlp: tuple[str, ...] = ()
    mlp_tail: tuple[str, ...] = ()


class AroundAttention(NamedTuple):
    """A block that hands its arguments to an attention of transformers' kind, as a language model's does.

    That attention runs inside the node if its insides are known, and else as the module that it is. A path that leads
    to a number stands for a call of `F.dropout` at that rate.
    """

    norm1: str | None
    attention: str
    norm2: str | None
    mlp: OwnAttention  # whose path is "" if its layers are the block's own children
    after_attention: tuple[str, ...] = ()  # and after the cross-attention
    after_mlp: tuple[str, ...] = ()
    cross_norm: str | None = None
    cross_attention: str | None = None
    norms_last: bool = False  # each norm follows its sublayer's residual
    clamps_fp16: bool = False

    @property
    def attentions(self) -> tuple[str, ...]:
        return (self.attention,) if self.cross_attention is None else (self.attention, self.cross_attention)
