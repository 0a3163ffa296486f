"""What pyfact knows of bitsandbytes beyond its documented interface. It is imported only by a model that uses it."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

REPACKS = "support_avx512bf16_for_cpu"  # a setting of each 4-bit layer
_LINEARS = ("Linear4bit", "LinearNF4", "LinearFP4", "Linear8bitLt")


class FourBits(NamedTuple):
    """What a 4-bit weight has beside its packed values."""

    shape: tuple[int, int]
    table: str  # "nf4" or "fp4"
    run: int  # so many values share a scale
    scales: tuple[Tensor, ...]  # the scales, or their 8-bit codes and then those codes' scales, table and offset
    run_of_scales: int  # 0 unless the scales are quantised too


def is_its_linear(layer: nn.Module) -> bool:
    """Not a subclass, which may compute something else."""
    return type(layer).__name__ in _LINEARS and type(layer).__module__ == "bitsandbytes.nn.modules"


def has_four_bits(stored: Tensor) -> bool:
    return getattr(stored, "quant_state", None) is not None


def is_repacked(stored: Tensor) -> bool:
    return getattr(getattr(stored, "quant_state", None), "packing_format_for_cpu", False)


def unpack(layer: nn.Module) -> None:
    if is_repacked(layer._parameters["weight"]):  # type: ignore[arg-type]
        layer.state_dict()  # bitsandbytes restores the layout before it saves


def compute_dtype(layer: nn.Module) -> torch.dtype | None:
    return vars(layer).get("compute_dtype")


def four_bits(stored: Tensor) -> FourBits:
    state = vars(stored)["quant_state"]
    inner = state.state2 if state.nested else None
    device = stored.device
    return FourBits(
        shape=(state.shape[0], state.shape[1]),
        table=state.quant_type,
        run=state.blocksize,
        scales=(state.absmax, inner.absmax, inner.code.to(device), state.offset) if inner else (state.absmax,),
        run_of_scales=inner.blocksize if inner else 0,
    )


def from_four_bits(values: Tensor, state: FourBits, dtype: torch.dtype) -> Tensor:
    """By the package's registered ops, which go straight to any of its dtypes and which a replay can record."""
    ops = torch.ops.bitsandbytes
    scales = state.scales[0]
    if state.run_of_scales:
        codes, scales_of_codes, table, offset = state.scales
        scales = ops.dequantize_blockwise.default(codes, scales_of_codes, table, state.run_of_scales, torch.float32)
        scales = scales + offset
    return ops.dequantize_4bit.default(values, scales, state.run, state.table, state.shape, dtype)


def row_maxima(layer: nn.Module, stored: Tensor) -> Tensor | None:
    """Of an 8-bit weight. The layer's first call moves them to its state."""
    maxima = getattr(stored, "SCB", None)
    return vars(layer)["state"].SCB if maxima is None else maxima
