"""`quantize`: the blocks' weights in int8."""

import functools
import itertools
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .checkpoints.int8 import is_kept_as_plain_tensors, keep_as_plain_tensors
from .compat.modules import CONVERT, convert_as_written, parameter_table
from .mapped_files import MappedFiles
from .models.blocks.fusion import forget_weights
from .models.discovery.family import Block, find_blocks, package_of
from .models.lifecycle import Model
from .models.massive import massive_linears
from .models.methods.adaptable import lookalikes_in
from .models.methods.fact_choice import listed
from .models.state.fingerprint import fingerprint_of
from .models.state.holder import find_holders, unwrap
from .models.state.provenance import Provenance
from .models.state.tensors import is_sharded, joined, own_modules, parameters_by_path
from .nn.frozen import is_conv1d, is_linear
from .weights import bits_of, rotated
from .weights.base import is_plain_tensor
from .weights.int8 import Int8Weight

_FLOATS = torch.float16, torch.bfloat16, torch.float32, torch.float64
_OF_AN_ATTENTION = "in_proj_weight", "q_proj_weight", "k_proj_weight", "v_proj_weight"
_MASSIVE_SHARE = 0.05  # the most entries that stay in floats for the sake of massive activations


class _Seat(NamedTuple):
    """Where a linear's weight is. It holds no tensor, so that each float weight is freed once it is replaced."""

    path: str  # of the weight
    layer: nn.Module
    name: str

    @property
    def weight(self) -> Tensor:
        weight = parameter_table(self.layer)[self.name]
        assert weight is not None
        return weight


def _seats(root: nn.Module, blocks: Sequence[Block], left: dict[str, str]) -> list[_Seat]:
    """A layer with several paths has a seat for each."""
    inside = {module for block in blocks for module in block.module.modules()}
    seats = []
    for path, layer in own_modules(root):
        if layer in inside and is_linear(layer):
            names = _OF_AN_ATTENTION if isinstance(layer, nn.MultiheadAttention) else ("weight",)
            own = [_Seat(joined(path, n), layer, n) for n in names if parameter_table(layer).get(n) is not None]
            seats += own
            if not own:
                left[path] = "its weight is computed, and is no parameter"
    return seats


def _check_backbone(root: nn.Module) -> None:
    if is_sharded(root):
        raise ValueError("cannot quantize a sharded model: weights in int8 are not sharded; use DDP")
    if any(package_of(module) == "peft" for module in root.modules()):
        raise ValueError(
            "cannot quantize a model that has a PEFT adapter: quantize the plain backbone, and give the PEFT folder "
            "to pyfact.load_adapter"
        )


def _check_storage(seat: _Seat) -> None:
    weight = seat.weight
    if bits_of(weight) or weight.dtype not in _FLOATS or not is_plain_tensor(weight):
        kind = weight.dtype if is_plain_tensor(weight) else f"{type(weight).__module__}.{type(weight).__name__}"
        raise ValueError(
            f"cannot quantize: {seat.path} is already quantised or wrapped by another library, as {kind}; load the "
            "backbone in floats and quantize that, or adapt this one as it is"
        )
    if weight.is_meta:
        raise ValueError(
            f"cannot quantize: {seat.path} is on the meta device, offloaded or not yet loaded; load the whole model, "
            "on the CPU if need be, quantize it, and then move it"
        )


def _saved_with_an_adapter(root: nn.Module, blocks: Sequence[Block]) -> set[int]:
    """The ids of the frozen parameters that the backbone's checkpoint cannot give back. A save needs them whole."""
    adapted = find_holders(root)
    paths = set() if adapted else Provenance(root, blocks).unloaded
    parameters = set()
    for at, (owner, holder) in adapted.items():
        originals = holder.originals
        changed = originals.changed_parameters(owner, fingerprint_of(owner, find_blocks(owner)))
        paths |= {joined(at, path) for path in (*changed, *originals.provenance.unloaded)}
        parameters |= originals.covered(owner)
    parameters |= {parameter for path, parameter in parameters_by_path(root).items() if path in paths}
    return set(map(id, parameters))


