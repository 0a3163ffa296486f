"""The activations of a block's run, and the steps that no linear or attention takes in."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn

from .... import routes
from ....calls.neighbours import Norm
from ....calls.norm import NormCall
from ....executor import Program, Value
from ..parts import Part


class Flow(NamedTuple):
    """An activation, which may not have been computed yet."""

    value: Value
    dtype: torch.dtype
    lead: tuple[int, ...]  # all sizes but the width, with every token counted even if only the first are computed


class Before(NamedTuple):
    """What a linear applies to its input."""

    norm: Part | None = None
    activation: Part | None = None
    gated: bool = False


def flow_of(tensor: Tensor) -> Flow:
    return Flow(tensor, tensor.dtype, tuple(tensor.shape[:-1]))


def norm_of(part: Part) -> Norm[Value] | None:
    if part.rms is not None:
        gain, eps = cast(Tensor, part.module.weight), getattr(part.module, part.rms.eps_name)
        return Norm(gain.float() + 1 if part.rms.adds_one else gain, None, eps, True)
    weight, bias, eps = [getattr(part.module, name, None) for name in ("weight", "bias", "eps")]
    return Norm(weight, bias, eps) if part.is_norm and weight is not None and eps is not None else None


def is_trained(*values: Value | None) -> bool:
    return torch.is_grad_enabled() and any([isinstance(value, Tensor) and value.requires_grad for value in values])


def dropout_mask(shape: Sequence[int], rate: float, device: torch.device, dtype: torch.dtype) -> Tensor:
    """The entries that torch's dropout would keep of such a tensor."""
    if device.type == "cpu" and not torch.compiler.is_compiling():
        return torch.empty(shape, dtype=torch.bool, device=device).bernoulli_(1 - rate)
    return torch.native_dropout(torch.ones(shape, dtype=dtype, device=device), rate, True)[1]


class Run:
    """With `kept`, only so many leading tokens are computed after k and v."""

    def __init__(
        self,
        backend: str,
        dtype: torch.dtype,
        device: torch.device,
        kept: int | None = None,
        torch_attends: bool = False,
    ) -> None:
        self.program = Program(backend)
        self.dtype = dtype
        self.device = device
        self.kept = kept
        self.is_cut = False
        self.torch_attends = torch_attends
        self.is_explained = routes.is_listened_to()
        self.stores: list[tuple[Callable[..., Tensor], Sequence[Value]]] = []  # each with its attention's sources

    def _note(self, op: str, *subjects: object, codec: str | None = None) -> None:
        for subject in subjects if self.is_explained else ():
            if subject is not None:
                routes.on_backend(subject, self.program.backend, op, codec)

    def _note_outside(self, reason: str, *subjects: object) -> None:
        for subject in subjects if self.is_explained else ():
            routes.on_torch(subject, reason)

    def _tensor(self, flow: Flow) -> Tensor:
        return self.program.tensor(flow.value)

    def finish(self, flow: Flow) -> Tensor:
        """Runs what is waiting. The keys and values that a cache wants are further outputs of the same node."""
        tensors = self.program.finish([*[source for _, sources in self.stores for source in sources], flow.value])
        for store, sources in self.stores:
            self.program.outside(store, *[tensors.pop(0) for _ in sources])
        return tensors[0]

    def _cut(self, mask: Tensor) -> Tensor:
        return mask[:, : self.kept] if self.is_cut else mask

    def _outside(self, modules: Sequence[nn.Module], flow: Flow, reason: str) -> Flow:
        self._note_outside(reason, *modules)
        x = self._tensor(flow)
        for module in modules:
            x = self.program.outside(module, x)
        return Flow(x, x.dtype, flow.lead)

    def _join(self, branch: Flow, after: Sequence[Part], residual: Flow | None, reason: str) -> Flow:
        if len(after) == 1 and (norm := norm_of(after[0])) is not None:
            return self._normed(after[0], norm, branch, residual)
        branch = self._outside([part.module for part in after], branch, reason)
        if residual is None:
            return branch
        total = self._tensor(residual) + self._tensor(branch)
        return Flow(total, total.dtype, branch.lead)

    def _normed(self, part: Part, norm: Norm[Value], x: Flow, residual: Flow | None = None) -> Flow:
        self._note("norm", part.module)
        dtype = part.result_dtype(x.dtype, cast(Tensor, part.module.weight).dtype, self.device)
        y = self.program.add(NormCall(x.value, norm, dtype, None if residual is None else residual.value))
        return Flow(y, dtype if residual is None else torch.promote_types(dtype, residual.dtype), x.lead)

    def _apply(self, before: Before, flow: Flow) -> Flow:
        """A norm or an activation that no linear takes in."""
        if before.norm is not None:
            norm = norm_of(before.norm)
            if norm is None:
                return self._outside([before.norm.module], flow, "the kernels do not know this norm")
            return self._normed(before.norm, norm, flow)
        if before.activation is None:
            return flow
        why = (
            "the linear after it is called as a module"
            if before.activation.activation
            else "the kernels do not know it"
        )
        self._note_outside(why, before.activation.module)
        # The input is saved for the backward pass, so an activation that works in place gets a copy.
        x = self._tensor(flow)
        activate = before.activation.module
        gate, other = x.chunk(2, -1) if before.gated else (x, None)
        y = self.program.outside(activate, gate.clone() if getattr(activate, "inplace", False) else gate)
        if other is not None:
            y = y * other
        return Flow(y, y.dtype, flow.lead)
