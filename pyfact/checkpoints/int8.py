"""A weight in int8 in a `state_dict`: two plain tensors, which any format can hold.

The integers lie under the weight's own key, cut into blocks along a third axis. No float weight has that shape, so a
model that is not quantised refuses them, where it would only warn of a key that it does not know. A weight that
`quantize` chose to leave in floats has one scale, of 1. A load follows the state in that choice, since another copy
of the model may have chosen otherwise.
"""

import functools

import torch
from torch import Tensor, nn

from ..compat import transformers as hf
from ..compat.modules import parameter_table
from ..models.state.holder import find_holder
from ..nn.frozen import is_conv1d
from ..weights import rotated
from ..weights.base import Codec
from ..weights.int8 import Int8Weight

State = dict[str, Tensor]

_SCALES = "{}_scales"
_NAMES = "_pyfact_quantised"  # on a layer, those of its weights that `quantize` has dealt with


def _refuse_saving_alone() -> None:
    """With an adapter, the folder serves `load_adapter` and a Trainer that resumes."""
    save = hf.save_under_way()
    if save is not None and save.is_pretrained and find_holder(save.model) is None:
        raise ValueError(
            "from_pretrained cannot read weights in int8, so save_pretrained stops here: save the model before "
            "pyfact.quantize and quantize it again after loading, or save its state_dict"
        )


def _on_state_dict(name: str, layer: nn.Module, state: State, prefix: str, _: object) -> None:
    weight = state.get(prefix + name)
    if weight is None or weight is parameter_table(layer)[name]:  # as it is with `keep_vars`
        return
    if isinstance(weight, Int8Weight):
        _refuse_saving_alone()
        state[prefix + name] = weight.integers.unflatten(1, (-1, rotated.BLOCK))
        state[_SCALES.format(prefix + name)] = weight.scales
    else:
        state[_SCALES.format(prefix + name)] = torch.ones(1, device=weight.device)


def _stored_weight(layer: nn.Module, own: Tensor, values: Tensor, scales: Tensor) -> Tensor | None:
    """None if they do not fit this layer."""
    if scales.numel() == 1:
        return values if values.shape == own.shape else None
    height, width = own.T.shape if is_conv1d(layer) else own.shape
    blocks = rotated.padded(height), rotated.padded(width) // rotated.BLOCK, rotated.BLOCK
    if values.dtype != torch.int8 or values.shape != blocks or scales.shape != blocks[:1]:
        return None
    codec = Codec(rotated.CODEC, (height, width))
    return Int8Weight(values.flatten(1).contiguous(), scales.float().contiguous(), codec, is_conv1d(layer), own.dtype)


def _on_loading(name: str, layer: nn.Module, state: State, prefix: str, *_: object) -> None:
    """What does not fit is left for torch to report. A plain model's weight is quantised as it is copied in."""
    own = parameter_table(layer)[name]
    key = prefix + name
    values = state.get(key)
    scales = state.get(_SCALES.format(key))
    if own is None or values is None or scales is None:
        return
    if (stored := _stored_weight(layer, own, values, scales)) is None:
        return
    state[key] = stored
    del state[_SCALES.format(key)]
    if isinstance(stored, Int8Weight) != isinstance(own, Int8Weight):
        parameter_table(layer)[name] = nn.Parameter(stored.to(own).clone(), requires_grad=False)


def keep_as_plain_tensors(layer: nn.Module, name: str) -> None:
    vars(layer).setdefault(_NAMES, set()).add(name)
    layer.register_state_dict_post_hook(functools.partial(_on_state_dict, name))
    layer.register_load_state_dict_pre_hook(functools.partial(_on_loading, name))


def is_kept_as_plain_tensors(layer: nn.Module, name: str) -> bool:
    return name in vars(layer).get(_NAMES, ())
