"""What a back end is asked to compute. Each op is one file, with its record, its step and its twin in plain torch.

A call is generic in its operands: a plan names them by slot, and a back end gets tensors. Activations are contiguous,
of shape [..., width]. A dense weight has any strides and any float dtype. A call's `dtype` is that of its products.
"""

from collections.abc import Callable, Hashable, Sequence

from torch import Tensor

from .adapter import AdapterCall, AdapterStep, AdapterTwin
from .attention import AttentionCall, AttentionStep, AttentionTwin
from .dense_weight import DenseWeightCall, DenseWeightStep, DenseWeightTwin
from .flash import FlashCall, FlashStep
from .gathered import GatheredTwin
from .linear import LinearCall, LinearStep, LinearTwin
from .loss import LossCall, LossStep, LossTwin
from .norm import NormCall, NormStep, NormTwin
from .operands import T
from .pfa import PfaCall, PfaStep, PfaTwin
from .rotary import RotaryCall, RotaryStep, RotaryTwin
from .step import Step
from .sum_terms import SumTermsTwin

Work = Callable[[Sequence[Tensor | None]], list[Tensor]]
Call = (
    LinearCall[T]
    | NormCall[T]
    | AdapterCall[T]
    | RotaryCall[T]
    | AttentionCall[T]
    | FlashCall[T]
    | PfaCall[T]
    | DenseWeightCall[T]
    | LossCall[T]
)

STEPS: dict[type, type[Step]] = {
    LinearCall: LinearStep,
    NormCall: NormStep,
    AdapterCall: AdapterStep,
    RotaryCall: RotaryStep,
    AttentionCall: AttentionStep,
    FlashCall: FlashStep,
    PfaCall: PfaStep,
    DenseWeightCall: DenseWeightStep,
    LossCall: LossStep,
}
# The files of this package that a back end may have too, with a kernel in each.
OPS = ("linear", "norm", "adapter", "rotary", "attention", "pfa", "dense_weight", "loss", "gathered", "sum_terms")


class Backend(
    LinearTwin,
    NormTwin,
    AdapterTwin,
    RotaryTwin,
    AttentionTwin,
    PfaTwin,
    DenseWeightTwin,
    LossTwin,
    GatheredTwin,
    SumTermsTwin,
):
    """Every op's twin. A back end overrides those for which it has a kernel.

    All back ends leave the same state, so a checkpointed block may be recomputed on another one. No method changes its
    arguments unless it says so. An `addend` is a gradient that x has from elsewhere, to be added to this one. Without
    `save`, the state need not be filled.
    """

    def run(self, key: Hashable, work: Work, arguments: Sequence[Tensor | None]) -> list[Tensor]:
        """work(arguments), which is a chain of calls. Equal keys mean the same chain."""
        return work(arguments)
