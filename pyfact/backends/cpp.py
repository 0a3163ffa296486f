"""The C++ back end. A variant pins the SIMD level and our own GEMM, or, as "library", torch's GEMM."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..numerics import sum_dtype
from . import extension as c
from . import processor
from .bank import Gathered
from .calls import (
    ACTIVATIONS,
    AdapterCall,
    AdapterGrads,
    AdapterState,
    AttentionCall,
    Band,
    DenseWeightCall,
    LinearCall,
    LinearGrads,
    LinearState,
    NormCall,
    PfaCall,
    PfaGrads,
    Prologue,
    Scaling,
    Update,
    Work,
    as_rows,
    buffer_if,
    joined,
    narrow_widths,
    rows_in,
    side_by_side,
    split_sources,
)
from .extension import kernels, matrix, maybe
from .reference import sum_terms, summed

LEVELS: list[str] = kernels.supported_levels()  # the widest comes last
DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def own_gemm_is_faster(dtype: torch.dtype) -> bool:
    """By the table in docs/kernels.md. A CPU on which ours was never timed gets the library's."""
    if not processor.is_native(dtype):
        return True
    if dtype == torch.bfloat16 and "amx" in LEVELS:
        return True
    if "avx512" in LEVELS:
        return dtype == torch.float32 or kernels.cpu_kind() == "amd"
    return kernels.cpu_kind() == "zen1"


class Product(NamedTuple):
    """a b, added to the output's columns from `column` on."""

    a: Tensor
    b: Tensor
    column: int = 0


def _operand(tensor: Tensor) -> Tensor:
    return tensor if 1 in tensor.stride() else tensor.contiguous()


def _library_product(out: Tensor, products: Sequence[Product], dtype: torch.dtype) -> Tensor:
    total = as_rows(out if out.dtype == dtype else torch.empty_like(out, dtype=dtype))
    for index, (a, b, column) in enumerate(products):
        adds = index > 0 and column == products[index - 1].column
        total.narrow(1, column, b.shape[1]).addmm_(a.to(dtype), b.to(dtype), beta=int(adds))
    return total


def _prologue(x: Tensor, prologue: Prologue[Tensor], stats: Tensor | None = None) -> c.Prologue:
    weight, bias, eps, rms, stats = (*prologue.norm, stats) if prologue.norm else (None, None, 0.0, False, None)
    activation = ACTIVATIONS.index(prologue.activation)
    return c.Prologue(matrix(x), maybe(weight), maybe(bias), eps, maybe(stats), activation, prologue.gated, rms)


def _scaling(scaling: Scaling[Tensor] | None) -> c.Scaling | None:
    if scaling is None:
        return None
    per_sample = None if scaling.sample_gain is None else scaling.sample_gain.view(-1, 1)
    return c.Scaling(scaling.factor, maybe(scaling.gain), maybe(scaling.keep), maybe(per_sample))


class Factors(NamedTuple):
    down: Tensor
    core: Tensor | None
    up: Tensor


def _in_fp32(call: LinearCall[Tensor]) -> Factors | None:
    if call.adaptation is None:
        return None
    down, cores, up = call.adaptation.update
    return Factors(down.float(), joined(cores, 0).float() if cores else None, up.float())


def _update(call: LinearCall[Tensor], factors: Factors | None, state: LinearState) -> c.Update | None:
    if call.adaptation is None or factors is None:
        return None
    _, bands, scale, noise, _ = call.adaptation
    down = c.Side(matrix(factors.down), factors.down.shape[-2], [Band(0, call.weights[0].shape[1])])
    up = c.Side(matrix(factors.up), factors.up.shape[-2], bands)
    keep = state.keep if noise else None
    return c.Update(
        down,
        up,
        maybe(factors.core),
        maybe(keep),
        scale,
        None if factors.core is None else matrix(state.t),
        matrix(state.h),
    )


def _gemm_input(call: LinearCall[Tensor]) -> tuple[Tensor, c.Matrix | None]:
    """z, and its description if it is yet to be written."""
    if call.prologue.is_identity and call.x.dtype == call.dtype:
        return as_rows(call.x), None
    z = call.x.new_empty((rows_in(call.x), call.weights[0].shape[1]), dtype=call.dtype)
    return z, matrix(z)


