"""Where each part of a model ran, noted for `explain` by the code that ran it."""

import threading
from typing import NamedTuple

import torch

TORCH = "torch"  # in the place of a back end, for a part that the model's own code or torch's ran


class Route(NamedTuple):
    subject: object  # a module, a layer's binding, or a name for what is no module
    backend: str
    op: str | None = None  # the op of that back end that took the part in
    reason: str | None = None  # why no back end ran it
    codec: str | None = None  # of a weight that was dequantised for it


class _Listener(threading.local):
    def __init__(self) -> None:
        self.routes: list[Route] | None = None


listener = _Listener()


def is_listened_to() -> bool:
    return not torch.compiler.is_compiling() and listener.routes is not None


def on_backend(subject: object, backend: str, op: str, codec: str | None = None) -> None:
    if not torch.compiler.is_compiling() and listener.routes is not None:
        listener.routes.append(Route(subject, backend, op=op, codec=codec))


def on_torch(subject: object, reason: str) -> None:
    if not torch.compiler.is_compiling() and listener.routes is not None:
        listener.routes.append(Route(subject, TORCH, reason=reason))
