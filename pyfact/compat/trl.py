"""TRL's own chunked log-probabilities, which its trainers take in place of the model's head and loss."""

import inspect
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

from torch import Tensor

MODULE = "trl.trainer.utils"
FUNCTION = "_ChunkedLogProbFunction"


class Request(NamedTuple):
    """The Function's arguments."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    targets: Tensor
    temperature: float
    chunk_size: int
    final_logit_softcapping: float | None
    logit_scale: float
    outputs: tuple[str, ...]
    support_ids: Tensor | None
    score_ids: Tensor | None


class Answer(NamedTuple):
    log_probs: Tensor
    entropy: Tensor | None = None
    log_sum_sq_probs: Tensor | None = None
    mean_logits: Tensor | None = None
    is_top1: Tensor | None = None
    score_log_probs: Tensor | None = None


def is_known() -> bool:
    """Whether the TRL that is loaded has the Function, with these arguments."""
    forward = getattr(getattr(sys.modules.get(MODULE), FUNCTION, None), "forward", None)
    return forward is not None and tuple(inspect.signature(forward).parameters)[1:] == Request._fields


def asking_first(answer: Callable[[Request], Answer | None]) -> AbstractContextManager[object]:
    """TRL's own runs where `answer` gives None."""
    if not is_known():
        return nullcontext()
    own = getattr(sys.modules[MODULE], FUNCTION)
    stand_in = SimpleNamespace(apply=lambda *given: answer(Request(*given)) or own.apply(*given))
    return mock.patch.object(sys.modules[MODULE], FUNCTION, stand_in)
