"""What a save must hold beside the factors and the head: all that the backbone's checkpoint cannot give back."""

from collections.abc import Sequence

from torch import Tensor, nn

from ...weights import bits_of
from ..discovery.family import Block
from . import heads as head_tools
from .fingerprint import Fingerprint
from .holder import Holder
from .provenance import Provenance, Rows
from .tensors import distinct_tensors, is_within, own_modules, parameters_by_path, whole


def _comparable(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """A quantised or offloaded weight is as its library made it of the checkpoint's."""
    plain = {path: tensor for path, tensor in tensors.items() if not (tensor.is_meta or bits_of(tensor))}
    return {path: whole(tensor) for path, tensor in plain.items() if tensor.numel()}


def departures(root: nn.Module, holder: Holder, blocks: Sequence[Block], now: Fingerprint) -> dict[str, Rows]:
    """By path. Outside the blocks the checkpoint itself is compared; inside them that would take too long."""
    originals = holder.originals
    in_heads = set(map(id, head_tools.head_tensors(holder.heads_of(root)).values()))
    tensors = {path: tensor for path, tensor in distinct_tensors(root).items() if id(tensor) not in in_heads}
    changed = {*originals.changed_parameters(root, now), *originals.changed_buffers(root)}
    suspects = changed | originals.provenance.unloaded
    in_blocks = {id(tensor) for block in blocks for tensor in distinct_tensors(block.module).values()}
    frozen = {
        path: tensor
        for path, tensor in tensors.items()
        if not tensor.requires_grad and (path in suspects or id(tensor) not in in_blocks)
    }
    lacking = originals.provenance.lacking(_comparable(frozen), changed)
    # What may have changed and is now offloaded cannot be compared, so the save must hear of it.
    lacking |= {path: None for path, tensor in tensors.items() if tensor.is_meta and path in originals.heads}
    return {path: lacking.get(path) for path, tensor in tensors.items() if tensor.requires_grad or path in lacking}


def outer_departures(model: nn.Module, roots: Sequence[str], blocks: Sequence[Block]) -> dict[str, Rows]:
    """The same for what lies outside the modules that were adapted, where nobody has watched what changed."""
    adapted = {id(tensor) for root in roots for tensor in distinct_tensors(model.get_submodule(root)).values()}
    tensors = {path: tensor for path, tensor in distinct_tensors(model).items() if id(tensor) not in adapted}
    if not tensors:
        return {}
    norms = [path for path, module in own_modules(model) if getattr(module, "track_running_stats", False)]
    statistics = {path for path in tensors if any(is_within(path, norm) for norm in norms)}
    trained = {path for path, tensor in tensors.items() if tensor.requires_grad} | statistics
    lacking = Provenance(model, blocks).lacking(_comparable(tensors), trained)
    # A wrapper that only holds constants, such as a mean, is no part of the adapter.
    return lacking if lacking.keys() & (statistics | parameters_by_path(model).keys()) else {}
