"""The UniAdapter op."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .. import backends, checks
from ..calls.adapter import AdapterCall
from ..executor import Value, run


def uniadapter(
    x: Tensor,
    down: Tensor,
    ups: Sequence[Tensor],
    *,
    down_bias: Tensor | None = None,
    up_bias: Tensor | None = None,
    scale: float = 0.1,
    activation: str = "relu",
    residual: bool | Tensor = True,
    backend: str | None = None,
) -> Tensor:
    """residual + scale * (act(x down^T + down_bias) (sum of ups)^T + up_bias), with down [r, d] and each up [d, r].

    `residual` is True for x, False for none, or a tensor of x's shape.
    """
    if isinstance(ups, Tensor) or not isinstance(ups, Sequence) or not ups:
        raise ValueError("ups must be a non-empty list or tuple of [d, r] tensors")
    if not isinstance(residual, bool | Tensor):
        raise TypeError(f"residual must be True, False or a tensor, not {type(residual).__name__}")
    addend = residual if isinstance(residual, Tensor) else None
    named_ups = {f"ups[{i}]": up for i, up in enumerate(ups)}
    factors = {"down": down, **named_ups, "down_bias": down_bias, "up_bias": up_bias}
    checks.check_tensors(x=x, residual=addend, **factors)
    checks.check_shape("down", down, ("bottleneck", "d"))
    bottleneck, width = down.shape
    checks.check_count("the bottleneck", bottleneck, checks.MAX_BOTTLENECK)
    checks.check_width(x, width, "down")
    for name, up in named_ups.items():
        checks.check_shape(name, up, (width, bottleneck), " to match down")
    checks.check_shape("down_bias", down_bias, (bottleneck,))
    checks.check_shape("up_bias", up_bias, (width,))
    checks.check_shape("residual", addend, x.shape, " to match x")
    checks.check_number("scale", scale)
    checks.check_choice("activation", activation, checks.ADAPTER_ACTIVATIONS)
    dtype = checks.compute_dtype("x", x, {"residual": addend}, factors)
    backend = backends.choose("uniadapter", backend, x.device, dtype)
    stream = x if residual is True else addend
    # Under autocast a wider residual stream keeps its precision.
    out_dtype = dtype if stream is None else torch.promote_types(stream.dtype, dtype)
    call: AdapterCall[Value] = AdapterCall(
        x, down, tuple(ups), down_bias, up_bias, stream, float(scale), activation, dtype, out_dtype
    )
    return run(call, backend)[0]
