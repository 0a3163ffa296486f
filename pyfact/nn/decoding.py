"""The shortcut for a few rows without gradients, such as a decoded token, for which a node takes too long."""

import torch
from torch import Tensor

from .. import backends, routes
from ..calls import Backend
from ..executor import needs_plain_ops


def is_inference_on_cpu(x: Tensor) -> bool:
    return not torch.is_grad_enabled() and x.is_cpu and not torch.compiler.is_compiling()


def backend_at_once(x: Tensor) -> Backend | None:
    """The one whose `linear_at_once` may take this input. `explain` is told of the same back end by a node."""
    if not is_inference_on_cpu(x) or needs_plain_ops() or routes.listener.routes is not None:
        return None
    backend = backends.load(backends.choose("linear", None, x.device, x.dtype))
    return backend if x.dim() > 0 and 0 < x.numel() <= backend.rows_at_once * x.shape[-1] else None
