"""What a mixed batch's output needs once the model has run."""

import warnings
from collections.abc import Mapping

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from .batch import Batch
from .rows import MixError

PAIR_SCORES = ("logits_per_image", "logits_per_text", "logits_per_video", "logits_per_audio")


def _pair_scores(kwargs: Mapping[str, object]) -> tuple[str, ...]:
    """The outputs that score each image against each text."""
    return (*PAIR_SCORES, "itm_score") if kwargs.get("use_itm_head") is False else PAIR_SCORES


def results_by_sample(output: object, kwargs: Mapping[str, object], samples: int) -> list[Tensor]:
    """As [samples, anything]."""
    if isinstance(output, Mapping):
        output = output.get("logits", [value for name, value in output.items() if name not in _pair_scores(kwargs)])
    tensors = [leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor) and leaf.is_floating_point()]
    return [t.reshape(samples, -1) for t in tensors if t.dim() and t.numel() and len(t) % samples == 0]


def pad_classes(output: object, batch: Batch) -> None:
    """A convolution's spare channels are filled last, as the model may resize its output, and 0 * inf is NaN."""
    if batch.channels is None:
        return
    widest = max(batch.channels)
    spare = torch.arange(widest) >= torch.tensor(batch.channels)[:, None]
    scores = [v for k, v in output.items() if "logits" in k] if isinstance(output, Mapping) else tree_leaves(output)[:1]
    if not scores or not all(isinstance(t, Tensor) and t.shape[:2] == spare.shape for t in scores):
        raise MixError("cannot mix heads with different numbers of classes: this model's output has no logits to pad")
    for tensor in scores:
        tensor[spare] = -torch.inf


def blank_crossed_pairs(output: object, batch: Batch, kwargs: Mapping[str, object]) -> None:
    """CLIP scores one sample's image against another's text, and no one adapter would give that score."""
    if not batch.rows.inputs.has_pairs or not any("text" in place.path for place in batch.touched):
        return
    if isinstance(output, tuple):
        raise MixError("a mixed batch of images and texts needs return_dict=True, which names the scores of pairs")
    names = [name for name in _pair_scores(kwargs) if getattr(output, name, None) is not None]
    numbers = torch.tensor([batch.entries.index(entry) for entry in batch.entries])
    for name in names:
        getattr(output, name)[numbers[:, None] != numbers] = torch.nan
    if names:
        warnings.warn(f"{names[0]} is NaN for an image and a text that have different adapters", stacklevel=5)