def _why_left(root: nn.Module, blocks: Sequence[Block], seats: Sequence[_Seat]) -> dict[str, str]:
    """By path, the weights that stay in floats."""
    # A model comes with every weight trainable, which says nothing until an adapter or the user has frozen some.
    is_as_loaded = not find_holders(root) and all(seat.weight.requires_grad for seat in seats)
    saved = _saved_with_an_adapter(root, blocks)
    paths = {seat.path for seat in seats}
    outside = {id(parameter): path for path, parameter in parameters_by_path(root).items() if path not in paths}
    left = {}
    for seat in seats:
        weight = seat.weight
        if weight.requires_grad and not is_as_loaded:
            left[seat.path] = "it trains"
        elif id(weight) in saved:
            left[seat.path] = "it is not the checkpoint's, so it is saved with the adapter"
        elif id(weight) in outside:
            left[seat.path] = f"it is tied to {outside[id(weight)]}"
        elif weight.dim() != 2 or not 0 < min(weight.shape) <= max(weight.shape) <= rotated.WIDEST:
            left[seat.path] = f"its weight has shape {list(weight.shape)}"
    return left


def _check_values(seat: _Seat) -> None:
    if not torch.stack(seat.weight.aminmax()).float().isfinite().all():
        raise ValueError(f"cannot quantize: {seat.path} holds NaN or infinity")


def _massive(root: nn.Module, groups: Sequence[Sequence[_Seat]], files: MappedFiles) -> set[int]:
    """The ids of the weights that stay in floats, since their rounding would be multiplied by massive activations."""
    sizes = {id(first.weight): first.weight.numel() for first, *_ in groups}
    weights = {seat.layer: id(seat.weight) for group in groups for seat in group if seat.name == "weight"}
    ranked = dict.fromkeys(weights[linear] for linear in massive_linears(root, weights, files.release))
    totals = itertools.accumulate(sizes[weight] for weight in ranked)
    room = _MASSIVE_SHARE * sum(sizes.values())
    return {weight for weight, total in zip(ranked, totals, strict=True) if total <= room}


def _convert(layer: nn.Module, function: Callable[[Tensor], Tensor], recurse: bool = True) -> nn.Module:
    """A move or a cast. torch swaps such a weight's contents, and will not once the compiler refers to it weakly."""
    table = parameter_table(layer)
    for name, weight in table.items():
        if isinstance(weight, Int8Weight) and weakref.getweakrefcount(weight):
            table[name] = nn.Parameter(weight, requires_grad=False)
    return convert_as_written(layer, function, recurse)


def _replace(seats: Sequence[_Seat], files: MappedFiles) -> None:
    """These seats hold one weight."""
    weight = seats[0].weight
    quantised = nn.Parameter(Int8Weight.of(weight, is_conv1d(seats[0].layer)), requires_grad=False)
    files.release(weight)
    for seat in seats:
        parameter_table(seat.layer)[seat.name] = quantised


def _take_over(seats: Sequence[_Seat]) -> None:
    """Also for a weight that stays in floats: a `state_dict` may bring it in int8."""
    for layer, name in dict.fromkeys((seat.layer, seat.name) for seat in seats):
        vars(layer).setdefault(CONVERT, functools.partial(_convert, layer))
        keep_as_plain_tensors(layer, name)


def quantize(model: Model) -> Model:
    """Keeps the weights of the blocks' linears in int8 only, and has them multiply in int8 in both directions.

    It works in place, before or after `apply` or `load_adapter`, and cannot be undone. A language model runs once on a
    few tokens, and the linears that carry its massive activations stay in floats. A second call leaves the work of
    the first as it is. If it raises, it has changed nothing.
    """
    root = unwrap(model)
    _check_backbone(root)
    blocks = find_blocks(root)
    left = {joined(b.path, path): reason for b in blocks for path, reason in lookalikes_in(b.module).items()}
    every = _seats(root, blocks, left)
    seats = [seat for seat in every if not is_kept_as_plain_tensors(seat.layer, seat.name)]
    for seat in seats:
        _check_storage(seat)
    left |= _why_left(root, blocks, seats)
    if all(seat.path in left for seat in every):
        raise ValueError(f"cannot quantize {listed(left)}")
    by_weight: dict[int, list[_Seat]] = {}
    for seat in seats:
        if seat.path not in left:
            by_weight.setdefault(id(seat.weight), []).append(seat)
    files = MappedFiles()
    with torch.inference_mode(False), torch.no_grad():
        for first, *_ in by_weight.values():
            _check_values(first)
            files.release(first.weight)
        if left:
            warnings.warn(f"these stay in floats: {listed(left)}", stacklevel=2)
        massive = _massive(root, list(by_weight.values()), files) if by_weight else set()
        forget_weights(blocks)
        for weight, tied in by_weight.items():
            if weight in massive:
                tied[0].weight.requires_grad_(False)
            else:
                _replace(tied, files)
            _take_over(tied)
    return model
