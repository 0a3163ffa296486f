"""A linear whose outputs DoRA scales, after the kernels have added its pair."""

from collections.abc import Mapping, Sequence
from typing import ClassVar

import torch
from torch import Tensor, nn

from .. import routes, weights
from ..calls.operands import joined
from ..compat.transformers import is_conv1d
from ..config import FacTConfig
from ..executor import needs_plain_ops
from ..formats import FORMATS, Dora, dora
from ..numerics import sum_dtype, without_autocast
from ..weights.int8 import Int8Weight
from . import int8 as int8_products
from .binding import Binding
from .factors import tensor_of


def _own_norms(weight: Tensor) -> Tensor:
    return torch.linalg.vector_norm(weight, dim=-1, dtype=sum_dtype(weight.dtype))


def _matrix(stored: Tensor) -> Tensor:
    """[out, in]. It stays in int8 where `_of_int8` may look at its values."""
    if not isinstance(stored, Int8Weight):
        return weights.dequantised(None, stored)
    stays = stored.is_cpu and not (torch.compiler.is_compiling() or needs_plain_ops())
    matrix = stored if stays else stored.dequantize()
    return matrix.T if stored.is_transposed else matrix


class DoraBinding(Binding):
    why_called: ClassVar[str] = "DoRA scales each linear's outputs, so they are called one by one"
    kept_norms: tuple[Tensor, Tensor] | None = None  # of a weight in int8, after the scales by which it is known

    def _of_int8(self, weight: Int8Weight, right: Tensor) -> tuple[Tensor, Tensor]:
        """Dequantising would take several times as long as the layer's product."""
        if self.kept_norms is None or not torch.equal(self.kept_norms[0], weight.scales):
            self.kept_norms = weight.scales.clone(), _own_norms(weight.dequantize())
        return self.kept_norms[1], int8_products.product(right, weight, None).T

    @torch.no_grad()
    def _norms(self, weight: Tensor) -> Sequence[Tensor]:
        """For each band. As in the paper, no gradient passes through them."""
        left, right = (factor.detach() for factor in self.pair(weight.shape[-1], weight.device))
        with without_autocast(weight.device):
            if isinstance(weight, Int8Weight):
                own, crossed = self._of_int8(weight, right)
            else:
                own, crossed = _own_norms(weight.detach()), weight.detach() @ right.mT.to(weight.dtype)
            return dora.row_norms(own, crossed, left, right).split(self.widths, -1)

    @torch.no_grad()
    def start(self, weight: Tensor) -> None:
        for slot, norms in zip(self.slots, self._norms(weight), strict=True):
            if slot is None:
                continue
            if weight.is_meta and not slot[dora.MAGNITUDE].is_meta:
                raise ValueError("DoRA starts from the weights' norms, and these are offloaded: offload after apply")
            slot[dora.MAGNITUDE].copy_(norms)

    def gains(self, weight: Tensor, samples: Tensor | None = None) -> Tensor:
        """For each output. With `samples`, for each of those too, by way of the call that Opacus listens to."""
        bands = []
        for slot, norms in zip(self.slots, self._norms(weight), strict=True):
            if slot is None:
                bands.append(torch.ones_like(norms if samples is None else norms.expand(len(samples), -1)))
            else:
                own = slot.tensors() if samples is None else slot.for_each_sample(samples)
                bands.append(dora.gains(own[dora.MAGNITUDE], norms))
        return joined(bands, -1)

    def magnitudes(self, weight: Tensor) -> Tensor:
        """The length of each row, adapted or not."""
        return self.gains(weight) * joined(self._norms(weight), -1)

    def _scaled(self, y: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """y holds the bias, which is not scaled. Half precision tells a gain from one only as a difference."""
        routes.on_torch("the magnitudes", self.why_called)
        if self.is_tapped and not needs_plain_ops():
            gains = self.gains(weight, y).view(len(y), *[1] * (y.dim() - 2), -1)
        else:
            gains = self.gains(weight)
        product = y if bias is None else y - bias.to(y.dtype)
        return y + product * (gains - 1).to(y.dtype)

    def linear(self, x: Tensor, stored: Tensor, bias: Tensor | None, training: bool) -> Tensor:
        y = super().linear(x, stored, bias, training)
        return self._scaled(y, _matrix(stored), bias) if self.switch.on else y

    def _scaled_output(self, layer: nn.Module, y: Tensor) -> Tensor:
        if not self.switch.on:
            return y
        weight = weights.dequantised(layer, tensor_of(layer, "weight"))
        if weight.is_meta and not y.is_meta:
            raise RuntimeError("DoRA needs the norms of a weight that is offloaded: offload after loading the adapter")
        return self._scaled(y, weight.T if is_conv1d(layer) else weight, getattr(layer, "bias", None))

    def bitsandbytes_forward(self, layer: nn.Module, x: Tensor) -> Tensor:
        return self._scaled_output(layer, super().bitsandbytes_forward(layer, x))

    def after_forward(
        self, layer: nn.Module, args: Sequence[Tensor], kwargs: Mapping[str, Tensor], y: Tensor
    ) -> Tensor:
        return self._scaled_output(layer, super().after_forward(layer, args, kwargs, y))

    def merged(self, weight: Tensor) -> Tensor:
        weight = weights.dequantised(None, weight)
        return (super().merged(weight) * self.gains(weight)[:, None]).to(weight.dtype)


def binding_class(config: FacTConfig) -> type[Binding]:
    return DoraBinding if isinstance(FORMATS[config.format], Dora) else Binding
