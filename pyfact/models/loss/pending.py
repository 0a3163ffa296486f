"""Logits that nobody has read: how to compute them, and what they are as a function of the head's input."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ... import routes
from ...calls.operands import in_dtype
from ...compat.torch import version_of
from ...nn.overlaid import WithRows

SUBJECT = "the head and the loss"  # their name in `explain`


def _is_capturing(x: Tensor) -> bool:
    return x.is_cuda and torch.cuda.is_current_stream_capturing()


class Geometry(NamedTuple):
    """A view of a contiguous array."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    @staticmethod
    def of(tensor: Tensor) -> "Geometry":
        return Geometry(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))

    def has_whole_rows(self, width: int) -> bool:
        starts = (self.offset, *self.strides[:-1])
        return self.shape[-1:] == (width,) and self.strides[-1] == 1 and not any(start % width for start in starts)

    def on_rows(self, x: Tensor) -> Tensor:
        """The rows of x that give these whole rows of logits."""
        width = x.shape[-1]
        offset, *strides = (start // self.shape[-1] * width for start in (self.offset, *self.strides[:-1]))
        shape = *self.shape[:-1], width
        x = x.contiguous()
        if math.prod(shape) == x.numel() and (whole := x.view(shape)).stride() == (*strides, 1):
            return whole  # its backward pass copies nothing
        return x.as_strided(shape, (*strides, 1), int(x.storage_offset()) + offset)


class Formula(NamedTuple):
    """Of the head's output y: scale y, or cap tanh(scale y)."""

    scale: float = 1.0
    cap: float | None = None

    def times(self, factor: float) -> "Formula":
        return Formula(self.scale * factor) if self.cap is None else Formula(self.scale, self.cap * factor)


class Stage(NamedTuple):
    """An op that makes a new array of a view of the last."""

    view: Geometry
    compute: Callable[[Tensor], Tensor]


class HeadCall:
    """One call of a frozen head. It copies the input and any trained rows. The weight is too large, and is watched."""

    def __init__(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, table: WithRows | None, dtype: torch.dtype, backend: str
    ) -> None:
        self.x = x.clone(memory_format=torch.contiguous_format)
        self.weight = weight.detach()
        self.bias = None if bias is None else bias.clone()
        self.table = None if table is None else table._replace(rows=table.rows.clone())
        self.dtype = dtype
        self.backend = backend
        self.version = version_of(weight)
        self.is_captured = _is_capturing(x)
        self.awaits_loss = True  # only the model's own loss is fused, and that is the first use of its logits
        self.is_differentiated = False  # someone has asked for a gradient with respect to the logits

    def step_aside(self, reason: str) -> None:
        if self.awaits_loss:
            routes.on_torch(SUBJECT, reason)
        self.awaits_loss = False

    def output(self) -> Tensor:
        if version_of(self.weight) != self.version:
            raise RuntimeError(
                "these logits are computed when they are first read, and the head's weight has been changed in place "
                "since the forward pass: read them before the change"
            )
        x = self.x.to(self.dtype)
        weight = self.weight.to(self.dtype)
        bias = in_dtype(self.bias, self.dtype)
        return F.linear(x, weight, bias) if self.table is None else self.table._replace(stored=weight).linear(x, bias)


class Pending:
    """An array of logits, which its views share. Each is computed from the head anew, so a write reaches no other."""

    def __init__(self, head: HeadCall, stages: tuple[Stage, ...], formula: Formula) -> None:
        self.head = head
        self.stages = stages
        self.formula = formula
        self.is_inference = torch.is_inference_mode_enabled()
        self.values: Tensor | None = None
        self.replayed_x: Tensor | None = None  # that they were computed from, if a CUDA graph may write another

    def read(self) -> Tensor:
        x = self.head.x
        if self.values is not None and (self.replayed_x is None or torch.equal(self.replayed_x, x)):
            return self.values
        with torch.inference_mode(self.is_inference), torch.no_grad(), torch.autocast(x.device.type, enabled=False):
            values = self.head.output()
            for view, compute in self.stages:
                values = compute(values.as_strided(*view))
            self.values = values if self.values is None else self.values.copy_(values)
            if self.head.is_captured and not _is_capturing(x):
                self.replayed_x = x.clone()
        return self.values

    def inputs_of(self, view: Geometry) -> Tensor:
        """The head's input for each row of this view."""
        x = self.head.x
        for each in (*(stage.view for stage in self.stages), view):
            x = each.on_rows(x)
        return x
