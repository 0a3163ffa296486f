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


class Decoder(NamedTuple):
    """A language model's block. Its rotary, cached attention stays the model's, and gets all the block's arguments."""

    norm1: str | None
    attention: str
    norm2: str | None
    mlp: OwnAttention
    after_attention: tuple[str, ...] = ()
    after_mlp: tuple[str, ...] = ()
