"""What the output of a mixed batch needs, once the model has run on all of it."""

from collections.abc import Mapping

import torch
from torch import Tensor

from ..compat.trees import tree_leaves
from .batch import Batch
from .inputs import Inputs
from .rows import Uncertain

_PAIR_SCORES = ("logits_per_image", "logits_per_text", "logits_per_video", "logits_per_audio")


def pair_scores(inputs: Inputs) -> tuple[str, ...]:
    """The outputs that score each image against each text."""
    return (*_PAIR_SCORES, "itm_score") if inputs.kwargs.get("use_itm_head") is False else _PAIR_SCORES


def results_by_sample(output: object, inputs: Inputs, samples: int) -> list[Tensor]:
    """As [samples, anything]."""
    if isinstance(output, Mapping):
        output = output.get("logits", [value for name, value in output.items() if name not in pair_scores(inputs)])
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
        raise Uncertain("", "the heads have different numbers of classes, and the output has no logits to pad")
    for tensor in scores:
        tensor[spare] = -torch.inf


def check_pairs(output: object, batch: Batch) -> None:
    """CLIP scores each image against every text, and all those texts must then have the image's adapter."""
    inputs = batch.rows.inputs
    if not inputs.has_pairs or len(batch.entries) not in inputs.media_sizes:
        return
    paths = sorted(place.path for place in batch.touched if "text" in place.path)
    if paths and (isinstance(output, tuple) or any(hasattr(output, name) for name in pair_scores(inputs))):
        raise Uncertain(paths[0], "each text is scored against images that have other adapters")
