"""FacT and UniAdapter fine-tuning for PyTorch, on fused Triton and C++ kernels."""

from . import nn, ops, reference
from ._version import __version__
from .adapting import apply
from .backends import BackendUnavailable, use_backend
from .checkpoints.authors import import_checkpoint
from .checkpoints.loading import load_adapter
from .checkpoints.lora import export_lora
from .checkpoints.saving import save_adapter
from .checkpoints.stored import AdapterError
from .config import FacTConfig, UniAdapterConfig
from .models.discovery.family import Family, register_family
from .models.discovery.layouts import PreNorm
from .models.explain import explain
from .models.lifecycle import disable_adapter, remove_adapter
from .models.merging import merge
from .pool import AdapterPool, MixError
from .quantising import quantize
from .video.blip import VideoBlip, VideoOutput

__all__ = [
    "AdapterError",
    "AdapterPool",
    "BackendUnavailable",
    "FacTConfig",
    "Family",
    "MixError",
    "PreNorm",
    "UniAdapterConfig",
    "VideoBlip",
    "VideoOutput",
    "__version__",
    "apply",
    "disable_adapter",
    "explain",
    "export_lora",
    "import_checkpoint",
    "load_adapter",
    "merge",
    "nn",
    "ops",
    "quantize",
    "reference",
    "register_family",
    "remove_adapter",
    "save_adapter",
    "use_backend",
]


def __getattr__(name: str) -> type:
    """`AdapterTrainer` needs transformers, which `import pyfact` does not."""
    if name == "AdapterTrainer":
        from .trainer import AdapterTrainer

        return AdapterTrainer
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
