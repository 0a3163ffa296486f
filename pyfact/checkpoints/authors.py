"""Checkpoints of the FacT and UniAdapter authors' code, in our names."""

import os
import pickle
import re
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from .. import checks
from ..config import FacTConfig, UniAdapterConfig
from ..models.discovery.family import find_blocks
from ..models.lifecycle import Model
from ..models.state.head_search import find_heads
from ..models.state.holder import find_holder, unwrap
from .loading import install
from .migrate import Unplaced
from .stored import AdapterError, Stored

_ATTENTION = {"q": "attn.q", "k": "attn.k", "v": "attn.v", "o": "attn.proj"}
_ADAPTER_PARTS = {
    "adapter_layer_norm_before": "input_norm",
    "down_proj": "down",
    "visual_up_proj": "up.visual",
    "up_proj": "up.text",
    "multi_up_proj": "up.cross",
    "adapter_layer_norm_cross_modal": "cross_norm",
}
_TEXT_MODELS = {"text": ("text_encoder", "text_encoder"), "decoder": ("text_decoder", "text_decoder.bert")}
_RETRIEVAL_HEADS = ("vision_proj", "text_proj", "itm_head")


def _tucker_as_tt(core: Tensor, p: Tensor) -> dict[str, Tensor]:
    """The matrices that a TT file would hold. Each MLP block interleaves four slices, so no Tucker form equals it."""
    rank = len(core)
    matrices: dict[str, Tensor] = {}
    for layer, slices in enumerate(torch.einsum("abc,cj->jab", core, p).unflatten(0, (-1, 12))):
        matrices |= {f"blocks.{layer}.{name}_FacTs.weight": slices[i].T for i, name in enumerate(_ATTENTION.values())}
        matrices[f"blocks.{layer}.mlp.fc1_FacTs.weight"] = slices[4:8].permute(2, 0, 1).reshape(4 * rank, rank)
        matrices[f"blocks.{layer}.mlp.fc2_FacTs.weight"] = slices[8:].permute(1, 2, 0).reshape(rank, 4 * rank)
    return matrices


def _fact(state: dict[str, Tensor], model: nn.Module, scale: float) -> Stored:
    if "FacTc" in state:
        state |= _tucker_as_tt(state.pop("FacTc"), state.pop("FacTp"))
    u, v = state.pop("FacTu.weight").T, state.pop("FacTv.weight")
    rank, tensors = u.shape[1], {"vision.stage0.u": u, "vision.stage0.v": v}
    for layer in range(sum(key.endswith("attn.q_FacTs.weight") for key in state)):
        cores = {
            role: state.pop(f"blocks.{layer}.{name}_FacTs.weight").T[None, None] for role, name in _ATTENTION.items()
        }
        cores["up"] = state.pop(f"blocks.{layer}.mlp.fc1_FacTs.weight").unflatten(0, (-1, 1, rank)).mT
        cores["down"] = state.pop(f"blocks.{layer}.mlp.fc2_FacTs.weight").T.unflatten(0, (1, -1, rank))
        tensors |= {f"vision.layer{layer}.{role}.core": core for role, core in cores.items()}
    head = next(iter(find_heads(model, find_blocks(model))), "head")
    tensors |= {f"head.{head}.{part}": state.pop(f"head.{part}") for part in ("weight", "bias")}
    # The authors' layers drop 0.1 in rank space while they train. Any key left over is reported as spare.
    return Unplaced(FacTConfig("tt", rank, scale, dropout=0.1), tensors | state)


def _uniadapter(state: dict[str, Tensor], model: nn.Module, scale: float) -> Stored:
    """Such a file also holds the frozen backbone, copies of the adapters and momentum encoders, which are left out."""
    tensors, kv_rank = {}, 0
    for key, tensor in state.items():
        if found := re.fullmatch(r"adapters\.(\d+)\.(\w+)\.(weight|bias)", key):
            tensors[f"shared.layer{found[1]}.{_ADAPTER_PARTS.get(found[2], found[2])}.{found[3]}"] = tensor
    for tower, (attribute, prefix) in _TEXT_MODELS.items():
        for role, name in (("cross_k", "key"), ("cross_v", "value")):
            source = f"{prefix}.encoder.video_{name}_adapter"
            if f"{source}.scale" in state and hasattr(model, attribute):
                kv_rank = len(state[f"{source}.down_proj.weight"])
                tensors[f"{tower}.{role}.gain.scale"] = state[f"{source}.scale"]
                for side, part in ((side, part) for side in ("down", "up") for part in ("weight", "bias")):
                    tensors[f"{tower}.{role}.{side}.{part}"] = state[f"{source}.{side}_proj.{part}"]
    heads = [name for name in _RETRIEVAL_HEADS if f"{name}.weight" in state]
    tensors |= {f"head.{name}.{part}": state[f"{name}.{part}"] for name in heads for part in ("weight", "bias")}
    bottleneck = len(state["adapters.0.down_proj.weight"])
    extras = {"bias": True, "input_norm": True, "cross_norm": True}
    return Unplaced(UniAdapterConfig(bottleneck, scale, kv_rank=kv_rank, head=heads, **extras), tensors)  # type: ignore[arg-type]


def _read(file: str | os.PathLike[str]) -> dict[str, Tensor]:
    try:
        loaded: object = torch.load(file, map_location="cpu", weights_only=True)
    except FileNotFoundError:
        raise
    except (pickle.UnpicklingError, RuntimeError, EOFError, OSError, ValueError, LookupError) as error:
        raise AdapterError(f"{file} is damaged, or is not a PyTorch checkpoint of tensors alone") from error
    state = loaded.get("model", loaded) if isinstance(loaded, Mapping) else None
    if not isinstance(state, Mapping):
        raise AdapterError(f"{file} holds a {type(loaded).__name__}, not a dict of tensors")
    return {
        str(key).removeprefix("module."): value.float() for key, value in state.items() if isinstance(value, Tensor)
    }


def import_checkpoint(model: Model, file: str | os.PathLike[str], *, scale: float | None = None) -> Model:
    """Like `load_adapter`, for a checkpoint of the FacT or UniAdapter authors' code.

    Neither stores its scale. FacT's differs by data set and must be given; UniAdapter's is 0.1 unless given.
    """
    if scale is not None:
        checks.check_number("scale", scale)
    state, root = _read(file), (find_holder(model) or [unwrap(model)])[0]
    is_fact = "FacTu.weight" in state
    if not is_fact and "adapters.0.down_proj.weight" not in state:
        raise AdapterError(f"{file} has neither FacT's 'FacTu.weight' nor UniAdapter's 'adapters.0.down_proj.weight'")
    if is_fact and scale is None:
        raise TypeError("a FacT checkpoint does not hold its scale: pass the scale= that it was trained with")
    try:
        stored = (_fact if is_fact else _uniadapter)(state, root, 0.1 if scale is None else scale)
    except KeyError as error:
        raise AdapterError(f"cannot load {file}: it is missing {error}") from error
    except (RuntimeError, IndexError, TypeError, ValueError) as error:
        raise AdapterError(f"cannot load {file}: {error}") from error
    install(model, stored, file)
    return model
