"""A fused block of a pool's model, whose linears gather each row's update."""

from collections.abc import Mapping, Sequence

from torch import Tensor, nn

from .. import backends, checks
from ..ambient import Switch
from ..calls.bank import Gathered, Mix
from ..calls.linear import LinearCall, readable
from ..calls.operands import side_by_side
from ..executor import Value, as_given, with_operands
from ..models.blocks import unread
from ..models.blocks.fused import FusedBlock
from ..models.blocks.run import BlockRun
from ..models.blocks.sublayer import BlockCall
from ..models.discovery.family import Block
from ..nn.frozen import FrozenWeight
from .batch import OP, Batch, Split, current
from .branches import MixedBranches
from .linears import LinearStandIn
from .rows import Place


class _MixedRun(BlockRun):
    """A mix is no constant of a plan, so the linears that need one go straight to the back end."""

    mix: Mix
    linears: Mapping[nn.Module, LinearStandIn]

    def _add_linear(self, call: LinearCall[Value], layers: Sequence[FrozenWeight]) -> Value:
        linears = [self.linears[layer.layer] for layer in layers]
        if not any([linear.has_updates for linear in linears]):
            return super()._add_linear(call, layers)
        weights = with_operands(call.weights, self.program.tensor)  # they keep their strides
        bound = with_operands(call._replace(weights=()), lambda value: self.program.tensor(value).contiguous())
        sites = [(linear.update_site, band.start) for linear, band in zip(linears, side_by_side(weights), strict=True)]
        gathered = Gathered(self.mix, tuple(sites))
        backend = backends.load(self.program.backend)

        def multiply() -> Tensor:
            return backend.gathered_linear(readable(bound._replace(weights=weights), backend.codecs), gathered)

        return as_given(self.device, True, multiply)


class MixedBlock(FusedBlock):
    def __init__(
        self, block: Block, place: Place, linears: Mapping[nn.Module, LinearStandIn], branches: MixedBranches | None
    ) -> None:
        super().__init__(block, Switch(), OP)
        self.place, self.branches = place, branches if self.host is block.module else None
        self.linears = {module: linears[module] for module in self.host.modules() if module in linears}
        self.update_sites = [linear.update_site for linear in self.linears.values()]
        self.head_sites = [linear.head_site for linear in self.linears.values()]

    def _split(self, batch: Batch, call: BlockCall) -> Split | str:
        if batch.uses(*self.head_sites) or any([path.startswith(f"{self.place.path}.") for path in batch.changed]):
            return "an adapter in the batch has its own version of one of its tensors"
        split = batch.split(self.place, call.hidden.shape, batch.uses(*self.update_sites))
        return "its tokens come before its batch" if split.tokens_first else split

    def forward(self, *args: object, **kwargs: object) -> object:
        asked, batch = kwargs.pop(unread.KEPT_TOKENS, None), current.get()
        branches = self.branches if self.branches is not None and self.branches.opened else None
        call = "it is called from outside its pool" if batch is None else self._read(args, kwargs)
        split = call if isinstance(call, str) or batch is None else self._split(batch, call)
        if not isinstance(split, Split):
            self._note(None, str(split))
            return (
                branches.unfused(*args, **kwargs) if branches else type(self.host).forward(self.host, *args, **kwargs)
            )

        assert batch is not None and isinstance(call, BlockCall) and not isinstance(self.description, str)
        sublayers, device = self.description.sublayers, call.hidden.device
        dtype = checks.autocast_dtype(call.hidden) or call.hidden.dtype
        backend, kept = batch.backend_name(call.hidden, dtype), self._kept_tokens(asked, call, sublayers, ())
        self._note(backend, None)
        run = _MixedRun(backend, dtype, device, kept, device.type != "cpu" or "triton" in backend)
        run.mix, run.linears = split.mix, self.linears
        flows = run.streams(sublayers, call)
        y, mlp_input, query = (run.program.tensor(flow.value) for flow in flows)
        run.finish(flows[0])
        if branches:
            y = branches.add_branches(y, mlp_input, query if branches.crosses(call) else None)
        return batch.probed(y.contiguous(), split)
