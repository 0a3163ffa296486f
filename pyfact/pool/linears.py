"""A linear of a pool's model: each sample's own head in its place, or each sample's own update on top of it."""

import functools
from collections.abc import Callable
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import checks
from ..calls.bank import Gathered
from ..calls.linear import LinearCall
from ..executor import Value, run
from ..nn.frozen import FrozenWeight, is_conv1d, shape_of, weight_of
from ..numerics import sum_dtype
from ..weights import Weight
from . import reads
from .batch import Batch, Split, current
from .heads import joined_path, own_tensors, stacked
from .rows import Place


class LinearStandIn:
    """It has two sites. It stands in for the layer only once some adapter needs it, and then stays."""

    def __init__(self, layer: nn.Module, place: Place, update_site: int, head_site: int) -> None:
        self.layer, self.place, self.update_site, self.head_site = layer, place, update_site, head_site
        self.own_forward = layer.forward
        self.has_updates = self.has_heads = self.has_biases = False
        self.frozen = frozen = FrozenWeight(layer)
        self.weight_name, self.bias_name = frozen.weight_name, frozen.bias_name
        self.is_quantised = frozen.is_plain and frozen.matrix() is None
        self.bias_path = joined_path(place.path, self.bias_name)
        # DoRA's outputs are gain y + offset, where the offset keeps the bias as it was.
        self.gain_path = joined_path(place.path, self.weight_name, "gain")
        self.offset_path = joined_path(place.path, self.weight_name, "offset")

    def open(self, need: Literal["has_updates", "has_heads", "has_biases"]) -> None:
        if not (self.has_updates or self.has_heads or self.has_biases):
            self.own_forward = self.layer.forward
            reads.intercept(self.layer, self)
            if not isinstance(self.layer, nn.MultiheadAttention):  # which reads its weight
                vars(self.layer)["forward"] = self.forward
        setattr(self, need, True)

    def forward(self, *args: Tensor, **kwargs: Tensor) -> Tensor:
        batch = current.get()
        if batch is None:
            return self.own_forward(*args, **kwargs)

        x = args[0] if args else next(iter(kwargs.values()))

        def plain() -> Tensor:
            outer, batch.running = batch.running, self
            y = self._dequantised_product(batch, x)
            if y is None:
                y = self.own_forward(*args, **kwargs)
            batch.running = outer
            return y

        return self._served(batch, x, plain)

    def _dequantised_product(self, batch: Batch, x: Tensor) -> Tensor | None:
        """That of a quantised weight, as an adapted layer computes it outside a pool. None for any other."""
        if not (self.has_updates and self.is_quantised):
            return None
        dtype = checks.autocast_dtype(x) or x.dtype
        weight: Weight[Any] | str = self.frozen.operand(dtype, x.shape[:-1])
        if isinstance(weight, str):
            return None
        checks.check_width(x, weight.shape[1], "weight")
        call = LinearCall[Value](x=x, weights=(weight,), biases=(self.frozen.bias(),), dtype=dtype, out_dtype=dtype)
        return run(call, batch.backend_name(x, dtype))[0]

    def linear(self, batch: Batch, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """For a parent that passes the layer's weight to `F.linear`, with the layer's bias or with another."""
        own_bias = own_tensors(self.layer).get(self.bias_name)
        if (bias.own if isinstance(bias, reads.Deferred) else bias) is own_bias:
            return self._served(batch, x, functools.partial(F.linear, x, weight, own_bias))
        if batch.uses(self.head_site) or not batch.changed.isdisjoint((self.bias_path, self.gain_path)):
            return F.linear(x, self.read(batch, self.weight_name), bias)
        return self._served(batch, x, functools.partial(F.linear, x, weight, bias))

    def _served(self, batch: Batch, x: Tensor, plain: Callable[[], Tensor]) -> Tensor:
        if not x.numel():
            return plain()
        shifts = self.bias_path in batch.changed
        split = batch.split(self.place, x.shape, shifts or batch.uses(self.update_site, self.head_site))
        rows = split.rows(x)
        y = self._heads(batch, split, rows, plain) if self.has_heads else split.rows(plain())
        if shifts:
            own = own_tensors(self.layer)[self.bias_name]
            shift = stacked(split, self.bias_path, own).to(sum_dtype(own.dtype)) - own
            y.view(len(shift), -1, y.shape[1])[..., : len(own)] += shift[:, None]
        if self.has_updates:
            batch.backend(x, y.dtype).add_gathered(y, rows, Gathered(split.mix, ((self.update_site, 0),)), y.dtype)
        if self.gain_path in batch.changed:
            ones = y.new_ones(shape_of(self.layer)[0], dtype=sum_dtype(y.dtype))
            scaled = y.view(len(split.owners), -1, y.shape[1])[..., : len(ones)]
            scaled *= stacked(split, self.gain_path, ones)[:, None]
            scaled += stacked(split, self.offset_path, torch.zeros_like(ones))[:, None]
        return split.restored(batch.probed(y, split), x)

    def _heads(self, batch: Batch, split: Split, rows: Tensor, plain: Callable[[], Tensor]) -> Tensor:
        classes, own_classes = split.depths[:, self.head_site], shape_of(self.layer)[0]
        batch.rows.inputs.check_classes(self.place.path, own_classes, classes[classes > 0].tolist())
        if not classes.any():
            y = split.rows(plain())
        elif classes.all():
            y = rows.new_full((len(rows), int(classes.max())), -torch.inf, dtype=checks.autocast_dtype(rows))
        else:
            y = F.pad(split.rows(plain()), (0, max(int(classes.max()) - own_classes, 0)), value=-torch.inf)
            has_head = torch.from_numpy(classes > 0).to(y.device)
            y.view(len(classes), -1).masked_fill_(has_head[:, None], -torch.inf)
        batch.backend(rows, y.dtype).gathered_head(y, rows, Gathered(split.mix, ((self.head_site, 0),)))
        return y

    def changes(self, batch: Batch, name: str) -> bool:
        if name == self.weight_name:
            return self.bias_path in batch.changed or batch.uses(self.head_site, self.update_site)
        return name == self.bias_name and batch.uses(self.head_site)

    def read(self, batch: Batch, name: str) -> Tensor:
        if not batch.is_uniform:
            self.place.give_up(f"another module computes with its {name}, which cannot differ from row to row")
        bank, weight = batch.entries[0].bank, weight_of(self.layer)
        if batch.uses(self.head_site):
            first, classes = bank.records(self.head_site)[0][0], bank.needs[self.head_site][1]
            if name == self.bias_name:
                return bank.factor(first.bias, classes).to(weight.dtype)
            weight = bank.factor(first.weight, classes, first.span).to(weight.dtype)
        # The update on the identity is the transposed update of the weight.
        merged = weight.T.to(bank.values.dtype, copy=True, memory_format=torch.contiguous_format)
        identity = torch.eye(len(merged), dtype=merged.dtype, device=merged.device)
        gathered = Gathered(batch.whole.mix, ((self.update_site, 0),))
        batch.backend(merged, merged.dtype).add_gathered(merged, identity, gathered, merged.dtype)
        if (gain := batch.entries[0].tensors.get(self.gain_path)) is not None:
            merged *= gain
        return (merged if is_conv1d(self.layer) else merged.T.contiguous()).to(weight.dtype)
