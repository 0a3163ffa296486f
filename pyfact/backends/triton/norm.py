"""A norm on its own, as a `Product` without weights."""

import torch
from torch import Tensor

from ...calls.norm import NormCall
from ...calls.operands import as_rows, rows_in
from ...kernels.linear.gradients import gradients
from ...kernels.linear.project import project
from ...kernels.linear.prologue_backward import Through
from ...kernels.product import Frozen, Layout, Product, Side, Wide
from .linear import norm_of


class TritonNorm:
    def norm(self, call: NormCall[Tensor]) -> tuple[Tensor, Tensor]:
        x, stats = as_rows(call.x), call.x.new_empty((rows_in(call.x), 2), dtype=torch.float32)
        side = Side.of([x.shape[1]], [], None)
        layout = Layout(side, side, False, "none", False, (x.shape[1],), (0,), (), (0,), (0,), "ieee")
        y = project(Product(Wide((x,), norm_of(call.norm, stats)), None, Frozen((), ()), layout, call.out_dtype))
        return y.view(call.x.shape), stats

    def norm_backward(self, call: NormCall[Tensor], stats: Tensor, dy: Tensor, addend: Tensor | None) -> Tensor:
        dx = torch.empty_like(call.x)
        gradients(Through(as_rows(call.x), norm_of(call.norm, stats), dy, addend, dx), "none", False)
        return dx
