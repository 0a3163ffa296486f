"""bitsandbytes' weights in 4 and 8 bits."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ..compat import bitsandbytes as library
from .base import Codec, Decoder, Weight, is_from

_FLOATS = (torch.float32, torch.bfloat16, torch.float16)


def holds(stored: Tensor) -> bool:
    return is_from("bitsandbytes", stored)


def bits_of(stored: Tensor) -> int | None:
    if library.has_four_bits(stored):
        return 4
    return 8 if stored.dtype == torch.int8 else None


def operand(layer: nn.Module | None, stored: Tensor, dtype: torch.dtype | None) -> Weight[Tensor] | str:
    if layer is None or not library.is_its_linear(layer):
        return "its weight is bitsandbytes', and its class is not"
    if library.has_four_bits(stored):
        return _why_not_four_bits(layer, stored, dtype) or _four_bit_weight(stored)
    maxima = library.row_maxima(layer, stored) if stored.dtype == torch.int8 else None
    if maxima is None:
        return "bitsandbytes does not hold its weight in 4 or 8 bits"
    return Weight(stored.detach(), (maxima,), Codec("bitsandbytes int8", (stored.shape[0], stored.shape[1])))


def _why_not_four_bits(layer: nn.Module, stored: Tensor, dtype: torch.dtype | None) -> str | None:
    if library.is_repacked(stored):
        return "bitsandbytes has repacked its weight for inference"
    asked = library.compute_dtype(layer)
    if dtype is not None and asked is not None and asked.itemsize < dtype.itemsize:
        return f"it is set to multiply in {asked}, and the model runs in {dtype}"
    return None


def _four_bit_weight(stored: Tensor) -> Weight[Tensor]:
    state = library.four_bits(stored)
    codec = Codec("bitsandbytes 4-bit", state.shape, (state.table, state.run, state.run_of_scales))
    return Weight(stored.detach(), state.scales, codec)


def _from_four_bits(values: Tensor, scales: Sequence[Tensor], codec: Codec, dtype: torch.dtype) -> Tensor:
    table, run, run_of_scales = codec.settings
    state = library.FourBits(
        shape=codec.shape, table=str(table), run=int(run), scales=tuple(scales), run_of_scales=int(run_of_scales)
    )
    return library.from_four_bits(values, state, dtype if dtype in _FLOATS else torch.float32).to(dtype)


def _from_eight_bits(values: Tensor, scales: Sequence[Tensor], codec: Codec, dtype: torch.dtype) -> Tensor:
    """In place, as a product of two dtypes would first copy the values. The scales are not rounded to `dtype`."""
    return values.to(dtype).mul_(scales[0][:, None] / 127)


DECODERS: dict[str, Decoder] = {"bitsandbytes 4-bit": _from_four_bits, "bitsandbytes int8": _from_eight_bits}


def dequantised(layer: nn.Module | None, stored: Tensor) -> Tensor:
    """To the bit as the package gives it, since an adapter's fingerprint of its backbone is made of this."""
    if layer is None or bits_of(stored) is None:
        return stored
    from bitsandbytes import functional

    if library.has_four_bits(stored):
        library.unpack(layer)
        return functional.dequantize_4bit(stored.data, vars(stored)["quant_state"])
    maxima = library.row_maxima(layer, stored)
    assert maxima is not None  # `bits_of` has found it quantised
    return functional.int8_vectorwise_dequant(stored.data, maxima)


def repacking_layers(model: nn.Module) -> list[nn.Module]:
    """The 4-bit layers that an evaluation would leave in another layout for good, as it does on some CPUs.

    That layout passes no gradient. Those that have it already get their own back here.
    """
    layers = [layer for layer in model.modules() if vars(layer).get(library.REPACKS)]
    for layer in layers:
        library.unpack(layer)
    return layers
