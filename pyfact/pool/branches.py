"""UniAdapter in a pool: each sample's own branches beside a block's MLP."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import checks
from ..ambient import Switch
from ..calls.bank import Down, Gathered, Steps, Up
from ..models.blocks.run import Branch
from ..models.discovery.family import Block
from ..models.methods.beside_mlp import BesideMlp
from ..models.methods.sites import Site
from ..models.methods.uniadapter import layout_for
from ..nn.uniadapter import KeyValueAdapter
from .batch import current
from .heads import stacked
from .rows import Place


class BranchKind(NamedTuple):
    """Branches of one kind share a site, whatever their bottleneck, activation and scale."""

    crosses: bool  # it serves the calls in which the block attends to other states
    reads_query: bool
    norms_input: bool
    norms_output: bool


_FLAGS = False, True
_KINDS = [
    BranchKind(crosses, reads_query, norms_input, norms_output)
    for crosses, reads_query in ((False, False), (True, False), (True, True))
    for norms_input in _FLAGS
    for norms_output in (_FLAGS if crosses and not reads_query else _FLAGS[:1])
]


def key_value_steps(adapter: KeyValueAdapter) -> Steps:
    down, up, gain = adapter.down, adapter.up, adapter.gain["scale"]
    return Steps([Down(down["weight"], bias=down["bias"])], [Up(gain * up["weight"].T, bias=gain * up["bias"])])


def _steps(branch: Branch, kind: BranchKind) -> Steps:
    """The input norm's gain and offset fold into the down-projection, so that all rows can share the norm."""
    adapter = branch.adapter
    down, ups, down_bias, up_bias = adapter.weights(branch.modality)
    if adapter.input_norm is not None:
        down, down_bias = down * adapter.input_norm["weight"], F.linear(adapter.input_norm["bias"], down, down_bias)
    scale = 1.0 if kind.norms_output else adapter.scale
    up = Up(scale * torch.stack(ups).sum(0).T, bias=None if up_bias is None else scale * up_bias)
    return Steps([Down(down, bias=down_bias, activation=adapter.activation)], [up])


def _normalized(rows: Tensor) -> Tensor:
    return F.layer_norm(rows, rows.shape[-1:]).to(rows.dtype)


class MixedBranches(Site):
    """It leaves its block alone until some adapter has a branch there."""

    def __init__(self, block: Block, place: Place, numbers: Iterator[int]) -> None:
        layout = layout_for(block)
        assert layout is not None
        super().__init__(block.module, layout, {}, False, Switch())
        self.place, self.sites = place, {kind: next(numbers) for kind in _KINDS if layout == "blip" or not kind.crosses}
        self.opened: tuple[BranchKind, ...] = ()
        if isinstance(layout, BesideMlp):  # a hook cannot be added safely while another thread runs the module
            layout.listen()

    def _norm_path(self, kind: BranchKind, name: str) -> str:
        return f"{self.place.path}/{self.sites[kind]}/{name}"

    def take(self, site: Site, steps: dict[int, Steps], tensors: dict[str, Tensor]) -> list[BranchKind]:
        """Notes what an adapter's own site in this block does."""
        kinds = []
        for crosses in _FLAGS[: 1 + ("cross" in site.adapters)]:
            for branch in site.branches(crosses):
                adapter = branch.adapter
                norm = adapter.cross_norm if branch.modality == "cross" else None
                kinds.append(
                    kind := BranchKind(crosses, branch.reads_query, adapter.input_norm is not None, norm is not None)
                )
                steps[self.sites[kind]] = _steps(branch, kind)
                if norm is not None:
                    tensors |= {self._norm_path(kind, name): adapter.scale * norm[name] for name in ("weight", "bias")}
        return kinds

    def open(self, kinds: list[BranchKind]) -> None:
        self.opened = tuple(kind for kind in _KINDS if kind in (*self.opened, *kinds))
        if self.layout == "bert":
            vars(self.block)["feed_forward_chunk"] = self.post_norm_chunk
        vars(self.block).setdefault("forward", self.unfused)

    def add_branches(self, stream: Tensor, mlp_input: Tensor, query: Tensor | None = None) -> Tensor:
        batch, kinds = current.get(), [kind for kind in self.opened if kind.crosses == (query is not None)]
        if batch is None or not kinds or not stream.numel():
            return stream
        split = batch.split(self.place, stream.shape, batch.uses(*[self.sites[kind] for kind in kinds]))
        y, dtype = split.rows(stream).clone(), checks.autocast_dtype(stream) or stream.dtype
        for kind in kinds:
            x = split.rows(query if kind.reads_query and query is not None else mlp_input)
            target, gathered = (
                torch.zeros_like(y) if kind.norms_output else y,
                Gathered(split.mix, ((self.sites[kind], 0),)),
            )
            batch.backend(y, dtype).add_gathered(target, _normalized(x) if kind.norms_input else x, gathered, dtype)
            if kind.norms_output:
                zeros = y.new_zeros(y.shape[1], dtype=split.mix.banks[0].values.dtype)
                gain, offset = (
                    stacked(split, self._norm_path(kind, name), zeros)[:, None] for name in ("weight", "bias")
                )
                y += torch.addcmul(offset, _normalized(target).view(len(gain), -1, y.shape[1]), gain).view_as(y)
        return split.restored(batch.probed(y, split), stream)
