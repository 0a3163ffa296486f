"""A weight in int8 in a `state_dict`: two plain tensors, which any format can hold.

The integers lie under the weight's own key, cut into blocks along a third axis. No float weight has that shape, so a
model that is not quantised refuses them, where it would only warn of a key that it does not know.
"""

import functools

import torch
from torch import Tensor, nn

from ..compat import transformers as hf
from ..compat.modules import parameter_table
from ..models.state.holder import find_holder
from ..weights import rotated
from ..weights.int8 import Int8Weight

State = dict[str, Tensor]

_SCALES = "{}_scales"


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
    if isinstance(weight, Int8Weight) and weight is not parameter_table(layer)[name]:  # as it is with `keep_vars`
        _refuse_saving_alone()
        state[prefix + name] = weight.integers.unflatten(1, (-1, rotated.BLOCK))
        state[_SCALES.format(prefix + name)] = weight.scales


def _on_loading(name: str, layer: nn.Module, state: State, prefix: str, *_: object) -> None:
    """What does not fit is left for torch to report. A float weight is quantised as it is copied in."""
    own = parameter_table(layer)[name]
    key = prefix + name
    integers = state.get(key)
    scales = state.get(_SCALES.format(key))
    if not isinstance(own, Int8Weight) or integers is None or scales is None or integers.dim() != 3:
        return
    integers = integers.flatten(1)
    if integers.dtype == torch.int8 and (integers.shape, scales.shape) == (own.integers.shape, own.scales.shape):
        state[key] = own.holding(integers.contiguous(), scales.float().contiguous())
        del state[_SCALES.format(key)]


def keep_as_plain_tensors(layer: nn.Module, name: str) -> None:
    layer.register_state_dict_post_hook(functools.partial(_on_state_dict, name))
    layer.register_load_state_dict_pre_hook(functools.partial(_on_loading, name))
