"""UniAdapter in a block whose forward we do not redo. The block runs as it is, and a hook notes its MLP's input."""

import functools
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from ...compat.modules import child_table
from ...compat.transformers import CHECKPOINT_FUNCTION
from ..blocks import conventions
from ..discovery.family import Block
from ..discovery.source import names_in_forward
from ..discovery.structure import is_layer_norm

_MLP_NAMES = ("mlp", "feed_forward", "ffn", "block_sparse_moe")
_NORM_NAMES = (
    *("pre_feedforward_layernorm", "pre_mlp_layernorm", "pre_ff_layernorm", "ffn_norm", "mlp_norm"),
    *("final_layer_norm", "norm3", "norm2", "norm_2", "ln_2", "layer_norm2", "layernorm_after"),
    "post_attention_layernorm",
)


class _Noted(threading.local):
    def __init__(self) -> None:
        self.stream: Tensor | None = None
        self.is_wanted = False


_noted = _Noted()


def _note(_: nn.Module, args: Sequence[Tensor], kwargs: dict[str, Tensor]) -> None:
    if _noted.is_wanted:
        _noted.stream, _noted.is_wanted = args[0] if args else next(iter(kwargs.values())), False


def _norm_before_mlp(block: nn.Module) -> list[nn.Module]:
    norms = {name: child for name, child in block.named_children() if is_layer_norm(child)}
    if "post_feedforward_layernorm" in norms:  # then the one after the attention acts on its branch
        norms.pop("post_attention_layernorm", None)
    elif len(norms) == 1:  # the attention and the MLP run side by side
        return list(norms.values())
    return [norms[name] for name in _NORM_NAMES if name in norms][:1]


def _reads_another_stream(block: Block, norms: Sequence[nn.Module]) -> bool:
    """Hyper-connections mix several streams into the MLP's input. A bottleneck or a new stage resizes it."""
    for name, child in block.module.named_children():
        if name == "bottleneck" or "hyperconnection" in f"{name} {type(child).__name__}".lower().replace("_", ""):
            return True
    return any(tuple(vars(norm).get("normalized_shape", ()))[-1:] not in ((), (block.width,)) for norm in norms)


@dataclass(eq=False)
class BesideMlp:
    """Whichever of `entries` runs first gets the stream: the norm in a pre-norm block, and else the MLP."""

    block: nn.Module
    entries: list[nn.Module]
    permutes: bool

    @staticmethod
    def of(block: Block) -> "BesideMlp | None":
        ups = [linear.path for linear in block.linears if {"gate", "up"}.intersection(linear.roles)]
        holders = {path.rpartition(".")[0] or path for path in ups}
        paths = [name for name in _MLP_NAMES if name in child_table(block.module)][:1] or sorted(holders)
        if len(paths) != 1:
            return None
        norms, mlp = _norm_before_mlp(block.module), block.module.get_submodule(paths[0])
        if isinstance(mlp, nn.ModuleList) or _reads_another_stream(block, norms):
            return None
        return BesideMlp(block.module, [*norms, mlp], permutes="permute" in names_in_forward(block.module))

    def listen(self) -> list[RemovableHandle]:
        return [entry.register_forward_pre_hook(_note, with_kwargs=True) for entry in self.entries]

    def run(
        self, add_branch: Callable[[Tensor, Tensor], Tensor] | None, args: Sequence[object], kwargs: dict[str, object]
    ) -> object:
        """`add_branch` takes the block's output and the MLP's input."""
        block, forward = self.block, type(self.block).forward
        if add_branch is None:
            return forward(block, *args, **kwargs)
        if not conventions.checkpoints_in_forward(block):
            return self._with_branch(add_branch, forward, *args, **kwargs)
        unwrapped = vars(forward)["__wrapped__"]  # without its own checkpointing
        inner = functools.partial(self._with_branch, add_branch, unwrapped, **conventions.without_caches(kwargs))
        return vars(block)[CHECKPOINT_FUNCTION](inner, *args)

    def _with_branch(
        self,
        add_branch: Callable[[Tensor, Tensor], Tensor],
        forward: Callable[..., object],
        /,
        *args: object,
        **kwargs: object,
    ) -> object:
        _noted.stream, _noted.is_wanted = None, True
        try:
            output, stream = forward(self.block, *args, **kwargs), _noted.stream
        finally:
            _noted.stream, _noted.is_wanted = None, False
        first = output[0] if isinstance(output, tuple | list) else output
        axis = self._channel_axis(first, stream) if isinstance(first, Tensor) and stream is not None else None
        if axis is None:
            raise RuntimeError(
                f"UniAdapter has no place in {type(self.block).__name__}: its output is not the stream that its "
                "feed-forward layer read. FacT adapts this model."
            )
        assert isinstance(first, Tensor) and stream is not None
        if axis == -1:
            total = add_branch(first, stream.reshape(first.shape))
        else:
            tokens = first.movedim(axis, -1)
            total = add_branch(tokens, stream.reshape(tokens.shape)).movedim(-1, axis)
        if isinstance(output, list):
            return [total, *output[1:]]
        return (total, *output[1:]) if isinstance(output, tuple) else total

    def _channel_axis(self, output: Tensor, stream: Tensor) -> int | None:
        """ConvNeXt and ViTDet give [batch, channels, height, width], whose last three sizes may well be equal."""
        if output.numel() != stream.numel():
            return None
        is_map = self.permutes and output.dim() == 4
        if is_map and output.shape[1] == stream.shape[-1]:
            return 1
        return -1 if output.shape[-1] == stream.shape[-1] else None