def _joined_bias(call: LinearCall[Tensor]) -> Tensor | None:
    if len(call.biases) == 1 or all(bias is None for bias in call.biases):
        return call.biases[0]
    return torch.cat([w.new_zeros(len(w)) if b is None else b for w, b in zip(call.weights, call.biases, strict=True)])


def _gathered(gathered: Gathered, t: Tensor) -> c.Gathered:
    mix, sites = gathered
    if not mix.directory.is_cpu or mix.banks[0].values.dtype != torch.float32:
        raise ValueError("the C++ kernels take adapters in fp32 on the CPU")
    per_share = mix.rows_per_share(rows_in(t))
    return c.Gathered(mix.directory.data_ptr(), len(mix.banks), per_share, len(mix.needs), sites, matrix(t))


def _narrow_for(gathered: Gathered, x: Tensor) -> Tensor:
    return x.new_empty((rows_in(x), len(gathered.sites) * gathered.depth), dtype=torch.float32)


def _attention(call: AttentionCall[Tensor], mask: Tensor | None) -> c.Attention:
    q, k, v = split_sources([as_rows(source) for source in call.sources])
    batch, tokens = call.sources[0].shape[:2]
    queries, described = call.queries or tokens, None
    if mask is not None:
        mask = mask.expand(batch, call.heads, queries, len(k) // batch)
        described = c.Mask(matrix(mask[0, 0]), mask.stride(0), mask.stride(1))
    return c.Attention(
        *(matrix(q), matrix(k), matrix(v)),
        batch=batch,
        heads=call.heads,
        queries=queries,
        scale=call.scale,
        causal=call.causal,
        mask=described,
        keep=maybe(call.keep),
        keep_scale=call.keep_scale,
    )


def _readable_mask(mask: Tensor | None) -> Tensor | None:
    if mask is None or (mask.dtype in c.TYPES and mask.stride(-1) == 1):
        return mask
    return (mask if mask.dtype in c.TYPES else mask.float()).contiguous()


def _cls_rows(frames: Tensor) -> Tensor:
    return frames.flatten(0, 1)[:, 0]


def _pfa(call: PfaCall[Tensor], weights: Tensor) -> c.Pfa:
    keys = _cls_rows(call.frames) if call.keys is None else call.keys
    mask = None if call.mask is None else call.mask.view(1, call.mask.numel())
    operands = matrix(call.frames), matrix(keys), matrix(call.text), maybe(mask)
    return c.Pfa(call.frames.shape[2], *operands, 1 / call.temperature, call.mean, matrix(weights))


class Cpp:
    sum_terms = staticmethod(sum_terms)

    def __init__(self, variant: str) -> None:
        self.level = variant if variant in LEVELS else LEVELS[-1]
        self.own_gemm = {dtype: variant in LEVELS or (not variant and own_gemm_is_faster(dtype)) for dtype in DTYPES}
        self.own_gemm_on_few_rows = kernels.cpu_kind() != "other"  # on Intel, MKL is as quick at those

    @property
    def machine(self) -> c.Machine:
        # A new Python thread would ignore torch.set_num_threads if OpenMP were left to choose.
        return c.Machine(self.level, torch.get_num_threads())

    def gemm(
        self,
        out: Tensor,
        products: Sequence[Product],
        dtype: torch.dtype,
        *,
        low_rank: tuple[c.Matrix, c.Side] | None = None,
        gathered: c.Gathered | None = None,
        bias: Tensor | None = None,
        scaling: c.Scaling | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        """out = residual + scaling * (products + low rank + gathered updates + bias)"""
        start = None
        if not self.own_gemm[dtype]:
            start, products = _library_product(out, products, dtype), []
            if out.dtype == dtype and all(extra is None for extra in (low_rank, gathered, bias, scaling, residual)):
                return out
        operands = [(_operand(a), _operand(b), column) for a, b, column in products]
        terms = [(matrix(a), matrix(b), column) for a, b, column in operands]
        epilogue = c.Epilogue(maybe(start), maybe(bias), scaling, maybe(residual))
        kernels.gemm(self.machine, matrix(out), terms, low_rank, epilogue, dtype == torch.bfloat16, gathered)
        return out

    def run(self, key: Hashable, work: Work, arguments: Sequence[Tensor | None]) -> list[Tensor]:
        return work(arguments)

    def linear(self, call: LinearCall[Tensor], save: bool) -> tuple[Tensor, LinearState]:
        x, state, factors = call.x, LinearState.allocate(call), _in_fp32(call)
        if call.adaptation is not None and call.adaptation.noise:
            torch.ge(joined(call.adaptation.noise), call.adaptation.dropout, out=state.keep)
        update, (z, unwritten) = _update(call, factors, state), _gemm_input(call)
        if update or unwritten:
            kernels.input_forward(self.machine, _prologue(x, call.prologue, state.stats), update, unwritten)
        return self._output(call, z, low_rank=(update.h, update.up) if update else None), state

    def _output(
        self,
        call: LinearCall[Tensor],
        z: Tensor,
        *,
        low_rank: tuple[c.Matrix, c.Side] | None = None,
        gathered: c.Gathered | None = None,
    ) -> Tensor:
        bands = side_by_side(call.weights)
        return self.gemm(
            z.new_empty((*call.x.shape[:-1], sum(bands[-1])), dtype=call.out_dtype),
            [Product(z, weight.T, band.start) for weight, band in zip(call.weights, bands, strict=True)],
            call.dtype,
            low_rank=low_rank,
            gathered=gathered,
            bias=_joined_bias(call),
            scaling=_scaling(call.scaling),
            residual=call.residual,
        )

    def gathered_linear(self, call: LinearCall[Tensor], gathered: Gathered) -> Tensor:
        if not gathered.depth:
            return self.linear(call, False)[0]
        t, stats, (z, unwritten) = _narrow_for(gathered, call.x), LinearState.allocate(call).stats, _gemm_input(call)
        described = _gathered(gathered, t)
        kernels.shrink(self.machine, _prologue(call.x, call.prologue, stats), described, unwritten)
        return self._output(call, z, gathered=described)

    def add_gathered(self, y: Tensor, x: Tensor, gathered: Gathered, dtype: torch.dtype) -> None:
        if gathered.depth:
            t, out, machine = _narrow_for(gathered, x), matrix(y), self.machine
            described = _gathered(gathered, t)
            kernels.shrink(machine, _prologue(x, Prologue()), described, None)
            kernels.gemm(machine, out, [], None, c.Epilogue(start=out), False, described)

    def gathered_head(self, out: Tensor, x: Tensor, gathered: Gathered) -> None:
        kernels.shrink(self.machine, _prologue(x, Prologue()), _gathered(gathered, out), None)

    def linear_backward(
        self,
        call: LinearCall[Tensor],
        state: LinearState,
        dy: Sequence[Tensor],
        addend: Tensor | None,
        wanted: LinearGrads[bool],
    ) -> LinearGrads[Tensor | None]:
        factors, prologue = _in_fp32(call), call.prologue
        update, rows = _update(call, factors, state), as_rows(joined(dy))
        ddown, dcore, dup = map(buffer_if, wanted[1:], factors or (None, None, None))
        dt = rows.new_empty((len(rows), narrow_widths(call)[0]), dtype=call.dtype)
        scaled = None if call.scaling is None and rows.dtype == call.dtype else torch.empty_like(rows, dtype=call.dtype)
        if update or scaled is not None:
            kernels.output_backward(
                *(self.machine, _scaling(call.scaling), update),
                dy=matrix(rows),
                scaled=maybe(scaled),
                dt=matrix(dt),
                dcore=maybe(dcore),
                dup=maybe(dup),
            )
        rows, dz, dx = rows if scaled is None else scaled, None, None
        if wanted.x:
            joins = prologue.is_identity and addend is not None  # then the GEMM's epilogue adds it
            shape = (*dy[0].shape[:-1], call.weights[0].shape[1])
            dz = dx = self.gemm(
                rows.new_empty(shape, dtype=addend.dtype if joins and addend is not None else call.dtype),
                [Product(band.of(rows), w) for band, w in zip(side_by_side(call.weights), call.weights, strict=True)],
                call.dtype,
                low_rank=(matrix(dt), update.down) if update else None,
                residual=addend if joins else None,
            )
            if prologue.gated or (not prologue.is_identity and call.x.dtype != dz.dtype):
                dx = torch.empty_like(call.x)
        through = None if prologue.is_identity else dx
        if through is not None or ddown is not None:
            kernels.input_backward(
                *(self.machine, _prologue(call.x, prologue, state.stats), update),
                dz=maybe(dz),
                dt=matrix(dt),
                addend=maybe(addend),
                dx=maybe(through),
                ddown=maybe(ddown),
            )
        return LinearGrads(dx, *(None if grad is None else grad[None] for grad in (ddown, dcore, dup)))

    def add_update(
        self,
        y: Tensor,
        x: Tensor,
        update: Update[Tensor],
        bands: Sequence[Band],
        scale: float,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
    ) -> None:
        """y = the update on x, plus x weight^T + bias or, without a weight, y as it was.

        It runs for each linear of each decoded token, so it builds no record.
        """
        down, cores, up = update
        core, up = joined(cores, 0).contiguous() if cores else None, up.contiguous()
        down = _operand(down) if not cores and down.shape[:-1] == x.shape[-1:] else down.contiguous()
        transposed = None if weight is None else _operand(weight).T
        kernels.add_update(
            (self.level, torch.get_num_threads()),
            matrix(y),
            matrix(x),
            (matrix(down), down.shape[-2], ((0, x.shape[-1]),)),
            maybe(core),
            (matrix(up), up.shape[-2], bands),
            scale,
            maybe(transposed),
            maybe(bias),
        )

    def _through(self, prologue: c.Prologue, dz: Tensor, addend: Tensor | None, dx: Tensor) -> Tensor:
        kernels.input_backward(
            self.machine, prologue, None, dz=matrix(dz), dt=None, addend=maybe(addend), dx=matrix(dx), ddown=None
        )
        return dx

    def norm(self, call: NormCall[Tensor]) -> tuple[Tensor, Tensor]:
        y = torch.empty_like(call.x, dtype=call.out_dtype)
        stats = y.new_empty((rows_in(y), 2), dtype=torch.float32)
        kernels.input_forward(self.machine, _prologue(call.x, Prologue(call.norm), stats), None, matrix(y))
        return y, stats

    def norm_backward(self, call: NormCall[Tensor], stats: Tensor, dy: Tensor, addend: Tensor | None) -> Tensor:
        return self._through(_prologue(call.x, Prologue(call.norm), stats), dy, addend, torch.empty_like(call.x))

    def adapter(self, call: AdapterCall[Tensor], save: bool) -> tuple[Tensor, AdapterState]:
        x, keeps_pre = as_rows(call.x), save and call.activation == "gelu"
        pre = x.new_empty((len(x), len(call.down)), dtype=call.dtype)
        self.gemm(pre, [Product(x, call.down.T)], call.dtype, bias=call.down_bias)
        hidden = torch.empty_like(pre) if keeps_pre else pre
        kernels.input_forward(self.machine, _prologue(pre, Prologue(None, call.activation)), None, matrix(hidden))
        y = self.gemm(
            torch.empty_like(call.x, dtype=call.out_dtype),
            [Product(hidden, summed(call.ups).T)],
            call.dtype,
            bias=call.up_bias,
            scaling=c.Scaling(call.scale),
            residual=call.residual,
        )
        return y, AdapterState(hidden, pre if keeps_pre else pre.new_empty((len(x), 0)))

    def adapter_backward(
        self,
        call: AdapterCall[Tensor],
        state: AdapterState,
        dy: Tensor,
        addend: Tensor | None,
        wanted: AdapterGrads[bool],
    ) -> AdapterGrads[Tensor | None]:
        dy, dtype, scaling = as_rows(dy), call.dtype, c.Scaling(call.scale)
        dpre = self.gemm(torch.empty_like(state.hidden), [Product(dy, summed(call.ups))], dtype, scaling=scaling)
        pre = state.pre if call.activation == "gelu" else state.hidden
        self._through(_prologue(pre, Prologue(None, call.activation)), dpre, None, dpre)
        dx, ddown, dup = map(buffer_if, wanted[:3], (call.x, call.down, call.ups[0]))
        if dx is not None:
            self.gemm(dx, [Product(dpre, call.down)], dtype, residual=addend)
        if ddown is not None:
            self.gemm(ddown, [Product(dpre.T, as_rows(call.x))], dtype)
        if dup is not None:
            self.gemm(dup, [Product(dy.T, state.hidden)], dtype, scaling=scaling)
        ddown_bias = dpre.sum(0, dtype=torch.float32) if wanted.down_bias else None
        dup_bias = dy.sum(0, dtype=torch.float32).mul_(call.scale) if wanted.up_bias else None
        return AdapterGrads(dx, ddown, dup, ddown_bias, dup_bias)

    def attention(self, call: AttentionCall[Tensor]) -> Tensor:
        q, mask = split_sources(call.sources)[0], _readable_mask(call.mask)
        out = q.new_empty((len(q), call.queries or q.shape[1], q.shape[2]))
        kernels.attention_forward(self.machine, _attention(call, mask), matrix(out))
        return out

    def attention_backward(self, call: AttentionCall[Tensor], dout: Tensor) -> Sequence[Tensor]:
        grads, mask = [torch.empty_like(source) for source in call.sources], _readable_mask(call.mask)
        targets = map(matrix, split_sources([as_rows(grad) for grad in grads]))
        kernels.attention_backward(self.machine, _attention(call, mask), matrix(dout), *targets)
        return grads

    def pfa(self, call: PfaCall[Tensor]) -> tuple[Tensor, Tensor]:
        out = torch.empty_like(call.frames)
        weights = out.new_empty(out.shape[:2], dtype=sum_dtype(out.dtype))
        kernels.pfa_forward(self.machine, _pfa(call, weights), matrix(out))
        return out, weights

    def pfa_backward(
        self, call: PfaCall[Tensor], weights: Tensor, dout: Tensor, dweights: Tensor, wanted: PfaGrads[bool]
    ) -> PfaGrads[Tensor | None]:
        dframes = buffer_if(wanted.frames, call.frames)
        dtext = torch.empty_like(call.text, dtype=torch.float32) if wanted.text else None
        dkeys = torch.zeros_like(call.keys) if wanted.keys and call.keys is not None else None
        scored = _cls_rows(dframes) if call.keys is None and dframes is not None else dkeys
        kernels.pfa_backward(self.machine, _pfa(call, weights), *map(maybe, (dout, dweights, dframes, scored, dtext)))
        return PfaGrads(dframes, dtext, dkeys)

    def dense_weight(self, call: DenseWeightCall[Tensor]) -> Tensor:
        weight, (rows, columns) = call.weight.contiguous(), call.weight.shape
        # The rows of v core[b, a]^T, for all b, are the narrow array of a low-rank product with u.
        narrow = (call.v @ call.core.mT).transpose(1, 2).flatten(2).flatten(0, 1)[:rows].contiguous()
        side = c.Side(matrix(call.u), len(call.u), [Band(0, columns)])
        out, epilogue = torch.empty_like(weight), c.Epilogue(scaling=c.Scaling(call.scale), residual=matrix(weight))
        kernels.gemm(self.machine, matrix(out), [], (matrix(narrow), side), epilogue, False)
        return out


def why_not(variant: str, device: torch.device, dtype: torch.dtype) -> str | None:
    if device.type != "cpu":
        return f"it takes CPU tensors, and these are on {device}"
    if dtype not in DTYPES:
        return f"it computes in float32, float16 or bfloat16, and this call is in {dtype}"
    if variant not in ("", "library", *LEVELS):
        return f"this CPU has no {variant} (it has {', '.join(LEVELS)})"
    return None


def create(variant: str) -> Cpp:
    return Cpp(variant)
