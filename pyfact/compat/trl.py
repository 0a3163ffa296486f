"""TRL's own chunked log-probabilities, which its trainers take in place of the model's head and loss."""

import inspect
import sys
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

from torch import Tensor

MODULE = "trl.trainer.utils"
FUNCTION = "_ChunkedLogProbFunction"


class Request(NamedTuple):
    """The Function's arguments that pyfact knows. Releases add more, whose defaults change nothing."""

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


def asking_first(answer: Callable[[Request], Answer | None]) -> AbstractContextManager[object]:
    """TRL's own runs where `answer` gives None, or where it is asked for more than a `Request` says."""
    own = getattr(sys.modules.get(MODULE), FUNCTION, None)
    parameters = list(inspect.signature(own.forward).parameters.values())[1:] if own else []
    if own is None or tuple(each.name for each in parameters[: len(Request._fields)]) != Request._fields:
        warnings.warn("pyfact does not know the loss of this TRL, so it is not fused", stacklevel=2)
        return nullcontext()

    def apply(*given: Any) -> object:
        known = len(Request._fields)
        further = zip(parameters[known:], given[known:], strict=False)
        is_plain = len(given) >= known and all(value is parameter.default for parameter, value in further)
        return (is_plain and answer(Request(*given[:known]))) or own.apply(*given)

    return mock.patch.object(sys.modules[MODULE], FUNCTION, SimpleNamespace(apply=apply))
