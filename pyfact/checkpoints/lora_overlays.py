"""An adapter's overlays in a PEFT folder: pairs on what is no linear, and the rows of tokens."""

from collections.abc import Mapping, Sequence

from torch import Tensor, nn

from ..compat.modules import Convolution, parameter_table
from ..compat.transformers import input_table
from ..models.discovery.family import find
from ..nn.dora import DoraBinding
from ..nn.overlays import Overlay, PairOverlay, RowOverlay
from .peft_folder import TOKEN_ROWS
from .peft_pairs import is_read_transposed

Pair = tuple[Tensor, Tensor]  # (B, A), whose product is the update


def is_bare(overlay: Overlay) -> bool:
    """Whether PEFT reaches it through `target_parameters`."""
    return not isinstance(overlay.module, nn.Embedding | nn.Linear | Convolution)


def pair_of(overlay: PairOverlay) -> Pair:
    """With outputs and inputs as PEFT takes them."""
    module = overlay.module
    b, a = overlay.binding.pair(overlay.matrices.shape[1])
    is_swapped = is_read_transposed(module, overlay.stored.shape) if is_bare(overlay) else isinstance(module, nn.Linear)
    return (a.mT, b.mT) if is_swapped else (b, a)


def _target(path: str, overlay: PairOverlay, overlays: Sequence[PairOverlay]) -> str:
    """PEFT wraps a module once for each parameter, in their order."""
    names = list(parameter_table(overlay.module))
    later = [
        own for own in overlays if own.module is overlay.module and names.index(own.name) > names.index(overlay.name)
    ]
    return path + ".base_layer" * len(later)


def pair_tensors(path: str, overlay: PairOverlay, pair: Pair, overlays: Sequence[PairOverlay]) -> dict[str, Tensor]:
    b, a = pair
    target = _target(path, overlay, overlays)
    kernel = overlay.stored.shape[2:] if isinstance(overlay.module, Convolution) else ()
    ones = (1,) * len(kernel)
    if isinstance(overlay.module, nn.Embedding):
        tensors = {"embedding_A": a, "embedding_B": b}
    elif overlay.matrices.experts is not None:
        tensors = {"A.weight": a.flatten(0, 1), "B.weight": b.permute(1, 2, 0).flatten(1)}
    else:
        tensors = {"A.weight": a.reshape(len(a), -1, *kernel), "B.weight": b.reshape(*b.shape, *ones)}
    if isinstance(overlay.binding, DoraBinding):
        magnitudes = overlay.binding.magnitudes(overlay.as_matrices(overlay.stored))
        tensors["magnitude_vector"] = magnitudes.view(1, -1, *ones) if kernel else magnitudes
    return {f"{target}.lora_{name}": tensor for name, tensor in tensors.items()}


def _lead(receiver: nn.Module, tied: Sequence[RowOverlay]) -> RowOverlay | None:
    """The one that PEFT is told of. It follows a tie only from the input embedding, and only if the config says so."""
    if len(tied) == 1:
        return tied[0]
    if not find(receiver, "config.tie_word_embeddings"):
        return None
    return next((own for own in tied if own.module is input_table(receiver)), None)


class TokenExport:
    """A table goes whole if more of it has changed than the trained rows, as after a resize, or PEFT would untie it."""

    def __init__(self, receiver: nn.Module, overlays: Mapping[str, RowOverlay], changed: Sequence[Tensor]) -> None:
        self.indices: dict[str, list[int]] = {}  # by the path of the table
        self.tensors: dict[str, Tensor] = {}
        self.whole: dict[str, Tensor] = {}  # by the path of the weight
        paths = {overlay: path for path, overlay in overlays.items()}
        for tokens in dict.fromkeys(overlay.tokens for overlay in overlays.values()):
            tied = [overlay for overlay in overlays.values() if overlay.tokens is tokens]
            lead = _lead(receiver, tied)
            if lead is None or any(lead.stored is tensor for tensor in changed):
                table = tied[0].dense(tied[0].stored)
                self.whole |= {f"{paths[overlay]}.weight": table for overlay in tied}
            else:
                self.indices[paths[lead]] = tokens.ids.tolist()
                self.tensors[paths[lead] + TOKEN_ROWS] = tokens["rows"]
