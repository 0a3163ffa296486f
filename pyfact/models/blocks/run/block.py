"""A block's sublayers in their order, and the adapters beside them."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ....calls.adapter import AdapterCall
from ....executor import Value
from ....nn.uniadapter import UniAdapter
from ..sublayer import Attending, Attention, BlockCall, Mlp, Sublayer
from ..watch import is_hooked
from .attention import AttentionRun
from .flow import Before, Flow, flow_of


class Branch(NamedTuple):
    """An adapter beside the MLP. It reads the MLP's input or, as the query residual, the cross-attention's."""

    adapter: UniAdapter
    modality: str
    reads_query: bool = False


class BlockRun(AttentionRun):
    """One call of one block."""

    def __call__(self, sublayers: Sequence[Sublayer], call: BlockCall, branches: Sequence[Branch] = ()) -> Tensor:
        stream, mlp_input, query = self.streams(sublayers, call)
        for branch in branches:
            stream = self._branch(branch, query if branch.reads_query else mlp_input, stream)
        return self.finish(stream)

    def streams(self, sublayers: Sequence[Sublayer], call: BlockCall) -> tuple[Flow, Flow, Flow]:
        """The output without branches, and what they may read: the MLP's input and the cross-attention's."""
        stream = query = mlp_input = flow_of(call.hidden)
        for sublayer in sublayers:
            is_cross = isinstance(sublayer.mixer, Attention) and sublayer.mixer.cross
            if not is_cross or call.states is not None:
                query = stream if is_cross else query
                mlp_input = stream
                is_ours = isinstance(call.cross_attending if is_cross else call.attending, Attending)
                stream = self._sublayer(sublayer.opened if is_ours and sublayer.opened else sublayer, stream, call)
        return stream, mlp_input, query

    def _sublayer(self, sublayer: Sublayer, stream: Flow, call: BlockCall) -> Flow:
        mixer = sublayer.mixer
        before = Before(sublayer.norm_before)
        residual = stream if sublayer.has_residual else None
        if isinstance(mixer, Attention):
            if self.kept is not None and not self.is_cut:
                residual = Flow(self._tensor(stream)[:, : self.kept], stream.dtype, stream.lead)
            attending = call.cross_attending if mixer.cross else call.attending
            assert attending is not None
            inner = self._attend(mixer, stream, before, attending, call.states if mixer.cross else None)
            before = Before()
        elif isinstance(mixer, Mlp):
            inner = self._linear(mixer.projections, stream, before)
            before = Before(None, mixer.activation, mixer.gated)
        else:
            inner = self._outside([mixer], self._apply(before, stream), "the model's own module runs it")
        between = [part.module for part in sublayer.between if not part.is_idle]
        if between:
            inner = self._outside(between, self._apply(before, inner), "no kernel takes in a module at this place")
            before = Before()
        after = [part for part in sublayer.after if not part.is_idle]
        if sublayer.output is None:
            stream = self._join(inner, after, residual, "it follows no linear of ours")
        else:
            stream = self._linear([sublayer.output], inner, before, after, residual)
        return self._apply(Before(sublayer.norm_after), stream)

    def _branch(self, branch: Branch, x: Flow, stream: Flow) -> Flow:
        adapter = branch.adapter
        if not is_plain(adapter):  # it notes its own route
            total = self.program.outside(adapter, self._tensor(x), branch.modality, self._tensor(stream))
            return Flow(total, total.dtype, stream.lead)
        self._note("adapter", adapter)
        own = adapter.weights(branch.modality, self.device)
        dtype = torch.promote_types(stream.dtype, self.dtype)
        call: AdapterCall[Value] = AdapterCall(
            x=x.value,
            down=own.down,
            ups=own.ups,
            down_bias=own.down_bias,
            up_bias=own.up_bias,
            residual=stream.value,
            scale=float(adapter.scale),
            activation=adapter.activation,
            dtype=self.dtype,
            out_dtype=dtype,
        )
        return Flow(self.program.add(call), dtype, stream.lead)


def is_plain(adapter: UniAdapter) -> bool:
    has_norms = adapter.input_norm is not None or adapter.cross_norm is not None
    is_watched = is_hooked(adapter) or "forward" in adapter.__dict__ or adapter.down.is_tapped
    return type(adapter) is UniAdapter and not (has_norms or is_watched)
