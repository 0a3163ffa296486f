"""An example as tokens."""

from typing import NamedTuple

import numpy as np

IGNORED = -100  # the label of a token that is read and not learnt

Tokens = dict[str, np.ndarray]  # a model's inputs for one sequence


class Encoded(NamedTuple):
    pieces: list[Tokens]  # none if there is nothing to learn
    remarks: list[str]  # what the user should hear of it, each to follow "3 row(s)"


def cut_remark(max_length: int) -> str:
    return f"are longer than {max_length:,} tokens (--max-length), and are cut"


def as_tokens(**columns: list[int]) -> Tokens:
    return {name: np.array(values, np.int32) for name, values in columns.items()}


def length_of(tokens: Tokens) -> int:
    return len(tokens["input_ids"])


def learnt_in(tokens: Tokens) -> int:
    return int((tokens["labels"] != IGNORED).sum())
