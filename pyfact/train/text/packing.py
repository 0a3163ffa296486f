"""Sequences of unequal length in passes of bounded size: end to end in one row, or padded beside their like."""

import inspect
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel

from .tokens import IGNORED, Tokens, as_tokens, length_of

MOST_PADDING = 1 / 8  # of a full pass; more would cost more than a further pass does
_ROUNDING = 1e-4
_TRIAL_LENGTH = 4


def _longest_first(lengths: Sequence[int]) -> list[int]:
    return sorted(range(len(lengths)), key=lambda index: -lengths[index])


def packs(lengths: Sequence[int], budget: int) -> list[list[int]]:
    """The indices in each pass. A sequence that is longer than the budget has its own."""
    passes: list[list[int]] = []
    room: list[int] = []
    for index in _longest_first(lengths):
        chosen = next((number for number, left in enumerate(room) if left >= lengths[index]), len(room))
        if chosen == len(room):
            passes.append([])
            room.append(budget)
        passes[chosen].append(index)
        room[chosen] -= lengths[index]
    return passes


def length_groups(lengths: Sequence[int], budget: int) -> list[list[int]]:
    """The same where each is padded to the longest in its pass."""
    passes: list[list[int]] = []
    width = padding = 0
    for index in _longest_first(lengths):
        padding += width - lengths[index]
        if not passes or width * (len(passes[-1]) + 1) > budget or padding > MOST_PADDING * budget:
            passes.append([])
            width = lengths[index]
            padding = 0
        passes[-1].append(index)
    return passes


def packed(sequences: Sequence[Tokens]) -> dict[str, Tensor]:
    """transformers starts a new sequence wherever the positions start again, given no mask and no cache."""
    placed = [tokens | {"position_ids": np.arange(length_of(tokens))} for tokens in sequences]
    return {name: torch.from_numpy(np.concatenate([own[name] for own in placed])).long()[None] for name in placed[0]}


def padded(sequences: Sequence[Tokens], pad_id: int) -> dict[str, Tensor]:
    """On the right, where a causal model needs no mask."""
    fillers = {"input_ids": pad_id, "labels": IGNORED, "attention_mask": 0}
    return {
        name: pad_sequence([torch.from_numpy(own[name]).long() for own in sequences], True, fillers[name])
        for name in sequences[0]
    }


@torch.no_grad()
def _reads_alike(model: PreTrainedModel, alone: Tokens, company: dict[str, Tensor], place: slice) -> bool:
    expected = model(**padded([alone], 0), use_cache=False).logits
    found = model(**company, use_cache=False).logits[:, place]
    return bool((found - expected).norm() <= _ROUNDING * expected.norm())


def _trial_sequences(ids: Sequence[int]) -> tuple[Tokens, Tokens]:
    return as_tokens(input_ids=list(ids[:_TRIAL_LENGTH])), as_tokens(input_ids=list(ids[-_TRIAL_LENGTH:]))


def is_causal(model: PreTrainedModel, ids: Sequence[int]) -> bool:
    """transformers also loads an encoder as a causal model, which would then see the tokens that it is to predict."""
    first, _ = _trial_sequences(ids)
    return _reads_alike(model, first, padded([as_tokens(input_ids=list(ids))], 0), slice(_TRIAL_LENGTH))


def keeps_packed_rows_apart(model: PreTrainedModel, ids: Sequence[int]) -> bool:
    """By trial, since recurrent layers and some attentions carry one sequence into the next without a word."""
    first, second = _trial_sequences(ids)
    takes_positions = "position_ids" in inspect.signature(model.forward).parameters
    return takes_positions and _reads_alike(model, second, packed([first, second]), slice(_TRIAL_LENGTH, None))
