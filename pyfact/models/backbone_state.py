"""The backbone as it was when an adapter went in, to tell later what else has trained or changed."""

from collections.abc import Container

import torch
from torch import Tensor, nn

from ..nn.frozen import is_linear
from .fingerprint import Fingerprint


def _saved_buffers(model: nn.Module) -> dict[str, Tensor]:
    """Those of a linear are part of its quantised weight."""
    return {
        f"{path}.{name}".lstrip("."): buffer
        for path, module in model.named_modules()
        for name, buffer in module._buffers.items()
        if buffer is not None and name not in module._non_persistent_buffers_set
        if not (buffer.is_meta or is_linear(module))
    }


def _is_cast_of(now: Tensor, before: Tensor) -> bool:
    if now.shape != before.shape or not now.is_floating_point():
        return torch.equal(now.cpu(), before)
    casts = (before.to(dtype).to(now.dtype) for dtype in (now.dtype, torch.bfloat16, torch.float16))
    return any(torch.allclose(now.cpu(), cast, rtol=0, atol=0, equal_nan=True) for cast in casts)


class BackboneState:
    def __init__(self) -> None:
        self.fingerprint: Fingerprint | None = None
        self.buffers: dict[str, Tensor] = {}

    def note(self, model: nn.Module, fingerprint: Fingerprint) -> None:
        self.fingerprint = fingerprint
        self.buffers = {path: buffer.detach().to("cpu", copy=True) for path, buffer in _saved_buffers(model).items()}

    def changed_buffers(self, model: nn.Module, saved_ids: Container[int]) -> list[str]:
        return [
            path
            for path, buffer in _saved_buffers(model).items()
            if id(buffer) not in saved_ids and path in self.buffers and not _is_cast_of(buffer, self.buffers[path])
        ]

    def changed_parameters(self, now: Fingerprint) -> list[str]:
        """As far as their samples and sizes show."""
        if self.fingerprint is None:
            return []
        keys, paths = set(self.fingerprint.records["key"]), {source.path for source in self.fingerprint.sources}
        resized = [
            s for s, key in zip(now.sources, now.records["key"], strict=True) if key not in keys and s.path in paths
        ]
        return list(dict.fromkeys(source.path for source in (*now.differences(self.fingerprint), *resized)))

    @torch.no_grad()
    def restore_buffers(self, model: nn.Module) -> None:
        for path in self.changed_buffers(model, ()):
            if model.get_buffer(path).shape == self.buffers[path].shape:
                model.get_buffer(path).copy_(self.buffers[path])
